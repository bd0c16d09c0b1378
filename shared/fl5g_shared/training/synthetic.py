"""Generated flows of every class, written from what is public about the attack tools and common protocols.

They are used to test candidate models, for rehearsal, in `fl5g train` and in the demo. They hold no real row,
and a score on them says nothing of accuracy on a real network.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES, Cause, Proto, State
from fl5g_shared.model.features import ACK_SIZE, STATUS_INTERVAL

Column = NDArray[Any]
Value = Column | float

# Frame sizes on Ethernet: an empty datagram or ping, TCP without options, with MSS alone, and Linux's SYN.
EMPTY, BARE_TCP, MSS_SYN, LINUX_SYN = 42, 54, 58, 74
MIN_FRAME, FULL_FRAME = 60, 1514
MAX_PROBE_PAYLOAD = 100  # of nearly all Nmap's UDP probes
IPV6_EXTRA = 20
WINDOWS_SYN, APPLE_SYN = 66, 78
TTL = 63  # Linux's 64, behind a modem
LINUX_WINDOW = 64256
SEGMENT = 1388  # the payload of a full packet in a tunnel
TIMESTAMP_REQUEST = 54
SYN_OPTIONS = LINUX_SYN - ACK_SIZE


def synthetic_flows(rng: np.random.Generator, per_class: int) -> Flows:
    """Labelled flows without addresses or times, class by class."""
    return Flows.concat([synthetic_class(name, rng, per_class) for name in CLASSES])


def synthetic_class(name: str, rng: np.random.Generator, size: int) -> Flows:
    """Flows of one class, its kinds of record mixed."""
    shares = np.array(list(_KINDS[name].values()))
    counts = rng.multinomial(size, shares / shares.sum())
    flows = Flows.concat(
        [kind(RandomColumns(rng, count)) for kind, count in zip(_KINDS[name], counts, strict=True)]
    )
    return flows.take(rng.permutation(size)).labelled(CLASSES.index(name))


@dataclass(frozen=True)
class RandomColumns:
    """Each method draws a value for each of `size` flows."""

    rng: np.random.Generator
    size: int

    def pick(self, *options: Value) -> Column:
        """One of the options. Name one twice to make it twice as likely."""
        columns = np.array([np.broadcast_to(option, self.size) for option in options])
        return np.asarray(columns[self.rng.integers(len(options), size=self.size), np.arange(self.size)])

    def chance(self, probability: float) -> Column:
        return self.rng.random(self.size) < probability

    def whole(self, low: int, high: int) -> Column:
        return self.rng.integers(low, high, self.size, endpoint=True)

    def even(self, low: float, high: float) -> Column:
        return self.rng.uniform(low, high, self.size)

    def spread(self, low: float, high: float) -> Column:
        """Every order of magnitude between the bounds is as likely as any other."""
        return np.exp(self.even(np.log(low), np.log(high)))

    def count(self, low: int, high: int) -> Column:
        return np.floor(self.spread(low, high + 1))

    def record(
        self,
        proto: Proto,
        state: State | Column,
        sent: tuple[Value, Value],
        received: tuple[Value, Value] = (0, 0),
        *,
        first: bool | Column = True,
        lasting: Value = 0,
        **measures: Value,
    ) -> Flows:
        """Flows as Argus would print them. `sent` and `received` are each (packets, mean frame size)."""
        several = np.add(sent[0], received[0]) > 1
        columns = {"sTtl": 64, "SynAck": 0, "AckDat": 0, **measures}
        for name, packets in (("SrcWin", sent[0]), ("DstWin", received[0])):
            columns[name] = np.where(packets, np.round(columns.get(name, np.nan)), np.nan)
        return Flows.of(
            self.size,
            Proto=proto,
            State=state,
            Cause=np.where(first, Cause.START, Cause.STATUS),
            Dur=np.round(np.minimum(lasting, STATUS_INTERVAL) * several, 6),
            SrcPkts=sent[0],
            SrcBytes=np.round(np.multiply(*sent)),
            DstPkts=received[0],
            DstBytes=np.round(np.multiply(*received)),
            **columns,
        )


# Attacks: the records that 5G-NIDD's tools leave, run from Linux over a radio link against a nearby server.


def _nmap_ttl(draw: RandomColumns) -> Column:
    """Nmap draws a TTL from 37 to 59 for each raw probe."""
    return draw.whole(37, 59) - 1


def _path(draw: RandomColumns, *, congested: bool) -> dict[str, Column]:
    """A flood fills the radio link, which slows its own handshakes. A slow attack does not."""
    return {
        "sTtl": draw.pick(TTL),
        "dTtl": draw.pick(59),
        "SynAck": draw.spread(0.001, 0.004),
        "AckDat": draw.spread(0.017, 0.05) if congested else draw.spread(0.01, 0.017),
        "DstWin": draw.pick(64768, 64896) if congested else draw.pick(64896, 65024),
    }


def _hping_udp(draw: RandomColumns) -> Flows:
    """Empty datagrams. The source port counts up and wraps, so a flow recurs every few seconds."""
    packets, first = draw.pick(1, 1, 2, 2, 3), draw.chance(0.3)
    state, lasting = np.where(first, State.INT, State.REQ), (packets - 1) * draw.even(1, 2.7)
    return draw.record(Proto.UDP, state, (packets, EMPTY), first=first, lasting=lasting, sTtl=TTL)


def _hping_icmp(draw: RandomColumns) -> Flows:
    reply, lasting = (draw.chance(0.9), EMPTY), draw.spread(0.001, 0.05)
    return draw.record(Proto.ICMP, State.ECO, (1, EMPTY), reply, lasting=lasting, sTtl=TTL)


def _hping_syn_answered(draw: RandomColumns) -> Flows:
    """SYN, SYN-ACK, and a reset from the sender's kernel, which knows of no such connection."""
    path: dict[str, Value] = {
        "sTtl": draw.pick(TTL, 64),
        "SynAck": draw.spread(0.001, 0.01),
        "SrcWin": 512.0,
        "DstWin": 64240.0,
    }
    lasting = draw.spread(0.012, 0.1)
    return draw.record(Proto.TCP, State.RST, (2, BARE_TCP), (1, MSS_SYN), first=True, lasting=lasting, **path)


