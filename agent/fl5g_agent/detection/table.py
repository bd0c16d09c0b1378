"""The loop over flows: each joins an open incident, or updates counters and may make a rule match.

Memory is fixed. A counter is 12 buckets that slide with flow time, in one table for all counters and hosts.
When the table is full a host gets in the second time that it comes, in place of the least used counter,
so sources that send one packet push nothing out.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.records import RECORD, Records
from fl5g_shared.compiled import compiled, in_place, prefetch, signed
from fl5g_shared.flows.schema import Missing
from fl5g_shared.rules.counters import BYTES, FLOWS, PACKETS
from fl5g_shared.rules.language import MOST_TERMS

BUCKETS, WAYS, ITEM_WAYS = 12, 8, 4
SLOTS, ITEMS, REFUSED_KEYS = 1 << 19, 1 << 20, 1 << 22
MOST_CLAIMS, LINES, SAMPLES, REGISTER_BITS = 1 << 14, 2048, 128, 10
LATE_FLOWS = 3  # so many in a row that are too old for a counter mean that time was set back
HEAVY_PACKETS = 100  # such a flow gets into a full table at once
REORDER_SECONDS = 60
RECORD_SECONDS = 5  # the length of a record
DONE, DEADLINE = -1, -2
SILENT = 0  # the line of port scans that an allow rule covers

_FLOWS_OF = [("scope", "i8"), ("needs", "i8"), ("lacks", "i8"), ("measure", "i8"), ("seconds", "f8")]
# `fixed` and `auto` are the signatures that it can raise: whatever the flow, or those that the flow suggests.
COUNTER = np.dtype(
    [
        *_FLOWS_OF,
        ("seed", "u8"),
        ("distinct", "i8"),
        ("rate", "f8"),
        ("fixed", "i4"),
        ("auto", "i4"),
        ("port_scan", "i8"),
        ("limit", "f8"),  # the lowest of its rules'
        ("value", "f8"),  # this and the next two are for the flow in hand
        ("key", "u8"),
        ("item", "u8"),
    ]
)
# One comparison: its terms and constant must add up to 0 or more. A branch is a run of them, all to be met.
CHECK = np.dtype([("counters", "i8", MOST_TERMS), ("factors", "f8", MOST_TERMS), ("constant", "f8")])
BRANCH = np.dtype([("counter", "i8"), ("limit", "f8"), ("first", "i8"), ("end", "i8"), ("early", "i8")])
# The flows that belong to an open incident. It is `alive` whenever they reach `least` within `seconds`.
CLAIM = np.dtype(
    [
        *_FLOWS_OF,
        *((name, "f8") for name in ("least", "amount", "since", "alive")),
        *((name, "i8") for name in ("line", "signature", "adds", "origin")),
        ("key", "u8"),
    ]
)
LINE = np.dtype(
    [
        ("totals", "f8", 6),
        ("first", "f8"),
        ("last", "f8"),
        ("registers", "u1", 1 << REGISTER_BITS),
        (
            "rates",
            "f8",
            (3, 3),
        ),  # interval, packets and bytes a second: of the last two, and the peaks before
    ],
    align=True,
)
_SLOT = np.dtype(
    [("buckets", "f4", BUCKETS), ("newest", "i8"), ("seen", "u4"), ("updates", "u2"), ("late", "u2")]
)
_ITEM = np.dtype([("tag", "u4"), ("expires", "u4"), ("bucket", "i8")])
RECENT_COUNT, ALLOWED_FLOWS = range(2)
_UNCUT, _UNTIMED = int(Missing.CAUSE), int(Missing.DURATION)
_FAR = 2.0**44  # added to a bucket's number, so that none is negative
_U, _HALF = np.uint64, np.uint64(32)

_kernel = partial(compiled, checked=False)  # every index is masked, or comes from checked rules
_inline = partial(in_place, checked=False)


class Tables(NamedTuple):
    tags: Any  # half of each slot's key, and when the slot is free again
    slots: Records
    items: Records  # the bucket in which each value of a distinct count was last seen
    refused: Any
    recent: Records  # the flows last counted, from which a new incident takes its first totals
    recent_hosts: Any  # a little of each one's source and subnet, which is quick to search
    lines: Records  # the totals of each open incident
    samples: Records
    counts: Any

    @classmethod
    def empty(cls, lookback: int) -> "Tables":
        return cls(
            tags=aligned(SLOTS, np.uint64),
            slots=aligned(SLOTS, _SLOT),
            items=aligned(ITEMS, _ITEM),
            refused=np.zeros(REFUSED_KEYS, np.uint16),
            recent=np.zeros(lookback, RECORD),
            recent_hosts=np.zeros((2, lookback), np.uint16),
            lines=np.zeros(LINES, LINE),
            samples=np.zeros((LINES, SAMPLES), RECORD),
            counts=np.zeros(2, np.int64),
        )


def aligned(size: int, dtype: Any) -> Any:
    """Zeros that start on a cache line."""
    raw = np.zeros(size * np.dtype(dtype).itemsize + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: len(raw) - 64].view(dtype)


@_inline
def key_of(flow: Any, scope: int) -> Any:
    key = _U(0)
    for part in range(r.PARTS):
        key += flow.keys[part] * _U(scope >> part & 1)
    return key


@_inline
def spread(key: Any) -> Any:
    key = (key ^ key >> _HALF) * _U(0xD6E8FEB86659FD93)
    return key ^ key >> _HALF


@_inline
def _fits(flags: int, wanted: Any) -> bool:
    return bool(flags & (wanted.needs | wanted.lacks) == wanted.needs)


@_inline
def _amount(flow: Any, wanted: Any) -> float:
    """Of a record longer than the window, the share that the window holds."""
    missing = flow.codes[r.MISSING]
    # Argus has a record for each ping, and other tools one for them all.
    if wanted.measure == FLOWS and not (missing & _UNCUT and flow.flags & r.PING):
        return 1.0
    whole = (
        flow.numbers[r.RETURNED_BYTES if flow.turned else r.SENT_BYTES]
        if wanted.measure == BYTES
        else flow.packets
    )
    seconds = RECORD_SECONDS if missing & _UNTIMED else flow.numbers[r.DUR]
    return float(min(whole, 1e15) * wanted.seconds / max(seconds, wanted.seconds))


@_inline
def _find(tags: Any, key: Any) -> int:
    for way in range(WAYS):
        place = signed(key & _U(SLOTS - 1)) ^ way
        if tags[place] >> _HALF == key >> _HALF:
            return place
    return -1


@_inline
def _admit(tags: Any, slots: Any, refused: Any, counter: Any, flow: Any, now: int) -> int:
    """An empty slot for a new key, or -1."""
    # One note for a host, not for each of its counters, lasts until a slow scan's next probe. Its last
    # 4 bits come from the flow's time, so that the flow which wrote it does not pass for the host's second.
    scope = counter.scope
    host = flow.keys[r.SOURCE if scope >> r.SOURCE & 1 else r.VICTIM if scope >> r.VICTIM & 1 else r.SUBNET]
    spot, stamp = host & _U(REFUSED_KEYS - 1), spread(_U(signed(flow.time * 1e6))) & _U(15)
    note = host >> _U(52) << _U(4) | stamp
    again = 0 < refused[spot] ^ note < 16 or flow.packets >= HEAVY_PACKETS
    if not again:
        refused[spot] = note
    place, least, home = -1, 1 << 62, signed(counter.key & _U(SLOTS - 1))
    for way in range(WAYS):
        left = signed(np.uint32(tags[home ^ way])) - now
        if left <= 0:
            place = home ^ way
            break
        if again:
            worth = (signed(slots[home ^ way].updates) - 1) * left
            if worth < least:
                place, least = home ^ way, worth
    if place >= 0:
        _clear(slots[place], signed(flow.time * counter.rate + _FAR))
        slots[place].updates = again
    return place


@_inline
def _slide(slot: Any, bucket: int) -> bool:
    """Move the window on to a bucket. False if that has already left it."""
    ahead = bucket - slot.newest
    slot.late = slot.late + 1 if ahead <= -BUCKETS else 0
    if ahead >= BUCKETS or slot.late >= LATE_FLOWS:
        _clear(slot, bucket)
    elif ahead > 0:
        for passed in range(slot.newest + 1, bucket + 1):
            slot.buckets[_U(passed) % _U(BUCKETS)] = 0
        slot.newest = bucket
    return bool(slot.late == 0)


@_inline
def _clear(slot: Any, bucket: int) -> None:
    for each in range(BUCKETS):
        slot.buckets[each] = 0
    slot.newest, slot.seen, slot.updates, slot.late = bucket, 0, 0, 0


@_inline
def _is_new(items: Any, slot: Any, key: Any, bucket: int, now: int, expires: int) -> bool:
    """Whether to count a value of a distinct count. One that was counted before moves to the new bucket."""
    first, tag, bit = (
        signed(key & _U(ITEMS - ITEM_WAYS)),
        np.uint32(key >> _HALF),
        1 << signed(key >> _U(59)),
    )
    unseen, free = not slot.seen & bit, -1
    slot.seen |= bit
    for place in range(first, first + ITEM_WAYS):
        item = items[place]
        if item.tag == tag:
            if (
                not unseen
                and 0 <= slot.newest - item.bucket < BUCKETS
                and slot.buckets[_U(item.bucket) % _U(BUCKETS)] > 0
            ):
                if item.bucket >= bucket:
                    return False
                slot.buckets[_U(item.bucket) % _U(BUCKETS)] -= 1
            item.bucket, item.expires = bucket, expires
            return True
        if item.expires <= now:
            free = place
    if free < 0:
        return unseen  # with no room to remember it, count too few and never too many
    items[free].tag, items[free].bucket, items[free].expires = tag, bucket, expires
    return True


@_inline
def read(tags: Any, slots: Any, counter: Any, flow: Any) -> float:
    """A counter's value for this flow's hosts, at its time."""
    place = _find(tags, spread(key_of(flow, counter.scope) + counter.seed))
    if place < 0:
        return 0.0
    slot, bucket, total = slots[place], signed(flow.time * counter.rate + _FAR), 0.0
    for each in range(max(bucket, slot.newest) - BUCKETS + 1, slot.newest + 1):
        total += slot.buckets[each % BUCKETS]
    return total


@_inline
def _enter(flow: Any, claim: Any, lines: Any, samples: Any) -> None:
    line, numbers, turned = lines[claim.line], flow.numbers, signed(flow.turned)
    count = signed(line.totals[0])
    line.totals[0] += 1
    line.totals[1] += flow.flagged
    for end in range(2):
        line.totals[2 + end] += numbers[r.SENT + (end ^ turned)]
        line.totals[4 + end] += numbers[r.SENT_BYTES + (end ^ turned)]
    start = numbers[r.START]
    if np.isfinite(start):
        line.first, line.last = min(line.first, start), max(line.last, start + numbers[r.DUR])
    interval = signed(flow.time / RECORD_SECONDS + _FAR)
    rates, side, seconds = line.rates, interval & 1, max(numbers[r.DUR], RECORD_SECONDS)
    if not 0 <= rates[side, 0] - interval <= REORDER_SECONDS / RECORD_SECONDS:
        rates[side, 0] = interval
        for unit in range(1, 3):
            rates[2, unit], rates[side, unit] = max(rates[2, unit], rates[side, unit]), 0.0
    if rates[side, 0] == interval:
        rates[side, 1] += numbers[r.SENT + turned] / seconds
        rates[side, 2] += numbers[r.SENT_BYTES + turned] / seconds
    source, rank = flow.keys[r.SOURCE], 1  # HyperLogLog
    while rank < 40 and source >> _U(REGISTER_BITS + rank) & _U(1):
        rank += 1
    register = source & _U((1 << REGISTER_BITS) - 1)
    line.registers[register] = max(line.registers[register], rank)
    place = count if count < SAMPLES else signed(spread(_U(count)) % _U(count + 1))
    if place < SAMPLES:
        samples[claim.line, place] = flow
    if flow.clock - claim.since > claim.seconds:
        claim.since, claim.amount = flow.clock, 0.0
    claim.amount += _amount(flow, claim)
    if claim.amount >= claim.least:
        claim.alive = max(claim.alive, flow.clock)


@_inline
def _belongs(flow: Any, claim: Any, key: Any) -> bool:
    return bool(claim.key == key and _fits(flow.flags, claim) and not flow.allowed & claim.signature)


@_inline
def count(
    flows: Any, start: int, deadline: float, offset: float, early: bool, tables: Any, rules: Any, claimed: Any
) -> tuple[int, int]:
    """Take in flows until a branch of a rule matches or the clock reaches the deadline.

    Returns the row at which it stopped, and the branch, DEADLINE or DONE. The table's own time is `offset`
    ahead of the origin's clock.
    """
    tags, slots, items, refused, recent, recent_hosts, lines, samples, counts = tables
    counters, branches, checks, wanted, chosen = rules
    for counter in counters:
        counter.value = 0.0
    for row in range(start, len(flows)):
        flow = flows[row]
        if flow.clock >= deadline:
            return row, DEADLINE
        allowed = False
        owner = _owner(flow, claimed)
        if owner >= 0:
            claim = claimed[0][owner]
            _enter(flow, claim, lines, samples)
            flow.flags |= r.CLAIMED
            if not claim.adds:
                continue
            flow.flags |= claim.adds
            allowed = claim.line == SILENT
        flags, many = flow.flags, 0
        for number in range(len(counters) if flags else 0):
            chosen[many] = number
            many += flags & wanted[0, number] == wanted[1, number]
        for number in range(many):
            counter = counters[chosen[number]]
            counter.key = spread(key_of(flow, counter.scope) + counter.seed)
            prefetch(tags, signed(counter.key & _U(SLOTS - 1)))
            prefetch(slots, signed(counter.key & _U(SLOTS - 1)))
            if counter.distinct:
                counter.item = spread(counter.key + key_of(flow, counter.distinct))
                prefetch(items, signed(counter.item & _U(ITEMS - 1)))
        now, evidence, reached = signed(flow.clock + offset), flags & r.WINDOWED != 0, False
        for number in range(many):
            counter = counters[chosen[number]]
            if flow.allowed & (counter.fixed | counter.auto & flow.signatures):
                allowed = True
                if not counter.port_scan:  # which must be recognised, or it would be taken for a flood
                    continue
            counter.value = _update(tags, slots, items, refused, counter, flow, now)
            evidence |= (counter.fixed | counter.auto) != 0
            reached |= counter.value >= counter.limit
        counts[ALLOWED_FLOWS] += allowed and not early
        if evidence:
            place = _U(counts[RECENT_COUNT]) % _U(len(recent))
            recent[place] = flow
            recent_hosts[0, place], recent_hosts[1, place] = flow.keys[r.SOURCE], flow.keys[r.SUBNET]
            counts[RECENT_COUNT] += 1
        for number in range(len(branches) if reached else 0):
            branch = branches[number]
            if counters[branch.counter].value < branch.limit or (early and not branch.early):
                continue
            for check in range(branch.first, branch.end):
                if margin(tags, slots, counters, checks[check], flow) < 0:
                    break
            else:
                return row, number
        for number in range(many):
            counters[chosen[number]].value = 0.0
    return len(flows), DONE


@_inline
def _owner(flow: Any, claimed: Any) -> int:
    claims, index, scopes = claimed
    for scope in scopes:
        key = key_of(flow, scope)
        place = signed(spread(key) & _U(len(index) - 1))
        while index[place] >= 0:
            if _belongs(flow, claims[index[place]], key):
                return signed(index[place])
            place = (place + 1) & (len(index) - 1)
    return -1


@_inline
def _update(tags: Any, slots: Any, items: Any, refused: Any, counter: Any, flow: Any, now: int) -> float:
    """Count a flow, and return the new value."""
    key, bucket = counter.key, signed(flow.time * counter.rate + _FAR)
    expires, place = now + signed(counter.seconds) + 2, _find(tags, key)
    if place < 0:
        place = _admit(tags, slots, refused, counter, flow, now)
        if place < 0:
            return 0.0
    slot, tags[place] = slots[place], key >> _HALF << _HALF | _U(expires)
    if bucket != slot.newest and not _slide(slot, bucket):
        return 0.0
    slot.updates, slot.late, total = min(slot.updates + 1, 0xFFFF), 0, np.float32(0)
    amount = (
        _is_new(items, slot, counter.item, bucket, now, expires if slot.updates > 1 else now + 1)
        if counter.distinct
        else _amount(flow, counter)
    )
    for each in range(BUCKETS):
        total += slot.buckets[each]
    slot.buckets[_U(bucket) % _U(BUCKETS)] += amount
    return float(total + amount)


@_inline
def margin(tags: Any, slots: Any, counters: Any, check: Any, flow: Any) -> float:
    total: float = check.constant
    for term in range(MOST_TERMS):
        if check.factors[term]:
            total += check.factors[term] * read(tags, slots, counters[check.counters[term]], flow)
    return total


@_kernel
def reset(tags: Any, slots: Any, counters: Any, flow: Any) -> None:
    """Empty the counters that this flow has just raised, as their flows now belong to an incident."""
    for counter in counters:
        place = _find(tags, spread(key_of(flow, counter.scope) + counter.seed))
        if counter.value and place >= 0:
            _clear(slots[place], slots[place].newest)


@_kernel
def look_back(tables: Any, claim: Any, flow: Any) -> Any:
    """The places of the recent flows that a claim would have taken in the window before this flow."""
    recent, end = tables.recent, tables.counts[RECENT_COUNT]
    places, found, place = np.empty(min(end, len(recent)), np.int64), 0, end % len(recent)
    by_source = claim.scope >> r.SOURCE & 1
    hosts, host = (
        tables.recent_hosts[1 - by_source],
        np.uint16(flow.keys[r.SOURCE if by_source else r.SUBNET]),
    )
    for _ in range(len(places)):
        place = place - 1 if place else len(recent) - 1
        if hosts[place] != host:
            continue
        earlier = recent[place]
        if earlier.keys[r.CHANNEL] == flow.keys[r.CHANNEL]:
            if flow.clock - earlier.clock > 1.1 * claim.seconds + REORDER_SECONDS:
                break
            if earlier.flags and _belongs(earlier, claim, key_of(earlier, claim.scope)):
                places[found], found = place, found + 1
    return places[:found][::-1].copy()


@_kernel
def hand_over(tables: Any, claim: Any, places: Any) -> None:
    """Add recent flows to a claim's incident. No other incident gets them."""
    for place in places:
        _enter(tables.recent[place], claim, tables.lines, tables.samples)
        tables.recent[place].flags = 0


@_kernel
def index_of(claims: Any) -> Any:
    """A hash table from each claim's key to its number."""
    size = 64
    while size < 4 * len(claims):
        size *= 2
    index = np.full(size, -1, np.int32)
    for number in range(len(claims)):
        place = signed(spread(claims[number].key) & _U(size - 1))
        while index[place] >= 0:
            place = (place + 1) & (size - 1)
        index[place] = number
    return index


def bucket_rate(measure: int, seconds: int) -> float:
    """Buckets a second. Flows are counted over the whole window and up to a bucket more, so a limit holds at
    every timing. Volume is counted over a little less, so that a stream's records are never in it twice."""
    return (BUCKETS + 0.25 if measure in (PACKETS, BYTES) else BUCKETS - 1) / seconds
