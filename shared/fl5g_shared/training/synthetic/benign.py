"""The records that ordinary applications leave, on many systems and paths, cut off at any point."""

import numpy as np

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto, State
from fl5g_shared.model.features import ACK_SIZE
from fl5g_shared.training.synthetic.columns import (
    BARE_TCP,
    EMPTY,
    FULL_FRAME,
    LINUX_SYN,
    MAX_PROBE_PAYLOAD,
    MIN_FRAME,
    Column,
    Kinds,
    RandomColumns,
)

IPV6_EXTRA = 20
WINDOWS_SYN, APPLE_SYN = 66, 78


def _not_nmaps_ttl(dice: RandomColumns) -> Column:
    """A small lone datagram with a TTL from 36 to 58 is what a UDP scan looks like."""
    return dice.pick(1, dice.whole(2, 32), 64, 63, dice.whole(59, 62), dice.whole(100, 255))


def ordinary_path(dice: RandomColumns) -> dict[str, Column]:
    """The sensor may be beside the client, beside the server, or behind a radio link."""
    return {
        "sTtl": dice.pick(64, 64, 128, 255) - dice.pick(0, 1, dice.whole(2, 25)),
        "dTtl": dice.pick(64, 128, 255) - dice.whole(0, 25),
        "SynAck": dice.pick(dice.spread(0.0001, 0.5), dice.spread(0.002, 0.2)),
        "AckDat": dice.pick(dice.spread(0.00001, 0.3), dice.spread(0.008, 0.08), dice.spread(0.01, 0.04)),
        "SrcWin": _window(dice),
        "DstWin": _window(dice),
    }


def _window(dice: RandomColumns) -> Column:
    return dice.pick(dice.spread(4e3, 2e7), dice.spread(1e4, 3e5), dice.even(62_000, 67_000)).round()


def _tcp(
    dice: RandomColumns,
    state: Column,
    out: Column,
    up: Column,
    back: Column,
    down: Column,
    *,
    first: bool | Column,
) -> Flows:
    """`out` packets carry `up` bytes of payload, and `back` packets `down`. Some handshakes go unseen."""
    header = dice.pick(ACK_SIZE, ACK_SIZE, ACK_SIZE, BARE_TCP, BARE_TCP) + IPV6_EXTRA * dice.chance(0.15)
    sent = (out, np.minimum(header + up / np.maximum(out, 1), FULL_FRAME))
    received = (back, np.minimum(header + down / np.maximum(back, 1), FULL_FRAME))
    path, seen = ordinary_path(dice), dice.chance(0.8)
    path |= {"SynAck": path["SynAck"] * seen, "AckDat": path["AckDat"] * seen}
    lasting = dice.pick(dice.spread(0.0001, 5), dice.spread(0.03, 5), dice.even(0.1, 5))
    return dice.record(Proto.TCP, state, sent, received, first=first, lasting=lasting, **path)


def _tcp_state(dice: RandomColumns) -> Column:
    return dice.pick(State.CON, State.CON, State.CON, State.FIN, State.FIN, State.RST)


def _web(dice: RandomColumns) -> Flows:
    """A TLS handshake or a request, and an answer of any size."""
    up, down = dice.spread(150, 8000), dice.pick(dice.spread(100, 8000), dice.spread(2000, 3e5))
    back = dice.count(1, 9) + np.ceil(down / 1400)
    out = np.ceil(dice.count(1, 6) + up / 1400 + back * dice.even(0, 1))
    return _tcp(dice, _tcp_state(dice), out, up, back, down, first=True)


def _transfer(dice: RandomColumns) -> Flows:
    data = dice.count(10, 200_000)
    acks, load, upload = np.ceil(data * dice.even(0.05, 1)), data * dice.even(500, 1448), dice.chance(0.3)
    out, back = np.where(upload, data, acks), np.where(upload, acks, data)
    return _tcp(dice, _tcp_state(dice), out, load * upload, back, load * ~upload, first=dice.chance(0.3))


def _chatter(dice: RandomColumns) -> Flows:
    """Messages on a standing connection, of which the sensor may see one direction only."""
    out = dice.count(1, 30)
    back = np.round(out * dice.even(0.5, 1.5)) * dice.chance(0.8)
    up, down = out * dice.spread(15, 1000), back * dice.spread(15, 1400) * dice.chance(0.7)
    return _tcp(dice, _tcp_state(dice), out, up, back, down, first=dice.chance(0.3))


def _idle_or_closing(dice: RandomColumns) -> Flows:
    """Keep-alives, TLS's closing alert, FINs and resets."""
    out = dice.pick(0, 1, 1, 2, 2, 3, 4)
    back = np.maximum(dice.pick(0, 1, 1, 2, 3), out == 0)
    up, down = (dice.pick(0, 0, 0, dice.whole(24, 90)) for _ in range(2))
    state = dice.pick(State.CON, State.FIN, State.RST)
    return _tcp(dice, state, out, up, back, down, first=dice.chance(0.15))


