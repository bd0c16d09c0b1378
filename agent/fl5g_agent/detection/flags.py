"""Sets each flow's flags, from its own columns and from what its two hosts did last."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.addresses import MAPPED, NOT_IP, to_words
from fl5g_agent.detection.clock import advance
from fl5g_agent.detection.records import RECORD, Records
from fl5g_agent.detection.table import RECORD_SECONDS, spread
from fl5g_shared.compiled import AHEAD, compiled, in_place, prefetch, signed
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES, Cause, Handshake, Missing, Proto, State
from fl5g_shared.rules.attacks import Attack

HEADER_BYTES = 100  # a TCP packet without data is 54 to 78 bytes
ACK_BYTES, SYN_BYTES, EMPTY_DATAGRAM = 66, 74, 42
MIN_FRAME = 60  # a SYN with an operating system's options is longer
SMALL_BYTES, REQUEST_BYTES, BANNER_BYTES, HELD_BYTES, LOGIN_BYTES = 128, 600, 1000, 2000, 10_000
TRICKLE_BYTES = 180  # for each packet; more is a whole request to a server that is slow to answer
OPENING_BYTES, MORE_BYTES = 400, 24  # the data of a whole trickle: at first, and then for each packet
TINY_WINDOW = 1460  # less than one segment
HELD_SECONDS = 10  # in one record, where the sensor reports seldom
SLOW_HANDSHAKE_SECONDS = 2  # such a connection is slow because its server is
RETRY_SECONDS, RETRIES = 0.3, 16  # for each SYN, and the most that count as one attempt
HALF_SEEN = (4, 500)  # packets; more are left to the limits on packets
DROWNED = 500  # packets for each answer, at which the answers are no conversation
STREAM_SIZED = 25_000  # packets in a record; no datagram from the victim makes so many a conversation
POLL_BYTES, POLL_ANSWER_BYTES = 20, 300  # of data
PROBE_PACKETS, STREAM_PACKETS, TRICKLE_PACKETS = 6, 4, 5
BUSY_CONNECTIONS, BUSY_SECONDS = 15, 10
KNOWN_SECONDS, ASKED_SECONDS = 1800, 30
WELL_KNOWN, SERVICE_PORTS, HTTPS = 1024, 10_000, 443

_AMPLIFIER, _COLLECTOR, _BULK = 1 << 60, 1 << 61, 1 << 62
_NEEDS_HISTORY = 1 << 59
_PORTS = np.zeros(1 << 16, np.int64)
for _flag, _ports in {
    # UDP services that answer a small question at length, from echo and DNS to memcached and BACnet.
    _AMPLIFIER: [
        *(7, 17, 19, 53, 69, 111, 123, 137, 161, 177, 389, 427, 500, 520, 623, 1194, 1434, 1900, 3283, 3389),
        *(3702, 4500, 5093, 5351, 5353, 5683, 10001, 10074, 11211, 27015, 32414, 33848, 37810, 47808),
    ],
    _COLLECTOR: [162, 514, 2055, 4739, 6343, 8125, 12201, 25826],  # traps, syslog, flow and metric exports
    _BULK: [HTTPS, 2152, 4789, 5001, 5201, 8443],  # QUIC, GTP-U, VXLAN and iperf
    r.CONTROL: [2123, 8805],
    r.CORE: [2123, 2152, 8805],
    r.LOGIN: [21, 22, 23, 2222, 2323, 3389, 5900],
    r.WEB: [80, HTTPS],
    r.DNS: [53],
    r.TRACEROUTE: list(range(33434, 33691)),
    r.HIGH_PORT: list(range(SERVICE_PORTS, 1 << 16)),  # where media, FTP data and NAT traversal wander
}.items():
    _PORTS[_ports] |= _flag

_DENIES = np.array([name.endswith("Flood") for name in CLASSES])
_OF_CLASS = np.array([Attack.of_class(name).value.bit if code else 0 for code, name in enumerate(CLASSES)])
_SYN_CLASS, _ICMP_CLASS, _CLASS_COUNT = CLASSES.index("SYNFlood"), CLASSES.index("ICMPFlood"), len(CLASSES)
_UDP_FLOOD, _ICMP_FLOOD, _IP_FLOOD, _UDP_REFLECTION, _SYN_FLOOD, _TCP_FLOOD, _TCP_REFLECTION = (
    Attack[name].value.bit
    for name in (
        "UDP_FLOOD",
        "ICMP_FLOOD",
        "IP_FLOOD",
        "UDP_REFLECTION",
        "SYN_FLOOD",
        "TCP_FLOOD",
        "TCP_REFLECTION",
    )
)
_UDP_SCAN, _SYN_SCAN, _CONNECT_SCAN, _STEALTH_SCAN, _UDP_SWEEP, _TCP_SWEEP, _PING_SWEEP = (
    Attack[name].value.bit
    for name in (
        "UDP_SCAN",
        "SYN_SCAN",
        "CONNECT_SCAN",
        "STEALTH_SCAN",
        "UDP_SWEEP",
        "TCP_SWEEP",
        "PING_SWEEP",
    )
)

# A source's last connection to a service.
_LAST = np.dtype([("key", "u8"), ("time", "f8"), *((name, "f4") for name in ("gap", "sent", "got", "count"))])
_TALKED, _SENT, _SEEN = range(3)  # apart, so that a flood cannot wipe out who has had a conversation
_MARKS, _LASTS = 1 << 18, 1 << 16
_U = np.uint64
_UNCUT, _NO_STATE, _NO_TIMING, _NO_TTL = map(int, (Missing.CAUSE, Missing.STATE, Missing.TIMING, Missing.TTL))

_kernel = partial(compiled, checked=False)  # every index is masked, or a port that has been checked
_inline = partial(in_place, checked=False)


class Flagger:
    """What it remembers is a cache: a newer flow may take an older one's place."""

    def __init__(self) -> None:
        self._marks, self._lasts = np.zeros((3, _MARKS), np.uint64), np.zeros(_LASTS, _LAST)

    def records(self, flows: Flows, verdicts: Any, salt: int, clock: Records) -> Records:
        """`salt` keeps one origin's hosts apart from another's. `clock` is that origin's, and moves on."""
        records = np.empty(len(flows), RECORD)
        records["numbers"], records["codes"] = flows.numbers.T, flows.codes.T
        records["flags"] = (
            0 if flows.tunnels is None else r.TUNNELLED * flows.tunnels["TEID"].is_valid().to_numpy(False)
        )
        ends = to_words(flows.src), to_words(flows.dst)
        records["judged"], verdicts = verdicts >= BENIGN, np.maximum(verdicts, BENIGN, dtype=np.int8)
        _flag_all(records, *ends, verdicts, salt, clock, self._marks, self._lasts, _PORTS)
        return records