def _hping_syn_unanswered(draw: RandomColumns) -> Flows:
    """From the handset itself, or spoofed from anywhere and padded on some wire."""
    sent, ttl = (draw.pick(1, 1, 1, 2), draw.pick(BARE_TCP, MIN_FRAME)), draw.pick(TTL, draw.whole(60, 255))
    return draw.record(Proto.TCP, State.REQ, sent, lasting=draw.even(1, 4), sTtl=ttl, SrcWin=512)


def _nmap_syn(draw: RandomColumns) -> Flows:
    """To a filtered port, or to a closed one, which answers with a reset."""
    closed = draw.chance(0.2)
    state, lasting = np.where(closed, State.RST, State.REQ), draw.spread(0.0005, 0.05)
    probe, reset = (1, MSS_SYN), (closed, BARE_TCP)
    return draw.record(Proto.TCP, state, probe, reset, lasting=lasting, sTtl=_nmap_ttl(draw), SrcWin=1024)


def _nmap_connect(draw: RandomColumns) -> Flows:
    """The kernel's own SYN, given up on before it is sent again."""
    return draw.record(Proto.TCP, State.REQ, (1, LINUX_SYN), sTtl=TTL - draw.whole(0, 3), SrcWin=64240)


def _nmap_udp(draw: RandomColumns) -> Flows:
    """Empty, but for the ports of services that answer only a request in their own protocol."""
    size = EMPTY + draw.chance(0.25) * draw.count(2, MAX_PROBE_PAYLOAD)
    return draw.record(Proto.UDP, State.INT, (1, size), sTtl=_nmap_ttl(draw))


def _nmap_timestamp(draw: RandomColumns) -> Flows:
    """One of the probes that ask whether a host is up."""
    sent, lasting = (draw.whole(1, 2), TIMESTAMP_REQUEST), draw.even(1, 3)
    return draw.record(Proto.ICMP, State.TST, sent, lasting=lasting, sTtl=_nmap_ttl(draw))