def _unused_connection(dice: RandomColumns) -> Flows:
    """Opened ahead of need, as browsers do, or cut off by the end of a record before its answer came."""
    out, back = dice.pick(2, 2, 3, 4), dice.pick(1, 1, 2)
    up = 8 + (out > 2) * dice.pick(0, 517, dice.spread(100, 2000))
    return _tcp(dice, _tcp_state(dice), out, up, back, dice.pick(8), first=True)


def _failed_connection(dice: RandomColumns) -> Flows:
    """SYNs that are refused, or go unanswered. A lone one of Linux's is left out: it is a connect scan's."""
    size = dice.pick(LINUX_SYN, LINUX_SYN, WINDOWS_SYN, APPLE_SYN) + IPV6_EXTRA * dice.chance(0.15)
    state, first = dice.pick(State.REQ, State.REQ, State.REQ, State.RST, State.ACC), dice.chance(0.6)
    out = np.where(state == State.REQ, dice.count(1, 5) + (first & (size == LINUX_SYN)), 1)
    reply = (state != State.REQ, np.where(state == State.RST, dice.pick(BARE_TCP, MIN_FRAME), size))
    lasting = np.where(state == State.REQ, dice.even(0.9, 5), dice.spread(0.001, 0.3))
    syn_ack = lasting * (state == State.ACC)
    return dice.record(Proto.TCP, state, (out, size), reply, first=first, lasting=lasting, SynAck=syn_ack)


def _lookup(dice: RandomColumns) -> Flows:
    """DNS, NTP or STUN."""
    packets, size = dice.pick(1, 1, 1, 2), dice.spread(62, 150)
    reply, first = (packets, size + dice.spread(1, 500)), dice.chance(0.9)
    return dice.record(
        Proto.UDP, State.CON, (packets, size), reply, first=first, lasting=dice.spread(3e-4, 2)
    )


def _udp_session(dice: RandomColumns) -> Flows:
    """QUIC, calls, games and VPNs."""
    out = dice.count(1, 3000)
    sent, received = (out, dice.spread(50, 1400)), (np.ceil(out * dice.spread(0.2, 8)), dice.spread(50, 1400))
    lasting = dice.pick(dice.spread(0.01, 5), dice.even(4, 5))
    return dice.record(Proto.UDP, State.CON, sent, received, first=dice.chance(0.5), lasting=lasting)


def _one_way_udp(dice: RandomColumns) -> Flows:
    """Discovery, telemetry, NAT keep-alives and lost queries. Each carries something."""
    size = EMPTY + dice.pick(dice.whole(1, 20), dice.count(18, 200), dice.count(18, 1400))
    sent, first = (dice.pick(1, dice.count(1, 6), dice.count(1, 300)), size), dice.chance(0.5)
    state = np.where(first, State.INT, State.REQ)
    like_a_probe = first & (sent[0] == 1) & (size <= EMPTY + MAX_PROBE_PAYLOAD)
    ttl = np.where(like_a_probe, _not_nmaps_ttl(dice), dice.pick(_not_nmaps_ttl(dice), dice.whole(33, 64)))
    return dice.record(Proto.UDP, state, sent, first=first, lasting=dice.spread(0.001, 9), sTtl=ttl)


def _ping(dice: RandomColumns) -> Flows:
    packets, size = dice.pick(1, 1, dice.whole(2, 5)), dice.pick(98, 74, dice.count(60, 1400))
    reply, lasting = (packets * dice.chance(0.7), size), packets - 1 + dice.spread(0.0005, 0.3)
    return dice.record(Proto.ICMP, State.ECO, (packets, size), reply, lasting=lasting)


def _icmp_notice(dice: RandomColumns) -> Flows:
    """Errors and neighbour discovery."""
    state, sent = dice.pick(State.ERROR, State.OTHER), (dice.count(1, 6), dice.spread(62, 590))
    return dice.record(Proto.ICMP, state, sent, first=dice.chance(0.7), lasting=dice.spread(0.001, 5))


def _signalling(dice: RandomColumns) -> Flows:
    """ARP, IGMP, SCTP and the like."""
    out, answered = dice.count(1, 8), dice.chance(0.5)
    size = dice.pick(EMPTY, MIN_FRAME, dice.spread(46, 700))
    state, reply = np.where(answered, State.CON, State.INT), (out * answered, size)
    lasting = dice.spread(0.0001, 5)
    return dice.record(Proto.OTHER, state, (out, size), reply, first=dice.chance(0.5), lasting=lasting)


ORDINARY: Kinds = {
    _web: 24,
    _transfer: 4,
    _chatter: 10,
    _idle_or_closing: 14,
    _unused_connection: 4,
    _failed_connection: 6,
    _lookup: 10,
    _udp_session: 6,
    _one_way_udp: 14,
    _ping: 4,
    _icmp_notice: 2,
    _signalling: 2,
}