@_inline
def _mix(value: Any, seed: Any) -> Any:
    return spread((_U(value) ^ _U(seed) * _U(0xD6E8FEB86659FD93)) * _U(0x9E3779B97F4A7C15))


@lru_cache(maxsize=256)
def channel_keys(salt: int) -> tuple[int, ...]:
    """Of each channel, of each verdict on flows without addresses, and last of forgeries."""
    return tuple(_channel_keys(salt))


@_kernel
def _channel_keys(salt: int) -> list[int]:
    return [_mix(salt, channel + 10) for channel in range(r.CHANNELS + _CLASS_COUNT + 1)]


@_inline
def _flag_all(
    records: Any, src: Any, dst: Any, verdicts: Any, salt: int, clock: Any, marks: Any, lasts: Any, ports: Any
) -> None:
    for row in range(len(records) + AHEAD):
        if row >= AHEAD and records[row - AHEAD].flags & _NEEDS_HISTORY:
            earlier = records[row - AHEAD]
            earlier.flags = _with_history(earlier, earlier.flags ^ _NEEDS_HISTORY, salt, marks, lasts)
        if row >= len(records):
            continue
        flow, verdict = records[row], verdicts[row]
        proto, numbers = flow.codes[0], flow.numbers
        # Argus gives an echo reply that nobody asked for the direction of the missing request.
        flow.turned = flow.codes[1] == State.ECR and numbers[r.SENT] == 0
        for word in range(2):
            flow.ends[word + 2 * flow.turned], flow.ends[word + 2 - 2 * flow.turned] = (
                src[row, word],
                dst[row, word],
            )
        high, low = flow.ends[2], flow.ends[3]
        addressed, ipv4 = (high | low) != 0, high == 0 and low >> _U(32) == MAPPED >> _U(32)
        sport, dport = _port(flow, r.SPORT), _port(flow, r.DPORT)
        flow.packets = min(numbers[r.RETURNED if flow.turned else r.SENT], 1e12)
        flow.flagged, flow.allowed, flow.session = verdict != BENIGN, 0, 0
        advance(flow, clock[0], addressed)
        flags = _own_flags(flow, sport, dport, ports[sport], ports[dport], not ipv4 and high != NOT_IP)
        channel = r.SEGMENTS if proto == Proto.TCP else r.PINGS if flags & r.PING else r.DATAGRAMS
        _set_keys(flow, salt, channel if addressed else r.CHANNELS + verdict, sport, dport)
        if not addressed:
            sparse = r.SYN_VERDICT if verdict == _SYN_CLASS else r.ICMP_VERDICT if flags & r.PING else 0
            flow.flags = sparse if verdict in (_SYN_CLASS, _ICMP_CLASS) else r.ATTACK_VERDICT * flow.flagged
            flow.signatures = _OF_CLASS[verdict]
            continue
        multicast = low >> _U(28) & _U(15) == 14 or ~low << _U(32) == 0 if ipv4 else high >> _U(56) == 0xFF
        # An announcement to a subnet goes from a service's port to the same port, a few packets at a time.
        announced = (
            ipv4
            and low & _U(255) == 255
            and sport == dport > 0
            and flow.packets < 50 * max(numbers[r.DUR], 1)
        )
        if low >> _U(24) & _U(255) == 127 if ipv4 else high == 0 and low == 1:
            flags = flags & ~(0 if flags & (r.FAILED | r.HIGH_PORT) == r.FAILED else r.PROBE) | r.LOOPBACK
        flags |= r.FLAGGED * _DENIES[verdict] | flow.flags
        flow.flags = 0 if multicast or announced else flags | _NEEDS_HISTORY
        sender, receiver, service, instant = _history_keys(flow, salt)
        prefetch(marks[_SEEN], signed(instant & _U(_MARKS - 1)))
        prefetch(marks[_TALKED], signed(sender & _U(_MARKS - 1)))
        prefetch(marks[_TALKED], signed(sender + receiver & _U(_MARKS - 1)))
        if flags & (r.SERVED | r.CLIENT):
            prefetch(lasts, signed(service & _U(_LASTS - 1)))
        if flags & r.FAILED and proto == Proto.UDP:
            prefetch(marks[_SENT], signed(_mix(receiver, dport) & _U(_MARKS - 1)))