def _goldeneye_request(draw: RandomColumns) -> Flows:
    """A GET with random headers, and the page, compressed or not, on a connection that is kept alive."""
    page = draw.pick(draw.even(3200, 3700), draw.even(10_900, 11_500))
    segments = np.ceil(page / SEGMENT)
    out, back = 3 + np.ceil(segments * draw.even(0.2, 1)), 2 + segments
    sent, received = (out, ACK_SIZE + draw.even(250, 700) / out), (back, ACK_SIZE + page / back)
    lasting = draw.pick(draw.spread(0.04, 3), draw.even(3, 5), draw.even(3, 5))
    path = _path(draw, congested=True) | {"SrcWin": LINUX_WINDOW - page * draw.even(0.4, 0.7)}
    state = np.where(draw.chance(0.8), State.CON, draw.pick(State.FIN, State.RST))
    return draw.record(Proto.TCP, state, sent, received, first=True, lasting=lasting, **path)


def _goldeneye_close(draw: RandomColumns) -> Flows:
    state, out = draw.pick(State.FIN, State.RST), draw.pick(0, 1, 1, 2)
    back = np.maximum(draw.pick(0, 1, 1, 2), out == 0)
    path = _path(draw, congested=True) | {"SrcWin": draw.pick(56832, 62848) - 128 * draw.whole(0, 2)}
    lasting = draw.spread(0.0001, 5)
    return draw.record(
        Proto.TCP, state, (out, ACK_SIZE), (back, ACK_SIZE), first=False, lasting=lasting, **path
    )


def _slow_opening(draw: RandomColumns) -> Flows:
    """A request that is never finished: Slowloris's headers, or those of Tor's Hammer and some of a body."""
    out = draw.whole(4, 10)
    sent = (out, ACK_SIZE + draw.even(180, 330) / out)
    received = (out - 1, ACK_SIZE + SYN_OPTIONS / (out - 1))
    lasting = np.where(out == 4, draw.spread(0.025, 0.08), draw.even(2, 5))
    path = _path(draw, congested=False) | {"SrcWin": draw.pick(LINUX_WINDOW)}
    return draw.record(Proto.TCP, State.CON, sent, received, first=True, lasting=lasting, **path)


def _slow_trickle(draw: RandomColumns) -> Flows:
    """A byte or a header at a time, each acknowledged, until the server answers with an error and closes."""
    out, state = draw.whole(1, 7), draw.pick(State.CON, State.CON, State.CON, State.FIN, State.RST)
    closing = state != State.CON
    back, error_page = (
        np.maximum(out + closing * draw.whole(-1, 1), 1),
        closing * draw.pick(0, draw.even(400, 550)),
    )
    sent = (out, ACK_SIZE + draw.pick(1, draw.even(1, 12)))
    received = (back, ACK_SIZE + error_page / back)
    lasting = draw.pick(draw.spread(0.001, 5), draw.even(2, 5))
    path = _path(draw, congested=False) | {"SrcWin": LINUX_WINDOW - 128 * closing}
    return draw.record(Proto.TCP, state, sent, received, first=False, lasting=lasting, **path)


# Benign: the records that applications leave, on many systems and paths, cut off at any point.


def _not_nmaps_ttl(draw: RandomColumns) -> Column:
    """A small lone datagram with a TTL from 36 to 58 is what a UDP scan looks like."""
    return draw.pick(1, draw.whole(2, 32), 64, 63, draw.whole(59, 62), draw.whole(100, 255))


def benign_path(draw: RandomColumns) -> dict[str, Column]:
    """The sensor may be beside the client, beside the server, or behind a radio link."""
    return {
        "sTtl": draw.pick(64, 64, 128, 255) - draw.pick(0, 1, draw.whole(2, 25)),
        "dTtl": draw.pick(64, 128, 255) - draw.whole(0, 25),
        "SynAck": draw.pick(draw.spread(0.0001, 0.5), draw.spread(0.002, 0.2)),
        "AckDat": draw.pick(draw.spread(0.00001, 0.3), draw.spread(0.008, 0.08), draw.spread(0.01, 0.04)),
        "SrcWin": _window(draw),
        "DstWin": _window(draw),
    }


def _window(draw: RandomColumns) -> Column:
    return draw.pick(draw.spread(4e3, 2e7), draw.spread(1e4, 3e5), draw.even(62_000, 67_000)).round()


