"""Host windows, the host model's inputs: the flows of a pair of hosts, a source on a port, or a service.

A window starts once its key has had a few flows, and lasts WINDOW_SECONDS. It is handed to the model when it
holds FIRST_FLOWS, and then each time that it has grown by GROWTH, up to MOST_FLOWS.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.records import Records
from fl5g_agent.detection.table import aligned, key_of, spread
from fl5g_shared.compiled import AHEAD, in_place, prefetch, signed
from fl5g_shared.flows.schema import CLASSES, UNLABELLED, Proto
from fl5g_shared.model import host

SCOPES = tuple(r.SCOPES[name] for name in ("pair", "source_port", "service"))
WINDOW_SECONDS = 120
SKIPPED_FLOWS, FIRST_FLOWS, MOST_FLOWS, GROWTH = 2, 12, 500, 1.5
PACKETS_A_FLOW = 50  # so many unanswered packets add as much to a window's growth as a flow
MANY_HOSTS = 4  # with fewer, a source's or a service's window only repeats a pair's
REVISIT_SECONDS = (5, 1800)
SAME_LABEL = 0.9
SLOTS, KEYS, VISITS = 1 << 15, 1 << 18, 1 << 17

_FLAGS = np.array([getattr(r, name.upper()) for name in host.FLAG_SHARES])
_TCP, _REVISITS, _VERDICTS, _MEANS = (
    host.HOST_FEATURES.index(name) for name in ("tcp", "revisits", "flood_verdicts", "packets_sent")
)
_SPREADS, _DISTINCT, _FLOWS = (host.HOST_FEATURES.index(name) for name in ("spread_sent", "sources", "flows"))
_VERDICT_SHARE = tuple(0 if name.endswith("Flood") else 2 if name.endswith("Scan") else 1 for name in CLASSES)
_PARTS = (r.SOURCE, r.VICTIM, r.SUBNET, r.PORT, r.SOURCE_PORT)
_SUMS = _SPREADS + 4  # then the sum and the sum of squares of the bytes sent, and of those returned
_SLOT = np.dtype(
    [
        *(("key", "u8"), ("start", "f8"), ("last", "f8"), ("clock", "f8")),
        *(
            (name, "f4")
            for name in ("flows", "weight", "due", "gaps", "gap_squares", "label", "labelled", "_")
        ),
        ("seen", "u8", len(_PARTS)),
        ("sums", "f4", 38),
    ]
)
FOUND = np.dtype([("row", "i8"), ("scope", "i8"), ("key", "u8"), ("window", host.WINDOW)], align=True)
_FAILED = host.HOST_FEATURES.index("failed")
_VISIT = r.SCOPES["pair_port"]
_U, _HALF = np.uint64, np.uint64(32)
_inline = partial(in_place, checked=False)  # every index is masked


class Windows:
    def __init__(self, largest_batch: int) -> None:
        self._tables = aligned(SLOTS, _SLOT), np.zeros(KEYS, np.uint32), np.zeros(VISITS, np.uint64)
        self._found, self._row = np.zeros(len(SCOPES) * largest_batch, FOUND), np.zeros(_SUMS, np.float32)

    def add(self, flows: Records, verdicts: Any, offset: float) -> Records:
        """The windows that are due, in the order of their rows. Valid until the next call."""
        count = _add(flows, np.array(verdicts, np.int8), offset, *self._tables, self._row, self._found)
        return self._found[:count]


@_inline
def _log(value: float) -> Any:
    return np.log2(np.float32(min(value, 1e12) + 1)) * np.float32(1 / host.LOG_UNIT)


@_inline
def _add(
    flows: Any, verdicts: Any, offset: float, slots: Any, keys: Any, visits: Any, row: Any, found: Any
) -> int:
    count = 0
    for number in range(len(flows)):
        if flows[number].flags & r.FAILED and _is_full(flows[number], slots):
            continue  # part of a flood that has been judged, and left to the rules
        if number + AHEAD < len(flows):
            for scope in SCOPES:
                key = spread(key_of(flows[number + AHEAD], scope))
                prefetch(keys, signed(key & _U(KEYS - 1)))
                prefetch(slots, signed(key & _U(SLOTS - 1)))
            prefetch(visits, signed(spread(key_of(flows[number + AHEAD], _VISIT)) & _U(VISITS - 1)))
        flow, described = flows[number], False
        if not flow.flags or flow.flags & (r.COPY | r.TRACEROUTE) or not flow.ends[2] | flow.ends[3]:
            continue
        now = flow.clock + offset
        weight = 1 + (flow.packets / PACKETS_A_FLOW if flow.flags & r.FAILED else 0)
        revisit = _is_revisit(flow, visits)
        for scope in SCOPES:
            key = spread(key_of(flow, scope))
            # Most keys never come again: those only leave a count, tagged with the key and the period.
            spot, tag = (
                key & _U(KEYS - 1),
                np.uint32(key >> _HALF) + np.uint32(now / (4 * WINDOW_SECONDS)) * 4 & 0xFFFFFFFC,
            )
            before = keys[spot] & 3 if keys[spot] & 0xFFFFFFFC == tag else 0
            keys[spot] = tag | min(before + 1, 3)
            if before < SKIPPED_FLOWS and weight < 2:
                continue
            slot, flow.flags = slots[_place(slots, key, flow, now)], flow.flags | r.WINDOWED
            if slot.flows >= MOST_FLOWS:
                continue
            if not described:
                _describe(flow, verdicts[number], revisit, row)
                described = True
            _enter(slot, flow, row, weight)
            if slot.weight >= slot.due:
                slot.due = slot.weight * GROWTH
                if scope == SCOPES[0] or _distinct(slot.seen[signed(scope == SCOPES[1])]) >= MANY_HOSTS:
                    found[count].row, found[count].scope, found[count].key = number, scope, key
                    _features(slot, flow, scope, found[count].window)
                    count += 1
    return count


@_inline
def _is_full(flow: Any, slots: Any) -> bool:
    """Whether its service's window is full, and mostly of failures."""
    key = spread(key_of(flow, SCOPES[2]))
    place = signed(key & _U(SLOTS - 1))
    slot = slots[place ^ signed(slots[place].key != key)]
    current = slot.key == key and abs(flow.time - slot.start) < WINDOW_SECONDS
    return bool(current and slot.flows >= MOST_FLOWS and 2 * slot.sums[_FAILED] > slot.flows)