@_inline
def _port(flow: Any, column: int) -> int:
    has_ports = flow.codes[0] == Proto.TCP or flow.codes[0] == Proto.UDP
    return signed(flow.numbers[column]) if has_ports and 0 <= flow.numbers[column] < 1 << 16 else 0


@_inline
def _set_keys(flow: Any, salt: int, channel: int, sport: int, dport: int) -> None:
    source_high, source_low, high, low = flow.ends[0], flow.ends[1], flow.ends[2], flow.ends[3]
    whole = source_high in (_U(0), NOT_IP)  # an IPv6 source is its /64
    flow.keys[r.CHANNEL] = _mix(salt, channel + 10)
    flow.keys[r.SOURCE] = _mix(source_low if whole else source_high, r.SOURCE)
    flow.keys[r.VICTIM] = _mix(low, high + _U(r.VICTIM))
    flow.keys[r.SUBNET] = _mix(low >> _U(8) if high in (_U(0), NOT_IP) else high, r.SUBNET)
    flow.keys[r.PORT], flow.keys[r.SOURCE_PORT] = _mix(dport, r.PORT), _mix(sport, r.SOURCE_PORT)


@_inline
def _own_flags(flow: Any, sport: int, dport: int, of_sport: int, of_dport: int, ipv6: bool) -> int:
    """Also sets `flow.signatures`."""
    proto, state, later, numbers = flow.codes[0], flow.codes[1], flow.codes[2] != Cause.START, flow.numbers
    sent, returned = flow.packets, 0.0 if flow.turned else numbers[r.RETURNED]
    sent_bytes = numbers[r.RETURNED_BYTES if flow.turned else r.SENT_BYTES] - r.IPV6_EXTRA * ipv6 * sent
    returned_bytes = numbers[r.RETURNED_BYTES] - r.IPV6_EXTRA * ipv6 * returned
    one_way, small = sent > 0 and returned == 0, sent_bytes <= SMALL_BYTES * sent
    brief = sent > 0 and not later and sent <= PROBE_PACKETS
    from_service = 0 < sport < WELL_KNOWN <= dport
    flags = r.LATER * later | r.SMALL * small | of_dport & (r.HIGH_PORT | r.WEB)
    missing = flow.codes[r.MISSING]
    if proto == Proto.TCP:
        if missing & _NO_STATE:
            state = _likely_state(sent, returned, sent_bytes, returned_bytes)
        syn_acked, acked = _handshake(flow, state)
        reset, accepted, established = state == State.RST, state == State.ACC, state == State.CON
        handshake = acked and state != State.REQ
        reflected = accepted and one_way
        bare_answer = returned_bytes <= HEADER_BYTES * returned
        refused = (accepted or state == State.REQ or (reset and (small or sent == 1))) and bare_answer
        # Asymmetric routing shows one direction of a conversation: a run of packets, with data, past the SYN.
        past_syn = established or reset or state == State.FIN
        half_seen = (
            past_syn
            and one_way
            and sent >= HALF_SEEN[0]
            and _in_a_record(flow) < HALF_SEEN[1]
            and sent_bytes > ACK_BYTES * sent
        )
        # Where flags tell that a SYN led nowhere, neither its retries nor its size make it more than a probe.
        opened = flow.codes[r.HANDSHAKE] >= Handshake.SYN.value and not reflected
        in_vain = opened and (state == State.REQ or (one_way and not half_seen))
        # A whole connection of few packets over a long time: held open, or sent again and again to no avail.
        lingers = missing & _UNCUT != 0 and numbers[r.DUR] > HELD_SECONDS and 0 < sent <= numbers[r.DUR]
        unheard = lingers and bare_answer and 0 < 2 * returned < sent and sent <= 2 * RETRIES
        failed = (
            in_vain or unheard or (sent > 0 and not handshake and ((one_way and not half_seen) or refused))
        )
        conversed = (returned > 0 and not failed) or half_seen
        syn = state == State.REQ or accepted or syn_acked or (reset and returned > 0)
        client = failed and syn and sent_bytes > MIN_FRAME * sent and not (accepted and one_way)
        exchanged = conversed and sent >= 5 and returned >= 3
        reply = reflected or (reset and one_way and sent == 1 and not opened)
        # A slow reader's tiny window lets a little data through. Its scale is known only from the handshake.
        throttled = handshake and numbers[r.WINDOW] < TINY_WINDOW and returned_bytes <= HELD_BYTES
        idle = established and sent > 0 and (bare_answer or throttled) and sent_bytes <= HELD_BYTES
        trickle = idle and returned > 0 and sent_bytes * returned > returned_bytes * sent
        # After a long silence the meter starts a new record, which has no handshake.
        resumed = sent_bytes <= TRICKLE_BYTES * sent and (later or (trickle and not handshake))
        swamped = numbers[r.SYN_ACK_TIME] + numbers[r.ACK_TIME] > SLOW_HANDSHAKE_SECONDS
        held = idle and not swamped and (resumed or numbers[r.DUR] > HELD_SECONDS)
        if lingers and (handshake or established):
            # The record has its request too, and perhaps the server's complaint.
            asked, told = sent_bytes - ACK_BYTES * sent, returned_bytes - ACK_BYTES * returned
            little = not swamped and told < asked and told <= (REQUEST_BYTES if established else BANNER_BYTES)
            held = idle = little and 2 * returned >= sent and asked <= OPENING_BYTES + MORE_BYTES * sent
            trickle = held and sent >= TRICKLE_PACKETS
        served = not later and returned > 0 and not failed and not idle and (handshake or not bare_answer)
        empty = sent_bytes <= HEADER_BYTES * sent and returned_bytes <= BANNER_BYTES and not exchanged
        flags |= (
            r.PROBE * ((brief and empty and (handshake or not conversed)) or (in_vain and sent <= RETRIES))
            | r.SERVED * served
            | r.HELD * held
            | r.TRICKLE * trickle
        )
        flags |= r.TCP | r.CLIENT * client | r.SYN_ACK * reflected | r.REFLECTED * reflected
        flags |= r.MIDSTREAM * (past_syn and (not reset or (one_way and (later or not small))))
        flags |= r.RETRY * (client and sent > 1 and numbers[r.DUR] > RETRY_SECONDS * sent)
        answer = POLL_BYTES if flags & r.WEB else POLL_ANSWER_BYTES
        polled = sent_bytes - SYN_BYTES * sent < POLL_BYTES and returned_bytes - SYN_BYTES * returned < answer
        flags |= r.TINY * (polled and exchanged)
        flags &= ~(r.WEB * (failed and state == State.REQ and not client))  # no browser sends a raw SYN
        flags |= of_dport & r.LOGIN * (served and exchanged and sent_bytes + returned_bytes < LOGIN_BYTES)
        began = flow.codes[r.HANDSHAKE] == Handshake.SYN.value if missing else syn and not reflected
        reply |= from_service and not (brief and began)
        flood = (
            _TCP_REFLECTION if reflected or (from_service and reset) else _SYN_FLOOD if syn else _TCP_FLOOD
        )
        scan = _CONNECT_SCAN if client or handshake else _SYN_SCAN if syn or reset else _STEALTH_SCAN
        flow.signatures = flood | scan | _TCP_SWEEP
    elif proto == Proto.UDP:
        failed, empty = one_way or sent > DROWNED * returned, sent_bytes <= EMPTY_DATAGRAM * sent
        conversed = returned > 0 and not failed
        amplified = (
            one_way and of_sport & _AMPLIFIER != 0 and (not small or (dport >= WELL_KNOWN and sport != dport))
        )
        reply = (amplified or from_service) and not empty
        quic_download = sport == HTTPS and dport >= SERVICE_PORTS and not small
        stream = not amplified and sent >= STREAM_PACKETS and (of_dport & _BULK != 0 or quic_download)
        stream &= sent_bytes > MIN_FRAME * sent
        reflected = reply and one_way and sport != HTTPS
        requests = conversed and returned <= sent and sent_bytes <= REQUEST_BYTES * sent and not stream
        flags |= r.PROBE * (brief and small) | r.REFLECTED * reflected | r.STREAM * stream
        flags |= r.MEDIA * (not small and not reflected and not 0 < dport < WELL_KNOWN)
        flags |= r.REQUESTS * (
            requests and (returned_bytes <= REQUEST_BYTES * returned or of_dport & r.DNS != 0)
        )
        flags |= r.CLIENT * (of_dport & _COLLECTOR != 0 and not reflected)
        flags = flags & ~r.LATER | r.TINY if empty else flags  # empty datagrams are no stream that goes on
        flags |= of_dport & (r.CORE | r.CONTROL | r.DNS | r.TRACEROUTE)
        fragment = _UDP_REFLECTION * (sport == 0)  # it has no ports, and may be part of either
        flow.signatures = (_UDP_REFLECTION if reflected else _UDP_FLOOD | fragment) | _UDP_SCAN | _UDP_SWEEP
    elif proto in (Proto.ICMP.value, Proto.ICMP6.value):
        ping = state != State.ERROR
        failed, conversed, reply = sent > 0, False, state in (State.ERROR.value, State.ECR.value)
        flags |= (
            r.PING * ping
            | r.PROBE * (ping and brief and small)
            | r.REACHED * (returned > 0)
            | r.CLIENT * (not ping)
        )
        flow.signatures = _ICMP_FLOOD | (_PING_SWEEP if ping else _UDP_FLOOD | _UDP_REFLECTION)
    else:
        like_arp = sent_bytes <= ACK_BYTES * sent and _in_a_record(flow) < HALF_SEEN[1]
        not_ip = proto == Proto.OTHER and (like_arp if missing & _NO_TTL else np.isnan(numbers[r.TTL]))
        failed = one_way and not not_ip
        conversed, reply, flow.signatures = returned > 0, False, _IP_FLOOD
    return signed(flags | r.FAILED * failed | (r.CONVERSED | r.REACHED) * conversed | r.REPLY * reply)