def _tcp(
    draw: RandomColumns,
    state: Column,
    out: Column,
    up: Column,
    back: Column,
    down: Column,
    *,
    first: bool | Column,
) -> Flows:
    """`out` packets carry `up` bytes of payload, and `back` packets `down`. Some handshakes go unseen."""
    header = draw.pick(ACK_SIZE, ACK_SIZE, ACK_SIZE, BARE_TCP, BARE_TCP) + IPV6_EXTRA * draw.chance(0.15)
    sent = (out, np.minimum(header + up / np.maximum(out, 1), FULL_FRAME))
    received = (back, np.minimum(header + down / np.maximum(back, 1), FULL_FRAME))
    path, seen = benign_path(draw), draw.chance(0.8)
    path |= {"SynAck": path["SynAck"] * seen, "AckDat": path["AckDat"] * seen}
    lasting = draw.pick(draw.spread(0.0001, 5), draw.spread(0.03, 5), draw.even(0.1, 5))
    return draw.record(Proto.TCP, state, sent, received, first=first, lasting=lasting, **path)


def _tcp_state(draw: RandomColumns) -> Column:
    return draw.pick(State.CON, State.CON, State.CON, State.FIN, State.FIN, State.RST)


def _web(draw: RandomColumns) -> Flows:
    """A TLS handshake or a request, and an answer of any size."""
    up, down = draw.spread(150, 8000), draw.pick(draw.spread(100, 8000), draw.spread(2000, 3e5))
    back = draw.count(1, 9) + np.ceil(down / 1400)
    out = np.ceil(draw.count(1, 6) + up / 1400 + back * draw.even(0, 1))
    return _tcp(draw, _tcp_state(draw), out, up, back, down, first=True)


def _transfer(draw: RandomColumns) -> Flows:
    data = draw.count(10, 200_000)
    acks, load, upload = np.ceil(data * draw.even(0.05, 1)), data * draw.even(500, 1448), draw.chance(0.3)
    out, back = np.where(upload, data, acks), np.where(upload, acks, data)
    return _tcp(draw, _tcp_state(draw), out, load * upload, back, load * ~upload, first=draw.chance(0.3))


def _messages(draw: RandomColumns) -> Flows:
    """Messages on a standing connection, of which the sensor may see one direction only."""
    out = draw.count(1, 30)
    back = np.round(out * draw.even(0.5, 1.5)) * draw.chance(0.8)
    up, down = out * draw.spread(15, 1000), back * draw.spread(15, 1400) * draw.chance(0.7)
    return _tcp(draw, _tcp_state(draw), out, up, back, down, first=draw.chance(0.3))


def _idle_or_closing(draw: RandomColumns) -> Flows:
    """Keep-alives, TLS's closing alert, FINs and resets."""
    out = draw.pick(0, 1, 1, 2, 2, 3, 4)
    back = np.maximum(draw.pick(0, 1, 1, 2, 3), out == 0)
    up, down = (draw.pick(0, 0, 0, draw.whole(24, 90)) for _ in range(2))
    state = draw.pick(State.CON, State.FIN, State.RST)
    return _tcp(draw, state, out, up, back, down, first=draw.chance(0.15))


def _unused_connection(draw: RandomColumns) -> Flows:
    """Opened ahead of need, as browsers do, or cut off by the end of a record before its answer came."""
    out, back = draw.pick(2, 2, 3, 4), draw.pick(1, 1, 2)
    up = 8 + (out > 2) * draw.pick(0, 517, draw.spread(100, 2000))
    return _tcp(draw, _tcp_state(draw), out, up, back, draw.pick(8), first=True)


def _failed_connection(draw: RandomColumns) -> Flows:
    """SYNs that are refused, or go unanswered. A lone one of Linux's is left out: it is a connect scan's."""
    size = draw.pick(LINUX_SYN, LINUX_SYN, WINDOWS_SYN, APPLE_SYN) + IPV6_EXTRA * draw.chance(0.15)
    state, first = draw.pick(State.REQ, State.REQ, State.REQ, State.RST, State.ACC), draw.chance(0.6)
    out = np.where(state == State.REQ, draw.count(1, 5) + (first & (size == LINUX_SYN)), 1)
    reply = (state != State.REQ, np.where(state == State.RST, draw.pick(BARE_TCP, MIN_FRAME), size))
    lasting = np.where(state == State.REQ, draw.even(0.9, 5), draw.spread(0.001, 0.3))
    syn_ack = lasting * (state == State.ACC)
    return draw.record(Proto.TCP, state, (out, size), reply, first=first, lasting=lasting, SynAck=syn_ack)


