"""Incidents and attacks, and an operator's confirmation or dismissal."""

import math
from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, field

from fl5g_coordinator.console import charts
from fl5g_coordinator.console.visit import Change, Fields, Page, Read, Values, Visit, not_found
from fl5g_coordinator.fleet import queries
from fl5g_coordinator.fleet.queries import Attack, Filter, Incident, Queries, ReviewState
from fl5g_shared.federation.sync import Action
from fl5g_shared.flows.schema import CLASSES

PAGE_ROWS, API_ROWS = 50, 1000
SPANS = {"1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
BARS = dict(zip(SPANS.values(), (60, 72, 48, 56, 60), strict=True))  # so that each lasts a round time

_Count = Annotated[int, Meta(ge=0, lt=2**53)]


class Search(Fields, frozen=True):
    station: str = ""
    kind: str = ""
    class_name: str = field(default="", name="class")
    rule: str = ""
    state: Literal["open", "closed"] | None = None
    reviewed: Literal["yes", "no"] | None = None
    within: Literal["1h", "6h", "24h", "7d", "30d"] | None = None
    attack: _Count | None = None
    view: Literal["attacks", "incidents"] = "attacks"
    limit: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    offset: _Count = 0

    def filter(self, now: float) -> Filter:
        return Filter(
            station=self.station.strip(),
            kind=self.kind,
            class_name=self.class_name.strip(),
            rule=self.rule.strip(),
            is_open=self.state == "open" if self.state else None,
            judged=self.reviewed == "yes" if self.reviewed else None,
            since=now - SPANS[self.within] if self.within else None,
            attack=self.attack,
        )


class ReviewFields(Fields, frozen=True):
    note: str = ""
    class_name: str = field(default="", name="class")


def describe(incident: Incident) -> Values:
    values = msgspec.structs.asdict(incident.report)
    names = {"id": "incident_id", "class_name": "class", "attack": "title", "is_open": "open"}
    renamed = {names.get(name, name): value for name, value in values.items()}
    return {"station": incident.station, "attack": incident.attack, **renamed}


def describe_attack(attack: Attack) -> Values:
    return attack._asdict() | {"first": describe(attack.first)}


def describe_review(state: ReviewState) -> Values:
    review = state.review
    return {
        "asked": state.asked,
        "station": state.station,
        "incident_id": review.incident,
        "action": review.action,
        "operator": review.operator,
        "class": review.class_name,
        "note": review.note,
        "state": "pending" if state.error is None else "failed" if state.error else "done",
        "error": state.error or None,
    }


def timeline(found: Queries, only: Filter, now: float, span: int) -> charts.Timeline:
    """Its bars begin on fixed times, so that they do not shift from one refresh to the next."""
    bars = BARS[span]
    end = math.ceil(now / (span / bars)) * (span / bars)
    return charts.timeline(found.timeline(only, end - span, end, bars), end - span, end)


def incidents(visit: Visit) -> list[Values]:
    search = visit.fields(Search)
    with queries.reading(visit.state_dir) as found:
        rows = found.incidents(search.filter(visit.now), search.limit or API_ROWS, search.offset)
    return [describe(row) for row in rows]


def attacks(visit: Visit) -> list[Values]:
    search = visit.fields(Search)
    with queries.reading(visit.state_dir) as found:
        rows = found.attacks(search.filter(visit.now), search.limit or API_ROWS, search.offset)
    return [describe_attack(row) for row in rows]


def list_page(visit: Visit) -> Values:
    search = visit.fields(Search)
    only, limit = search.filter(visit.now), search.limit or PAGE_ROWS
    grouped = search.view == "attacks" and search.attack is None
    with queries.reading(visit.state_dir) as found:
        if grouped:
            rows = [describe_attack(row) for row in found.attacks(only, limit + 1, search.offset)]
        else:
            rows = [describe(row) for row in found.incidents(only, limit + 1, search.offset)]
        return {
            "search": search,
            "filtered": only != Filter(),
            "grouped": grouped,
            "rows": rows[:limit],
            "limit": limit,
            "more": len(rows) > limit,
            "total": found.count(only),
            "timeline": timeline(found, only._replace(since=None), visit.now, SPANS[search.within or "24h"]),
            "spans": SPANS,
            "stations": list(visit.coordinator.registry.stations()),
            "classes": _attack_classes(visit),
        }


def incident(visit: Visit) -> Values:
    station, incident_id = visit.path["station"], visit.path["incident"]
    with queries.reading(visit.state_dir) as found:
        if (one := found.incident(station, incident_id)) is None:
            raise not_found(f"{station} has reported no incident {incident_id}, or it is no longer kept")
        return describe(one) | {
            "reviews": [describe_review(each) for each in found.reviews(station, incident_id)]
        }


def incident_page(visit: Visit) -> Values:
    one = incident(visit)
    with queries.reading(visit.state_dir) as found:
        same = Filter(attack=one["attack"])
        related, total = [describe(row) for row in found.incidents(same, PAGE_ROWS)], found.count(same)
    return {"incident": one, "related": related, "total": total, "classes": _attack_classes(visit)}


def review(action: Action, visit: Visit) -> Values:
    fields, one = visit.fields(ReviewFields), incident(visit)
    if one["station"] not in visit.coordinator.registry.stations():
        raise not_found(f"{one['station']} is no longer enrolled")
    class_name = fields.class_name if action == "confirm" else ""
    asked = visit.coordinator.fleet.incidents.request_review(
        one["station"], one["incident_id"], action, visit.caller.name, fields.note, class_name, visit.now
    )
    return describe_review(ReviewState(one["station"], visit.now, asked, None))


def _attack_classes(visit: Visit) -> list[str]:
    return [*CLASSES[1:], *(own.name for own in visit.coordinator.cache.checkpoint.classes)]


_ONE = "/incidents/{station}/{incident}"
ROUTES: list[Page | Read | Change] = [
    Page("/incidents", "incidents", list_page),
    Page(_ONE, "incident", incident_page),
    Read("/incidents", incidents),
    Read("/attacks", attacks),
    Read(_ONE, incident),
    Change(f"{_ONE}/confirm", partial(review, "confirm"), _ONE),
    Change(f"{_ONE}/dismiss", partial(review, "dismiss"), _ONE),
]
