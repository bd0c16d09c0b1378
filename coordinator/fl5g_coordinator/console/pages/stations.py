"""The fleet at a glance, and one station."""

import re
import time
from collections import Counter

from fl5g_coordinator.console.pages import incidents
from fl5g_coordinator.console.visit import Page, Read, Values, Visit, not_found
from fl5g_coordinator.fleet import queries
from fl5g_coordinator.fleet.queries import Filter
from fl5g_coordinator.metrics import station_status

SHOWN_ATTACKS, SHOWN_INCIDENTS = 8, 15


def stations(visit: Visit) -> list[Values]:
    with queries.reading(visit.state_dir) as found:
        opened = found.open_by_station()
    names = sorted(visit.coordinator.registry.stations(), key=_in_natural_order)
    return [_describe(visit, name, opened.get(name, Counter())) for name in names]


def station(visit: Visit) -> Values:
    if (name := visit.path["station"]) not in visit.coordinator.registry.stations():
        raise not_found(f"no station is named {name}")
    with queries.reading(visit.state_dir) as found:
        return _describe(visit, name, found.open_by_station().get(name, Counter()))


def fleet_page(visit: Visit) -> Values:
    every, coordinator = stations(visit), visit.coordinator
    up = [one for one in every if one["online"]]
    with queries.reading(visit.state_dir) as found:
        ongoing = found.attacks(Filter(is_open=True), SHOWN_ATTACKS)
        return {
            "stations": every,
            "states": Counter(one["state"] for one in every),
            "open_incidents": sum(sum(one["open_incidents"].values()) for one in up),
            "troubled": [one for one in up if one["dropping"] or one["failing"]],
            "flows_per_second": sum(one["flows_per_second"] for one in up),
            "models": Counter(one["model_version"] for one in up).most_common(),
            "checkpoint": coordinator.cache.checkpoint,
            "ongoing": bool(ongoing),
            "attacks": [
                incidents.describe_attack(one) for one in ongoing or found.attacks(Filter(), SHOWN_ATTACKS)
            ],
            "timeline": incidents.timeline(found, Filter(), visit.now, 3600),
            "pending": list(coordinator.registry.pending()),
            "error": coordinator.last_error,
        }


def station_page(visit: Visit) -> Values:
    one = station(visit)
    only = Filter(station=one["name"])
    with queries.reading(visit.state_dir) as found:
        return {
            "station": one,
            "checkpoint": visit.coordinator.cache.checkpoint,
            "incidents": [incidents.describe(row) for row in found.incidents(only, SHOWN_INCIDENTS)],
            "total": found.count(only),
            "timeline": incidents.timeline(found, only, visit.now, 86400),
        }


def _describe(visit: Visit, name: str, opened: Counter[str]) -> Values:
    """A station is online while its agent is heard from, whether or not its trainer is."""
    coordinator, now = visit.coordinator, visit.now
    status, synced = station_status(coordinator, name), coordinator.fleet.station(name)
    health, has_synced = synced.health, synced.policy is not None
    online = synced.is_up(now) if has_synced else coordinator.connection(name).online(time.monotonic())
    dropping = synced.is_dropping(now)
    states = {
        "down": not online,
        "attack": opened,
        "dropping": dropping,
        "failing": health.failing,
        "ok": True,
    }
    if has_synced:
        heard = max(synced.heard, status["last_contact"] or 0)
        status |= {"last_contact": heard, "model_version": health.model_version}
    return {
        "name": name,
        **status,
        "online": online,
        "can_train": status["online"],
        "state": next(state for state, holds in states.items() if holds),
        "open_incidents": dict(opened.most_common()),
        "dropping": dropping,
        "failing": health.failing,
        "flows_per_second": synced.flows_per_second if online else 0,
        **{
            key: getattr(health, key) if has_synced else None
            for key in ("started", "received", "rejected", "dropped")
        },
        "policy": synced.policy,
    }


def _in_natural_order(name: str) -> list[str]:
    """So that site-9 comes before site-10."""
    return [part.zfill(64) if part.isdigit() else part for part in re.split(r"(\d+)", name.lower())]


ROUTES: list[Page | Read] = [
    Page("/", "fleet", fleet_page),
    Page("/stations/{station}", "station", station_page),
    Read("/stations", stations),
    Read("/stations/{station}", station),
]