def _lookup(draw: RandomColumns) -> Flows:
    """DNS, NTP or STUN."""
    packets, size = draw.pick(1, 1, 1, 2), draw.spread(62, 150)
    reply, first = (packets, size + draw.spread(1, 500)), draw.chance(0.9)
    return draw.record(
        Proto.UDP, State.CON, (packets, size), reply, first=first, lasting=draw.spread(3e-4, 2)
    )


def _udp_session(draw: RandomColumns) -> Flows:
    """QUIC, calls, games and VPNs."""
    out = draw.count(1, 3000)
    sent, received = (out, draw.spread(50, 1400)), (np.ceil(out * draw.spread(0.2, 8)), draw.spread(50, 1400))
    lasting = draw.pick(draw.spread(0.01, 5), draw.even(4, 5))
    return draw.record(Proto.UDP, State.CON, sent, received, first=draw.chance(0.5), lasting=lasting)


def _one_way_udp(draw: RandomColumns) -> Flows:
    """Discovery, telemetry, NAT keep-alives and lost queries. Each carries something."""
    size = EMPTY + draw.pick(draw.whole(1, 20), draw.count(18, 200), draw.count(18, 1400))
    sent, first = (draw.pick(1, draw.count(1, 6), draw.count(1, 300)), size), draw.chance(0.5)
    state = np.where(first, State.INT, State.REQ)
    like_a_probe = first & (sent[0] == 1) & (size <= EMPTY + MAX_PROBE_PAYLOAD)
    ttl = np.where(like_a_probe, _not_nmaps_ttl(draw), draw.pick(_not_nmaps_ttl(draw), draw.whole(33, 64)))
    return draw.record(Proto.UDP, state, sent, first=first, lasting=draw.spread(0.001, 9), sTtl=ttl)


def _ping(draw: RandomColumns) -> Flows:
    packets, size = draw.pick(1, 1, draw.whole(2, 5)), draw.pick(98, 74, draw.count(60, 1400))
    reply, lasting = (packets * draw.chance(0.7), size), packets - 1 + draw.spread(0.0005, 0.3)
    return draw.record(Proto.ICMP, State.ECO, (packets, size), reply, lasting=lasting)


def _icmp_notice(draw: RandomColumns) -> Flows:
    """Errors and neighbour discovery."""
    state, sent = draw.pick(State.ERROR, State.OTHER), (draw.count(1, 6), draw.spread(62, 590))
    return draw.record(Proto.ICMP, state, sent, first=draw.chance(0.7), lasting=draw.spread(0.001, 5))


def _signalling(draw: RandomColumns) -> Flows:
    """ARP, IGMP, SCTP and the like."""
    out, answered = draw.count(1, 8), draw.chance(0.5)
    size = draw.pick(EMPTY, MIN_FRAME, draw.spread(46, 700))
    state, reply = np.where(answered, State.CON, State.INT), (out * answered, size)
    lasting = draw.spread(0.0001, 5)
    return draw.record(Proto.OTHER, state, (out, size), reply, first=draw.chance(0.5), lasting=lasting)


# For each class: the ways to make a record, and how common each is.
_KINDS: dict[str, dict[Callable[[RandomColumns], Flows], float]] = {
    "Benign": {
        _web: 24,
        _transfer: 4,
        _messages: 10,
        _idle_or_closing: 14,
        _unused_connection: 4,
        _failed_connection: 6,
        _lookup: 10,
        _udp_session: 6,
        _one_way_udp: 14,
        _ping: 4,
        _icmp_notice: 2,
        _signalling: 2,
    },
    "UDPFlood": {_hping_udp: 1},
    "HTTPFlood": {_goldeneye_request: 3, _goldeneye_close: 2},
    "SlowrateDoS": {_slow_opening: 1, _slow_trickle: 2},
    "TCPConnectScan": {_nmap_connect: 1},
    "SYNScan": {_nmap_syn: 1},
    "UDPScan": {_nmap_udp: 30, _nmap_timestamp: 1},
    "SYNFlood": {_hping_syn_answered: 1, _hping_syn_unanswered: 1},
    "ICMPFlood": {_hping_icmp: 1},
}