@_inline
def _is_revisit(flow: Any, visits: Any) -> bool:
    """Whether its source went to this service before, and not just now."""
    if flow.flags & r.LATER:
        return False
    key = spread(key_of(flow, _VISIT))
    spot, time = key & _U(VISITS - 1), signed(flow.time)
    gap = abs(np.int32(time - signed(visits[spot]))) if visits[spot] >> _HALF == key >> _HALF else 0
    visits[spot] = key >> _HALF << _HALF | _U(np.uint32(time))
    return bool(gap >= REVISIT_SECONDS[0] and gap <= REVISIT_SECONDS[1])


@_inline
def _describe(flow: Any, verdict: int, revisit: bool, row: Any) -> None:
    """What a flow adds to a window's sums."""
    numbers = flow.numbers
    for at in range(len(_FLAGS)):
        row[at] = flow.flags & _FLAGS[at] != 0
    row[_TCP], row[_REVISITS] = flow.codes[0] == Proto.TCP, revisit
    for at in range(len(host.VERDICT_SHARES)):
        row[_VERDICTS + at] = verdict > 0 and _VERDICT_SHARE[verdict] == at
    for end in range(2):
        packets = numbers[r.SENT + (end ^ signed(flow.turned))]
        size = numbers[r.SENT_BYTES + (end ^ signed(flow.turned))] / max(packets, 1)
        size = max(size - r.IPV6_EXTRA * (flow.ends[2] != 0), 0)
        row[_MEANS + end], row[_MEANS + 2 + end] = _log(packets), _log(size)
        whole = row[_MEANS + end] + row[_MEANS + 2 + end]
        row[_SPREADS + 2 * end], row[_SPREADS + 2 * end + 1] = whole, whole * whole
    row[_MEANS + 4] = _log(numbers[r.DUR])


@_inline
def _place(slots: Any, key: Any, flow: Any, now: float) -> int:
    """Of the key's window. A new one takes the place of one that is over, or else of the smaller of two."""
    place = signed(key & _U(SLOTS - 1))
    one, other = slots[place], slots[place ^ 1]
    if one.key != key and (
        other.key == key
        or (
            now - one.clock < WINDOW_SECONDS
            and (now - other.clock >= WINDOW_SECONDS or other.weight < one.weight)
        )
    ):
        place ^= 1
    slot = slots[place]
    if slot.key != key or abs(flow.time - slot.start) >= WINDOW_SECONDS:
        slot.key, slot.start, slot.last, slot.clock, slot.due = key, flow.time, flow.time, now, FIRST_FLOWS
        slot.flows = slot.weight = slot.gaps = slot.gap_squares = slot.labelled = 0
        for at in range(_SUMS):
            slot.sums[at] = 0
        for at in range(len(_PARTS)):
            slot.seen[at] = 0
    return place


@_inline
def _enter(slot: Any, flow: Any, row: Any, weight: float) -> None:
    gap = abs(flow.time - slot.last)
    slot.flows += 1
    slot.weight += weight
    slot.gaps += gap
    slot.gap_squares += gap * gap
    slot.last = flow.time
    if slot.labelled <= 0:  # a majority vote
        slot.label = flow.codes[3]
    slot.labelled += 1 if slot.label == flow.codes[3] else -1
    for at in range(_SUMS):
        slot.sums[at] += row[at]
    for at in range(len(_PARTS)):
        slot.seen[at] |= _U(1) << (flow.keys[_PARTS[at]] & _U(63))


@_inline
def _distinct(seen: Any) -> float:
    """Linear counting, which tells up to about 250."""
    empty = 64
    while seen:
        seen, empty = seen & (seen - _U(1)), empty - 1
    return 64 * math.log(64 / max(empty, 1))


@_inline
def _features(slot: Any, flow: Any, scope: int, window: Any) -> None:
    x, flows = window.x, slot.flows
    for at in range(_SPREADS):
        x[at] = slot.sums[at] / flows
    for end in range(2):
        mean, square = slot.sums[_SPREADS + 2 * end] / flows, slot.sums[_SPREADS + 2 * end + 1] / flows
        x[_SPREADS + end] = min(host.LOG_UNIT * math.sqrt(max(square - mean * mean, 0)), 2)
    x[_SPREADS + 2] = _log(max(slot.gap_squares * flows / max(slot.gaps * slot.gaps, 1e-9) - 1, 0))
    for at in range(len(_PARTS)):
        x[_DISTINCT + at] = _log(min(_distinct(slot.seen[at]), flows))
    x[_FLOWS], x[_FLOWS + 1] = _log(flows), _log(10 * flows / max(abs(slot.last - slot.start), 0.5))
    window.start, window.end = min(slot.start, slot.last), max(slot.start, slot.last)
    window.label = slot.label if slot.labelled >= (2 * SAME_LABEL - 1) * flows else UNLABELLED
    for word in range(4):
        window.ends[word] = flow.ends[word] if scope >> (r.SOURCE if word < 2 else r.VICTIM) & 1 else 0
