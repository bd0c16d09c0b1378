"""The flow table: packets counted into slices of 5 seconds, by Argus's rules.

Slices lie in a ring buffer in the order of their first packets, so the oldest are the first to be reported
and forgotten. Each has a serial number, whose low bits are its place. A hash bucket holds the number of its
newest slice, which links to the next older one. A link to a forgotten slice ends the chain, so nothing is
ever deleted. A flow's next slice is a copy of its last one, with the counts cleared.
"""

import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place, prefetch
from fl5g_shared.meter.packets import FIRST_FRAGMENT, LATER_FRAGMENT, NO_TUNNEL

SECOND = 1_000_000
SLICE = 5 * SECOND  # models are trained on the same
# How long a flow is remembered, from the start of its last slice.
TCP_MEMORY, ICMP_MEMORY, OTHER_MEMORY = (SLICE + idle * SECOND for idle in (60, 5, 30))
FRAGMENT_MEMORY = 5 * SECOND
BACKLOG_STEP = 1 << 15  # a silence makes a whole table due at once, and it is then reported so many at a time

ICMP, TCP, UDP, ESP, ICMP6 = 1, 6, 17, 50, 58
FIN, SYN, RST, ACK = 1, 2, 4, 16
# What a flow has shown so far.
SAW_SYN, SAW_SYN_ACK, ESTABLISHED, SAW_FIN, SAW_RST = 1, 2, 4, 8, 16
CONTINUED, TUNNELLED, REVERSED = 32, 64, 128  # REVERSED: the second end is the source
# Where a TCP connection stands.
_SYN_SENT, _SYN_RECEIVED, _OPEN, _CLOSING = range(4)

# A flow's key is its addresses and a number. From the lowest bit, that has 32 for two ports or some other
# name, 8 for the protocol, 8 for ICMP's type, 8 for its code, and these flags.
PORTS, ONE_WAY, STRAY_FRAGMENT = 1 << 56, 1 << 57, 1 << 58

# The first end is the one that sent the first packet.
FLOW = np.dtype(
    [
        ("src_high", np.uint64),
        ("src_low", np.uint64),
        ("dst_high", np.uint64),
        ("dst_low", np.uint64),
        ("rest", np.int64),  # of the key
        ("older", np.int64),
        ("start", np.int64),
        ("last", np.int64),
        ("hash", np.uint32),
        ("syn_ack", np.uint32),
        ("ack_data", np.uint32),
        ("seen", np.uint8),
        ("stage", np.uint8),
        ("icmp_type", np.uint8),
        ("icmp_code", np.uint8),
    ],
    align=True,
)
END = np.dtype(
    [
        ("bytes", np.int64),
        ("last", np.int64),  # the time of its last packet in the handshake
        ("packets", np.uint32),
        ("base", np.uint32),  # its first TCP sequence number
        ("window", np.uint16),
        ("scale", np.uint8),
        ("ttl", np.uint8),
        ("tos", np.uint8),
        ("sent", np.bool_),  # in this slice or an earlier one
    ],
    align=True,
)
TUNNEL = np.dtype(
    [
        ("src_high", np.uint64),
        ("src_low", np.uint64),
        ("dst_high", np.uint64),
        ("dst_low", np.uint64),
        ("teid", np.uint32),
        ("qfi", np.int8),
        ("direction", np.uint8),
    ],
    align=True,
)
_DATAGRAM = np.dtype([("time", np.int64), ("name", np.uint64), ("rest", np.int64)])
_KEY = np.dtype([("rest", np.int64), ("hash", np.uint32)], align=True)

_AHEAD = 8  # packets for which memory is fetched in advance
_FIRST_SIZE = 1 << 10
_BUCKETS_PER_SLICE = 4
_DATAGRAMS = 1 << 14
_RECENT = 3  # packets whose times say what time it is, so that a wild one among them ends no slice
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Records = NDArray[np.void]