@_inline
def _in_a_record(flow: Any) -> float:
    """The packets sent, as they would be in a record that was cut at RECORD_SECONDS."""
    seconds = max(flow.numbers[r.DUR], RECORD_SECONDS) if flow.codes[r.MISSING] & _UNCUT else RECORD_SECONDS
    return float(flow.packets * RECORD_SECONDS / seconds)


@_inline
def _likely_state(sent: float, returned: float, sent_bytes: float, returned_bytes: float) -> int:
    """Of a TCP flow whose format has none."""
    bare = sent_bytes <= HEADER_BYTES * sent and returned_bytes <= HEADER_BYTES * returned
    if returned == 0:
        return State.REQ.value if bare else State.CON.value
    return State.RST.value if bare and min(sent, returned) <= 2 else State.CON.value


@_inline
def _handshake(flow: Any, state: int) -> tuple[bool, bool]:
    """Whether a SYN-ACK came, and then the ACK: by their times, by TCP's flags, or else by the packets."""
    numbers, told = flow.numbers, flow.codes[r.HANDSHAKE]
    if told:
        return told >= Handshake.SYNACK.value, told == Handshake.COMPLETE.value
    if not flow.codes[r.MISSING] & _NO_TIMING:
        return numbers[r.SYN_ACK_TIME] > 0, numbers[r.ACK_TIME] > 0
    sent, returned = numbers[r.SENT], numbers[r.RETURNED]
    refusals = state == State.RST and sent == returned and numbers[r.RETURNED_BYTES] <= MIN_FRAME * returned
    opened = state not in (State.REQ.value, State.ACC.value) and flow.codes[2] == Cause.START
    likely = opened and returned > 0 and sent >= 3 and not refusals
    return likely, likely


