"""Choosing which of a frame's IP headers counts: the innermost, unless its tunnel looks made up.

Anyone can send a host well-formed tunnel packets. So each receiver has budgets for doubtful ones, and past
them they count as what they are on the outside. docs/meter.md has the rules and their limits.
"""

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place, signed
from fl5g_shared.meter.headers import (
    ICMP,
    ICMPV6,
    MIXER,
    PFCP_PORT,
    PLAIN,
    SCTP,
    SYN,
    TCP,
    UDP,
    WRAPPER,
    Rows,
)
from fl5g_shared.meter.packets import FIRST_FRAGMENT, LATER_FRAGMENT, NO_TUNNEL

SECOND = 1_000_000
# A budget is kept as the time at which it is whole again.
BUDGET = 4 * SECOND
STRANGER_COST = BUDGET // 16  # fewer packets than make any incident
NEW_ADDRESSES_COST = BUDGET // 512
ANSWER_TIME = SECOND  # for the tunnels of a link that was busy before the capture began
KNOWN_AFTER = 3  # packets of a sender; a mirror can make two of one
MAX_FRAGMENTS, REORDERING = 8, 16
ACK = 0x10
SIGNALLING_PORTS = (2123, 2152, PFCP_PORT)  # GTP-C, and GTP-U's echoes and errors

# Caches of one size, in one array. A key has WAYS places, of which the least recently used is taken.
ENTRY = np.dtype([("key", np.int64), ("used", np.int64), ("value", np.int64)])
SENDERS, TRUSTED = 0, 1  # tunnels, by their two ends; the first with their packets so far
CONVERSATIONS, ADDRESSES = 2, 3  # seen inside tunnels
HOSTS = 4  # those whose own packets are on the link, with the time from which answers are expected of them
NODES = 5  # those that send a mobile network's signalling
BUDGETS = 6  # by receiver
DATAGRAMS = 7  # opened first fragments, with the number of later ones that may follow
SET_BITS, WAYS = 12, 4


def new_caches() -> Rows:
    return np.zeros((DATAGRAMS + 1) * WAYS << SET_BITS, ENTRY)


@in_place
def _mix(first: int, second: int) -> int:
    mixed = (signed(first) * MIXER + signed(second) + 1) * MIXER
    return mixed ^ mixed >> 32


@in_place
def _ends(row: np.void) -> tuple[int, int]:
    return _mix(row["src_high"], row["src_low"]), _mix(row["dst_high"], row["dst_low"])


@in_place
def _address(high: int, low: int, whole_network: bool) -> int:
    """A key for an address, or for its /24 or /48."""
    if whole_network:
        return _mix(signed(high) >> 16, 0 if high else signed(low) >> 8)
    return _mix(high, low)


@in_place
def _first_place(cache: int, key: int) -> int:
    return (cache << SET_BITS | key >> 8 & (1 << SET_BITS) - 1) * WAYS


@in_place
def _get(caches: Rows, cache: int, key: int, now: int) -> int:
    """The key's value, or 0."""
    first = _first_place(cache, key)
    for place in range(first, first + WAYS):
        entry = caches[np.uint64(place)]
        if entry["key"] == key:
            entry["used"] = now
            return entry["value"]  # type: ignore[no-any-return]
    return 0


@in_place
def _swap(caches: Rows, cache: int, key: int, now: int, value: int) -> int:
    """Sets the key's value, and gives the one before, or 0."""
    first = _first_place(cache, key)
    chosen, before = first, 0
    for place in range(first, first + WAYS):
        entry = caches[np.uint64(place)]
        if entry["key"] == key:
            chosen, before = place, entry["value"]
            break
        if entry["used"] < caches[np.uint64(chosen)]["used"]:
            chosen = place
    entry = caches[np.uint64(chosen)]
    entry["key"], entry["used"], entry["value"] = key, now, value
    return before


@in_place
def _continues(caches: Rows, row: np.void, now: int) -> bool:
    """Whether a packet answers an earlier one, or follows its own SYN."""
    src, dst = _ends(row)
    if row["proto"] == TCP:
        src, dst = _mix(src, row["sport"]), _mix(dst, row["dport"])
    side, opening = 1 if src < dst else 2, 4 if row["tcp_flags"] & SYN else 0
    before = _swap(caches, CONVERSATIONS, src + dst, now, side | opening)
    return before != 0 and (before & 3 != side or (before > 4 and row["tcp_flags"] & (SYN | ACK) == ACK))


@in_place
def _note_senders(caches: Rows, rows: Rows, layers: Rows, first: int) -> None:
    """Looks ahead, or the many stations of a busy link would all be strangers when a capture begins."""
    for at in range(first, len(rows)):
        if layers[at]["role"] == WRAPPER:
            sender, receiver = _ends(rows[at])
            tunnel, now = _mix(sender, receiver), rows[at]["time"]
            _swap(caches, SENDERS, tunnel, now, _get(caches, SENDERS, tunnel, now) + 1)