class Slices(NamedTuple):
    """Neighbours in the table, valid until it is next changed."""

    flows: Records
    ends: Records  # two for each
    tunnels: Records


class Table:
    """Holds at most `max_flows` slices. Memory is reserved at once, and touched only as the table grows."""

    def __init__(self, max_flows: int) -> None:
        if max_flows < 1:
            raise ValueError("the table must hold at least one flow")
        self.evicted = 0
        self.now = 0
        # Serial numbers: forgotten < _oldest <= reported < waiting <= open < next. An empty bucket holds 0.
        self._oldest = self.waiting = self.next = 1
        self._most = max_flows
        room = 1 << (max_flows - 1).bit_length()
        self._size = min(room, _FIRST_SIZE)
        self._all = Slices(np.zeros(room, FLOW), np.zeros(2 * room, END), np.zeros(room, TUNNEL))
        self._buckets = np.zeros(room * _BUCKETS_PER_SLICE, np.int64)
        self._datagrams = np.zeros(_DATAGRAMS, _DATAGRAM)
        self._recent = np.zeros(0, np.int64)
        self._seed = np.uint64(secrets.randbits(64))  # so that no sender can aim at one bucket

    def add(self, packets: Records) -> Iterator[Slices]:
        """Count packets, and give the slices that are over or had to make room."""
        keys = np.empty(len(packets), _KEY)
        _identify(packets, keys, self._datagrams, self._seed)
        while len(packets):
            mask, limit = self._size - 1, self._oldest + min(self._size, self._most)
            done, self.next = _count(
                packets, keys, *self._all, self._buckets, mask, self._oldest, self.waiting, self.next, limit
            )
            times = packets["time"][max(done - _RECENT, 0) : done]
            self._recent = np.concatenate((self._recent, times))[-_RECENT:]
            yield from self._advance(self._recent, done + BACKLOG_STEP)
            packets, keys = packets[done:], keys[done:]
            if len(packets) and self.next - self._oldest == min(self._size, self._most):
                yield from self._make_room()

    def expire(self, now: int) -> Iterator[Slices]:
        return self._advance(np.array([now], np.int64), BACKLOG_STEP)

    def finish(self, most: int | None = None) -> Iterator[Slices]:
        yield from self._report(min(self.waiting + most, self.next) if most else self.next)
        self._oldest = self.waiting

    def between(self, first: int, end: int) -> Iterator[Slices]:
        """The slices with these serial numbers, in two parts if the ring wraps there."""
        flows, ends, tunnels = self._all
        while first < end:
            low = first % self._size
            high = min(low + end - first, self._size)
            yield Slices(flows[low:high], ends[2 * low : 2 * high], tunnels[low:high])
            first += high - low

    def first_younger(self, age: int, first: int) -> int:
        """The number of the first slice, from `first` on, that is not yet so old."""
        now = np.array([self.now], np.int64)
        return _first_near(self._all.flows, self._size - 1, first, self.next, now, age)

    def _advance(self, times: NDArray[np.int64], most: int) -> Iterator[Slices]:
        self.now = int(times[-1])
        flows, mask = self._all.flows, self._size - 1
        end = min(self.waiting + most, self.next)
        yield from self._report(_first_near(flows, mask, self.waiting, end, times, SLICE))
        self._oldest = _first_near(flows, mask, self._oldest, self.waiting, times, TCP_MEMORY)

    def _report(self, end: int) -> Iterator[Slices]:
        first, self.waiting = self.waiting, end
        return self.between(first, end)

    def _make_room(self) -> Iterator[Slices]:
        if self._size < self._most:
            self._grow()
            return
        self._oldest += max(self._most // 64, 1)
        if self._oldest > self.waiting:
            self.evicted += self._oldest - self.waiting
            yield from self._report(self._oldest)

    def _grow(self) -> None:
        """Double the ring in place: each slice either stays, or moves up by the old size."""
        size, split = self._size, self._oldest % self._size
        low, high = (split, size) if self._oldest & size else (0, split)
        for array, each in zip(self._all, (1, 2, 1), strict=True):
            array[each * (size + low) : each * (size + high)] = array[each * low : each * high]
        self._size *= 2
        buckets = self._buckets[: self._size * _BUCKETS_PER_SLICE]
        buckets[:] = 0
        _link(self._all.flows, buckets, self._size - 1, self._oldest, self.next)


@in_place
def _first_near(flows: Records, mask: int, first: int, end: int, times: NDArray[np.int64], span: int) -> int:
    """The first slice that began within `span` of one of `times`, on either side: clocks are set back too."""
    for number in range(first, end):
        start = flows[number & mask]["start"]
        for time in times:
            if abs(time - start) < span:
                return number
    return end


@in_place
def _link(flows: Records, buckets: NDArray[np.int64], mask: int, first: int, end: int) -> None:
    for number in range(first, end):
        flow = flows[number & mask]
        bucket = flow["hash"] & (len(buckets) - 1)
        flow["older"] = buckets[bucket]
        buckets[bucket] = number


@in_place
def _identify(packets: Records, keys: Records, datagrams: Records, seed: np.uint64) -> None:
    """Both directions of a flow get the same hash, and later fragments the key of the first."""
    for index in range(len(packets)):
        packet, key = packets[index], keys[index]
        time = packet["time"]
        rest = _rest(packet)
        src = _mix(_mix(packet["src_high"] ^ seed) ^ packet["src_low"])
        dst = _mix(_mix(packet["dst_high"] ^ seed) ^ packet["dst_low"])
        if packet["fragment"]:
            name = _mix(_mix(src) ^ dst) ^ np.uint64(packet["ip_id"] << 8 | packet["proto"])
            datagram = datagrams[_mix(name) & np.uint64(_DATAGRAMS - 1)]
            if packet["fragment"] == FIRST_FRAGMENT:
                datagram["time"], datagram["name"] = time, name
                datagram["rest"] = rest
            elif datagram["name"] == name and abs(time - datagram["time"]) < FRAGMENT_MEMORY:
                rest = datagram["rest"]
        key["hash"] = _mix(_mix(src ^ np.uint64(rest)) + _mix(dst ^ np.uint64(_mirrored(rest))))
        key["rest"] = rest


@in_place
def _count(
    packets: Records,
    keys: Records,
    flows: Records,
    ends: Records,
    tunnels: Records,
    buckets: NDArray[np.int64],
    mask: int,
    oldest: int,
    waiting: int,
    following: int,
    limit: int,
) -> tuple[int, int]:
    """Count packets until the serial numbers reach `limit`. Return how many, and the next number."""
    bucket_mask = (mask + 1) * _BUCKETS_PER_SLICE - 1
    for index in range(len(packets)):
        if following == limit:
            return index, following
        packet = packets[index]
        time = packet["time"]
        key = keys[index]
        rest, code = key["rest"], key["hash"]
        mirrored = _mirrored(rest)
        if index + 2 * _AHEAD < len(keys):
            prefetch(buckets, keys[index + 2 * _AHEAD]["hash"] & bucket_mask)
            soon = buckets[keys[index + _AHEAD]["hash"] & bucket_mask]
            soon = (soon if soon >= oldest else following + _AHEAD) & mask
            prefetch(flows, soon)
            prefetch(flows, soon + 1)
            prefetch(ends, 2 * soon)
            prefetch(ends, 2 * soon + 1)
        bucket = code & bucket_mask

        number, newer, side = buckets[bucket], 0, 0
        while number >= oldest:
            flow = flows[number & mask]
            if flow["hash"] == code:
                if flow["rest"] == rest and _goes_forward(flow, packet):
                    break
                if flow["rest"] == mirrored and _goes_back(flow, packet):
                    side = 1
                    break
            newer, number = number, flow["older"]

        place = number & mask
        flow = flows[place]
        known = number >= oldest and not _is_over(flow, packet)
        if not (known and number >= waiting and abs(time - flow["start"]) < SLICE):
            if number >= oldest:  # the new slice takes this one's place in the chain
                if newer:
                    flows[newer & mask]["older"] = flow["older"]
                else:
                    buckets[bucket] = flow["older"]
            before, place = place, following & mask
            flow = flows[place]
            if known:
                flows[place] = flows[before]
                ends[2 * place], ends[2 * place + 1] = ends[2 * before], ends[2 * before + 1]
                if flow["seen"] & TUNNELLED:
                    tunnels[place] = tunnels[before]
                flow["seen"] = flow["seen"] & ~SAW_RST | CONTINUED
            else:
                side = 0
                _begin(flow, packet, rest, code)
            for end in (ends[2 * place], ends[2 * place + 1]):
                end["packets"] = end["bytes"] = 0
                if not known:
                    end["sent"] = end["scale"] = end["window"] = 0
            flow["start"] = flow["last"] = time
            flow["older"], buckets[bucket] = buckets[bucket], following
            following += 1

        end = ends[2 * place + side]
        if packet["proto"] == TCP and packet["fragment"] != LATER_FRAGMENT:
            _follow_tcp(flow, end, ends[2 * place + 1 - side], packet, known)
        if packet["direction"] != NO_TUNNEL and side == _source(flow) and not end["packets"]:
            flow["seen"] |= TUNNELLED
            _note_tunnel(tunnels[place], packet)
        end["packets"] += 1
        end["bytes"] += packet["size"]
        end["ttl"], end["tos"], end["sent"] = packet["ttl"], packet["tos"], True
        flow["start"], flow["last"] = min(flow["start"], time), max(flow["last"], time)
    return len(packets), following


@in_place
def _mix(value: Any) -> Any:
    product = value * _MULTIPLIER
    return product ^ product >> np.uint64(32)


@in_place
def _rest(packet: Any) -> Any:
    """The key's number, which tells flows between two hosts apart."""
    proto, kind, code = np.int64(packet["proto"]), np.int64(packet["sport"]), np.int64(packet["dport"])
    rest = proto << 32
    if packet["fragment"] == LATER_FRAGMENT:
        return rest | ONE_WAY | STRAY_FRAGMENT | packet["ip_id"]
    if proto in (TCP, UDP):
        return rest | PORTS | kind << 16 | code
    if proto == ICMP and kind in (0, 8):  # each ping is a flow
        return rest | 8 << 40 | packet["seq"]
    if (proto == ICMP and 13 <= kind <= 18) or (proto == ICMP6 and kind in (128, 129, 135, 136)):
        reply = kind in (14, 16, 18, 129, 136)
        return rest | (kind - reply) << 40
    if proto in (ICMP, ICMP6):
        port = np.int64(packet["ack"]) if proto == ICMP and kind == 3 and code == 3 else 0
        return rest | ONE_WAY | (code & 255) << 48 | (kind & 255) << 40 | port
    return rest | ONE_WAY | packet["seq"] if proto == ESP else rest


@in_place
def _mirrored(rest: int) -> int:
    """The same for a packet in the other direction. For a one-way flow, a number that no flow has."""
    if rest & PORTS:
        return rest >> 32 << 32 | (rest & 0xFFFF) << 16 | rest >> 16 & 0xFFFF
    return -1 if rest & ONE_WAY else rest


@in_place
def _goes_forward(flow: Any, packet: Any) -> Any:
    src = flow["src_low"] == packet["src_low"] and flow["src_high"] == packet["src_high"]
    return src and flow["dst_low"] == packet["dst_low"] and flow["dst_high"] == packet["dst_high"]


@in_place
def _goes_back(flow: Any, packet: Any) -> Any:
    src = flow["src_low"] == packet["dst_low"] and flow["src_high"] == packet["dst_high"]
    return src and flow["dst_low"] == packet["src_low"] and flow["dst_high"] == packet["src_high"]


@in_place
def _is_over(flow: Any, packet: Any) -> Any:
    """Whether the packet begins a new flow: after a silence, or as a connection that uses the ports again."""
    age, proto = abs(packet["time"] - flow["start"]), packet["proto"]
    if proto == TCP:
        return age >= TCP_MEMORY or (flow["stage"] == _CLOSING and packet["tcp_flags"] & (SYN | ACK) == SYN)
    return age >= (ICMP_MEMORY if proto in (ICMP, ICMP6) else OTHER_MEMORY)


@in_place
def _begin(flow: Any, packet: Any, rest: Any, code: Any) -> None:
    flow["src_high"], flow["src_low"] = packet["src_high"], packet["src_low"]
    flow["dst_high"], flow["dst_low"] = packet["dst_high"], packet["dst_low"]
    flow["rest"], flow["hash"] = rest, code
    flow["icmp_type"], flow["icmp_code"] = packet["sport"], packet["dport"]
    flow["syn_ack"] = flow["ack_data"] = flow["seen"] = flow["stage"] = 0


@in_place
def _source(flow: Any) -> int:
    return 1 if flow["seen"] & REVERSED else 0


@in_place
def _follow_tcp(flow: Any, end: Any, other: Any, packet: Any, known: bool) -> None:
    flags, time, stage = packet["tcp_flags"], packet["time"], flow["stage"]
    if not end["sent"]:
        end["base"] = packet["seq"] - (0 if flags & SYN or known else 1)
    if flags & SYN and packet["window_scale"] >= 0:
        end["scale"] = min(packet["window_scale"], 14)
    if (packet["window"] and not flags & (FIN | RST)) or not (known or flags & RST):
        end["window"] = packet["window"]

    acknowledges = other["sent"] and packet["ack"] == np.uint32(other["base"] + 1)
    if flags & RST:
        flow["seen"] |= SAW_RST
        if not (known and stage == _SYN_SENT and acknowledges):  # after a refusal, a SYN is another try
            flow["stage"] = _CLOSING
    elif flags & FIN and (known or (flags & SYN == 0 and (flags & ACK or flags & 0x3F == FIN))):
        flow["seen"] |= SAW_FIN
        flow["stage"] = _CLOSING
    elif not known:
        if flags & (SYN | FIN) != SYN:
            flow["seen"], flow["stage"] = ESTABLISHED, _OPEN
        elif flags & ACK:
            flow["seen"], flow["stage"] = SAW_SYN_ACK, _SYN_RECEIVED
        else:
            flow["seen"], flow["stage"] = SAW_SYN, _SYN_SENT
    elif stage == _SYN_SENT and flags & (SYN | ACK) == SYN | ACK:
        flow["seen"] |= SAW_SYN_ACK
        flow["stage"] = _SYN_RECEIVED
        if acknowledges:
            flow["syn_ack"] = abs(time - other["last"])
    elif stage <= _SYN_RECEIVED and flags & (SYN | ACK) == ACK:
        flow["seen"] |= ESTABLISHED
        flow["stage"] = _OPEN
        if stage == _SYN_RECEIVED and acknowledges:
            if flow["seen"] & SAW_SYN:
                flow["ack_data"] = abs(time - other["last"])
            else:  # the capture began with the server's answer
                flow["seen"] = flow["seen"] & ~TUNNELLED | REVERSED
    end["last"] = time


@in_place
def _note_tunnel(tunnel: Any, packet: Any) -> None:
    tunnel["src_high"], tunnel["src_low"] = packet["outer_src_high"], packet["outer_src_low"]
    tunnel["dst_high"], tunnel["dst_low"] = packet["outer_dst_high"], packet["outer_dst_low"]
    tunnel["teid"], tunnel["qfi"], tunnel["direction"] = packet["teid"], packet["qfi"], packet["direction"]
