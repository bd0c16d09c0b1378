"""A host's counters, and how near each rule is to matching. Call it on the thread that feeds the engine."""

from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection import table
from fl5g_agent.detection.addresses import MAPPED, Address
from fl5g_agent.detection.engine import Engine
from fl5g_agent.detection.records import Records
from fl5g_shared.flows.schema import Proto

MOST_SERVICES = 8  # for each role
MOST_RECORDS = 20_000  # of one host, so that flows do not wait long
_ROLES = {"source": 1 << r.SOURCE, "victim": 1 << r.VICTIM | 1 << r.SUBNET}


def prepare(engine: Engine) -> None:
    """Compile now, so that no flow waits for it later."""
    table.read(
        engine.tables.tags, engine.tables.slots, np.zeros(1, table.COUNTER)[0], np.zeros(1, r.RECORD)[0]
    )


def explain(engine: Engine, host: Address) -> dict[str, Any]:
    tables, rules = engine.tables, engine.rules
    recent = tables.recent[: tables.counts[table.RECENT_COUNT]]
    counters: dict[tuple[str, str], dict[str, Any]] = {}
    matches: list[dict[str, Any]] = []
    for role, parts in _ROLES.items():
        for flow in _latest(recent, _is_end(recent, host, role), int(tables.counts[table.RECENT_COUNT])):
            values = [table.read(tables.tags, tables.slots, each, flow) for each in rules.arrays[0]]
            named = {name: values[number] for name, number in rules.number_of.items()}
            where = {"role": role, "flow": _describe(flow)}
            for counter, value in zip(rules.counters, values, strict=True):
                if (
                    counter.scope & parts
                    and value > counters.get((role, counter.name), {"value": 0})["value"]
                ):
                    counters[role, counter.name] = {"counter": counter.name, "value": value, **where}
            for branch, number in zip(rules.branches, rules.arrays[1]["counter"], strict=True):
                value = values[number] if branch.counter.scope & parts else 0.0
                unmet = [
                    text
                    for text, terms in branch.checks
                    if sum(factor * named.get(name, 1) for name, factor in terms.items()) < 0
                ]
                matches.append(
                    {"rule": branch.rule.name, "counter": branch.counter.name, "value": value}
                    | {"limit": branch.limit, "share": value / branch.limit, "unmet": unmet, **where}
                )
    nearest: dict[str, dict[str, Any]] = {}
    for each in sorted(matches, key=lambda each: (-min(each["share"], 1), len(each["unmet"]))):
        nearest.setdefault(each["rule"], each)
    return {
        "address": str(host),
        "incidents": _incidents(engine, host),
        "rules": list(nearest.values()),
        "counters": [counters[key] for key in sorted(counters)],
    }


def _is_end(records: Records, host: Address, role: str) -> Any:
    high, low = map(np.uint64, divmod(int(host) | int(MAPPED) * (host.version == 4), 1 << 64))
    first = 2 * (role == "victim")
    same = records["ends"][:, first] == high
    return same if high and role == "source" else same & (records["ends"][:, first + 1] == low)


def _latest(recent: Records, wanted: Any, written: int) -> Records:
    """The last record to each of the services that were last seen, and of each of the busiest pairs."""
    places = np.flatnonzero(wanted)
    places = np.roll(places, -np.searchsorted(places, written % max(len(recent), 1)))[::-1][:MOST_RECORDS]
    services = recent["keys"][places, r.CHANNEL] + recent["keys"][places, r.PORT]
    pairs = services + recent["keys"][places, r.SOURCE] + recent["keys"][places, r.VICTIM]
    _, last, counts = np.unique(pairs, return_index=True, return_counts=True)
    newest = np.sort(np.unique(services, return_index=True)[1])[:MOST_SERVICES]
    return recent[places[np.union1d(newest, last[np.argsort(-counts)[:MOST_SERVICES]])]]


def _describe(flow: np.void) -> str:
    (source,), (victim,) = (r.hosts(np.array([flow]), victims) for victims in (False, True))
    port = flow["numbers"][r.DPORT]
    return f"{Proto(flow['codes'][0]).name} {source} > {victim}" + (f" port {port:.0f}" if port > 0 else "")


def _incidents(engine: Engine, host: Address) -> list[dict[str, Any]]:
    """Those that have the host among their sampled flows."""
    found = []
    for each in engine.tracker.open.values():
        line, samples = each.records(engine.tables)
        for role in _ROLES:
            if _is_end(samples, host, role).any() or (role == "victim" and each.victim == host):
                about = {"id": each.id, "attack": each.attack.value.title, "rule": each.branch.rule.name}
                found.append({**about, "role": role, "flows": int(line["totals"][0])})
    return found