@in_place
def _earns_trust(caches: Rows, sender: int, receiver: int, innermost: np.void, now: int) -> bool:
    tunnel = _mix(sender, receiver)
    if not (
        _get(caches, NODES, sender, now)
        or _get(caches, SENDERS, _mix(receiver, sender), now)
        or (_get(caches, SENDERS, tunnel, now) >= KNOWN_AFTER and _continues(caches, innermost, now))
    ):
        return False
    _swap(caches, TRUSTED, tunnel, now, 1)
    if not _get(caches, HOSTS, sender, now):
        _swap(caches, HOSTS, sender, now, now + ANSWER_TIME)
    return True


@in_place
def _is_familiar(caches: Rows, inner: np.void, trusted: bool, now: int) -> bool:
    if _swap(caches, ADDRESSES, _address(inner["dst_high"], inner["dst_low"], trusted), now, 1):
        return True
    return _swap(caches, ADDRESSES, _address(inner["src_high"], inner["src_low"], trusted), now, 1) != 0


@in_place
def _affords(caches: Rows, receiver: int, cost: int, now: int) -> bool:
    """Each cost has its own budget. Refused packets pay too, so that none of a lasting flood gets through."""
    budget = _mix(receiver, cost)
    owed = max(_get(caches, BUDGETS, budget, now) - now, 0) + cost
    _swap(caches, BUDGETS, budget, now, now + min(owed, BUDGET + STRANGER_COST))
    return owed <= BUDGET


@in_place
def _is_opened(
    caches: Rows, sender: int, receiver: int, trusted: bool, inner: np.void, innermost: np.void
) -> bool:
    now = inner["time"]
    trusted = trusted or _earns_trust(caches, sender, receiver, innermost, now)
    familiar = _is_familiar(caches, inner, trusted, now)
    if not trusted:
        stranger = _get(caches, SENDERS, _mix(sender, receiver), now) < KNOWN_AFTER
        if stranger or 0 < _get(caches, HOSTS, receiver, now) <= now:
            return _affords(caches, receiver, signed(STRANGER_COST), now)
    return familiar or _affords(caches, receiver, signed(NEW_ADDRESSES_COST), now)


@in_place
def _shows_host(row: np.void) -> bool:
    """Whether a packet shows that its source's own traffic is on this link, besides a core's signalling."""
    proto, sport, dport = row["proto"], signed(row["sport"]), signed(row["dport"])
    if proto == TCP:
        return bool(row["tcp_flags"] & ACK)
    if proto == UDP:
        return sport != 0 and sport not in SIGNALLING_PORTS and dport not in SIGNALLING_PORTS
    return bool((proto == ICMP and sport == 3) or (proto == ICMPV6 and sport == 1))  # unreachable


@in_place
def _datagram(row: np.void, layer: np.void) -> int:
    src, dst = _ends(row)
    return _mix(_mix(src, dst), layer["datagram"])


@in_place
def _is_remainder(caches: Rows, rows: Rows, layers: Rows, at: int) -> bool:
    """Whether a later fragment is of a tunnel packet, whose first fragment stands for all of it."""
    datagram, now = _datagram(rows[at], layers[at]), rows[at]["time"]
    left = _get(caches, DATAGRAMS, datagram, now)
    if left:
        _swap(caches, DATAGRAMS, datagram, now, left - 1)
        return True
    for ahead in range(at + 1, min(at + REORDERING, len(rows))):
        begins = layers[ahead]["role"] == WRAPPER and rows[ahead]["fragment"] == FIRST_FRAGMENT
        if begins and _datagram(rows[ahead], layers[ahead]) == datagram:
            return True
    return False


@in_place
def choose_layers(rows: Rows, layers: Rows, caches: Rows, chosen: NDArray[np.int64]) -> tuple[int, int]:
    """Lists the rows that count. Gives their number, and that of the tunnel packets left closed."""
    count = closed = at = 0
    noted = False
    while at < len(rows):
        last = at
        while layers[last]["role"] == WRAPPER:
            last += 1
        while at < last:
            sender, receiver = _ends(rows[at])
            trusted = _get(caches, TRUSTED, _mix(sender, receiver), rows[at]["time"]) != 0
            if not trusted and not noted:
                _note_senders(caches, rows, layers, at)
                noted = True
            if not _is_opened(caches, sender, receiver, trusted, rows[at + 1], rows[last]):
                break
            if rows[at]["fragment"]:
                _swap(caches, DATAGRAMS, _datagram(rows[at], layers[at]), rows[at]["time"], MAX_FRAGMENTS)
            at += 1
        row = rows[at]
        closed += at < last
        if row["direction"] == NO_TUNNEL and layers[at]["role"] == PLAIN:
            if _shows_host(row):
                _swap(caches, HOSTS, _ends(row)[0], row["time"], 1)
            elif row["proto"] == SCTP or row["sport"] == row["dport"] == PFCP_PORT:
                _swap(caches, NODES, _ends(row)[0], row["time"], 1)
        if row["fragment"] != LATER_FRAGMENT or not _is_remainder(caches, rows, layers, at):
            chosen[count] = at
            count += 1
        at = last + 1
    return count, closed