@_inline
def _mark(marks: Any, table: int, key: Any, time: float) -> None:
    marks[table, key & _U(_MARKS - 1)] = key >> _U(32) << _U(32) | _U(np.uint32(signed(time)))


@_inline
def _marked(marks: Any, table: int, key: Any, time: float, seconds: int) -> bool:
    mark = marks[table, key & _U(_MARKS - 1)]
    return bool(mark >> _U(32) == key >> _U(32) and abs(np.int32(signed(time) - signed(mark))) <= seconds)


@_inline
def _history_keys(flow: Any, salt: int) -> tuple[Any, Any, Any, Any]:
    """Of its sender, its receiver, the sender's use of this service, and this very record."""
    ends, keys = flow.ends, flow.keys
    sender, receiver = _mix(ends[1] + _U(salt), ends[0]), _mix(ends[3] + _U(salt), ends[2])
    service = keys[r.SOURCE] + keys[r.VICTIM] + keys[r.PORT] + keys[r.CHANNEL]
    instant = _mix(signed(flow.time * 1e6), service + sender + keys[r.SOURCE_PORT] + _U(flow.packets))
    return sender, receiver, service, instant


@_inline
def _with_history(flow: Any, flags: int, salt: int, marks: Any, lasts: Any) -> int:
    time, numbers, sport, dport = flow.time, flow.numbers, _port(flow, r.SPORT), _port(flow, r.DPORT)
    sender, receiver, service, instant = _history_keys(flow, salt)
    if sport or time != signed(time):  # else flows that differ can look the same
        beside = instant ^ (_U(1) + (instant >> _U(40)) % _U(7))  # two flows may want one place
        flags |= r.COPY * (_marked(marks, _SEEN, instant, 0, 0) or _marked(marks, _SEEN, beside, 0, 0))
        _mark(marks, _SEEN, instant, 0)
        _mark(marks, _SEEN, beside, 0)
    if flags & r.FAILED:
        if flow.codes[0] == Proto.UDP and sport:
            # Where a socket also sends, what it receives is the other half of a conversation.
            _mark(marks, _SENT, _mix(sender, sport), time)
            if _marked(marks, _SENT, _mix(receiver, dport), time, ASKED_SECONDS):
                heavy = _in_a_record(flow) >= STREAM_SIZED
                flags = (
                    flags & ~r.REFLECTED | r.STREAM
                    if heavy
                    else flags & ~(r.FAILED | r.REFLECTED) | r.REACHED
                )
        if not flags & r.REPLY:
            _mark(marks, _SENT, _mix(sender, receiver), time)
        elif flow.codes[0] != Proto.UDP and _marked(
            marks, _SENT, _mix(receiver, sender), time, ASKED_SECONDS
        ):
            flags &= ~(r.FAILED | r.REFLECTED | r.SYN_ACK)  # what the victim of a flood or a scan answers
    if flags & (r.FAILED | r.PROBE):
        flags |= r.KNOWN * _marked(marks, _TALKED, sender, time, KNOWN_SECONDS)
        if _marked(marks, _TALKED, sender + receiver, time, KNOWN_SECONDS):
            flags |= r.PEER | r.KNOWN | r.INVITED * (flags & r.MEDIA != 0)
    if flags & r.CONVERSED:
        _mark(marks, _TALKED, sender, time)
        _mark(marks, _TALKED, sender + receiver, time)
    if flags & (r.SERVED | r.CLIENT) and not flags & r.COPY:
        last, sent, got = lasts[service & _U(_LASTS - 1)], numbers[r.SENT_BYTES], numbers[r.RETURNED_BYTES]
        gap, count = abs(time - last.time), 1.0
        if last.key == service:
            count += last.count * max(1 - gap / BUSY_SECONDS, 0)
            flags |= r.BUSY if count >= BUSY_CONNECTIONS else r.RETRY * (flags & r.CLIENT != 0)
            flags |= r.ALIKE * (abs(got - last.got) <= 0.1 * got and abs(sent - last.sent) <= 0.4 * sent)
            flags |= r.REGULAR * (abs(gap - last.gap) < 0.2 * gap)
        last.key, last.time, last.gap, last.sent, last.got, last.count = service, time, gap, sent, got, count
    return flags
