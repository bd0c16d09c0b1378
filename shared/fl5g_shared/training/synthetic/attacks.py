"""The records that 5G-NIDD's tools leave, run from Linux over a radio link against a nearby Linux server."""

import numpy as np

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto, State
from fl5g_shared.model.features import ACK_SIZE
from fl5g_shared.training.synthetic.columns import (
    BARE_TCP,
    EMPTY,
    LINUX_SYN,
    MAX_PROBE_PAYLOAD,
    MIN_FRAME,
    MSS_SYN,
    Column,
    Kinds,
    RandomColumns,
    Value,
)

TTL = 63  # Linux's 64, behind a modem
LINUX_WINDOW = 64256
SEGMENT = 1388  # the payload of a full packet in a tunnel
TIMESTAMP_REQUEST = 54
SYN_OPTIONS = LINUX_SYN - ACK_SIZE


def _nmap_ttl(dice: RandomColumns) -> Column:
    """Nmap draws a TTL from 37 to 59 for each raw probe."""
    return dice.whole(37, 59) - 1


def _path(dice: RandomColumns, *, congested: bool) -> dict[str, Column]:
    """A flood fills the radio link, which slows its own handshakes. A slow attack does not."""
    return {
        "sTtl": dice.pick(TTL),
        "dTtl": dice.pick(59),
        "SynAck": dice.spread(0.001, 0.004),
        "AckDat": dice.spread(0.017, 0.05) if congested else dice.spread(0.01, 0.017),
        "DstWin": dice.pick(64768, 64896) if congested else dice.pick(64896, 65024),
    }


def _hping_udp(dice: RandomColumns) -> Flows:
    """Empty datagrams. The source port counts up and wraps, so a flow recurs every few seconds."""
    packets, first = dice.pick(1, 1, 2, 2, 3), dice.chance(0.3)
    state, lasting = np.where(first, State.INT, State.REQ), (packets - 1) * dice.even(1, 2.7)
    return dice.record(Proto.UDP, state, (packets, EMPTY), first=first, lasting=lasting, sTtl=TTL)


def _hping_icmp(dice: RandomColumns) -> Flows:
    reply, lasting = (dice.chance(0.9), EMPTY), dice.spread(0.001, 0.05)
    return dice.record(Proto.ICMP, State.ECO, (1, EMPTY), reply, lasting=lasting, sTtl=TTL)


def _hping_syn_answered(dice: RandomColumns) -> Flows:
    """SYN, SYN-ACK, and a reset from the sender's kernel, which knows of no such connection."""
    path: dict[str, Value] = {
        "sTtl": dice.pick(TTL, 64),
        "SynAck": dice.spread(0.001, 0.01),
        "SrcWin": 512.0,
        "DstWin": 64240.0,
    }
    lasting = dice.spread(0.012, 0.1)
    return dice.record(Proto.TCP, State.RST, (2, BARE_TCP), (1, MSS_SYN), first=True, lasting=lasting, **path)


def _hping_syn_unanswered(dice: RandomColumns) -> Flows:
    """From the handset itself, or spoofed from anywhere and padded on some wire."""
    sent, ttl = (dice.pick(1, 1, 1, 2), dice.pick(BARE_TCP, MIN_FRAME)), dice.pick(TTL, dice.whole(60, 255))
    return dice.record(Proto.TCP, State.REQ, sent, lasting=dice.even(1, 4), sTtl=ttl, SrcWin=512)


def _nmap_syn(dice: RandomColumns) -> Flows:
    """To a filtered port, or to a closed one, which answers with a reset."""
    closed = dice.chance(0.2)
    state, lasting = np.where(closed, State.RST, State.REQ), dice.spread(0.0005, 0.05)
    probe, reset = (1, MSS_SYN), (closed, BARE_TCP)
    return dice.record(Proto.TCP, state, probe, reset, lasting=lasting, sTtl=_nmap_ttl(dice), SrcWin=1024)


def _nmap_connect(dice: RandomColumns) -> Flows:
    """The kernel's own SYN, given up on before it is sent again."""
    return dice.record(Proto.TCP, State.REQ, (1, LINUX_SYN), sTtl=TTL - dice.whole(0, 3), SrcWin=64240)


def _nmap_udp(dice: RandomColumns) -> Flows:
    """Empty, but for the ports of services that answer only a request in their own protocol."""
    size = EMPTY + dice.chance(0.25) * dice.count(2, MAX_PROBE_PAYLOAD)
    return dice.record(Proto.UDP, State.INT, (1, size), sTtl=_nmap_ttl(dice))


def _nmap_timestamp(dice: RandomColumns) -> Flows:
    """One of the probes that ask whether a host is up."""
    sent, lasting = (dice.whole(1, 2), TIMESTAMP_REQUEST), dice.even(1, 3)
    return dice.record(Proto.ICMP, State.TST, sent, lasting=lasting, sTtl=_nmap_ttl(dice))


def _goldeneye_request(dice: RandomColumns) -> Flows:
    """A GET with random headers, and the page, compressed or not, on a connection that is kept alive."""
    page = dice.pick(dice.even(3200, 3700), dice.even(10_900, 11_500))
    segments = np.ceil(page / SEGMENT)
    out, back = 3 + np.ceil(segments * dice.even(0.2, 1)), 2 + segments
    sent, received = (out, ACK_SIZE + dice.even(250, 700) / out), (back, ACK_SIZE + page / back)
    lasting = dice.pick(dice.spread(0.04, 3), dice.even(3, 5), dice.even(3, 5))
    path = _path(dice, congested=True) | {"SrcWin": LINUX_WINDOW - page * dice.even(0.4, 0.7)}
    state = np.where(dice.chance(0.8), State.CON, dice.pick(State.FIN, State.RST))
    return dice.record(Proto.TCP, state, sent, received, first=True, lasting=lasting, **path)


def _goldeneye_close(dice: RandomColumns) -> Flows:
    state, out = dice.pick(State.FIN, State.RST), dice.pick(0, 1, 1, 2)
    back = np.maximum(dice.pick(0, 1, 1, 2), out == 0)
    path = _path(dice, congested=True) | {"SrcWin": dice.pick(56832, 62848) - 128 * dice.whole(0, 2)}
    lasting = dice.spread(0.0001, 5)
    return dice.record(
        Proto.TCP, state, (out, ACK_SIZE), (back, ACK_SIZE), first=False, lasting=lasting, **path
    )


def _slow_opening(dice: RandomColumns) -> Flows:
    """A request that is never finished: Slowloris's headers, or those of Tor's Hammer and some of a body."""
    out = dice.whole(4, 10)
    sent = (out, ACK_SIZE + dice.even(180, 330) / out)
    received = (out - 1, ACK_SIZE + SYN_OPTIONS / (out - 1))
    lasting = np.where(out == 4, dice.spread(0.025, 0.08), dice.even(2, 5))
    path = _path(dice, congested=False) | {"SrcWin": dice.pick(LINUX_WINDOW)}
    return dice.record(Proto.TCP, State.CON, sent, received, first=True, lasting=lasting, **path)


def _slow_trickle(dice: RandomColumns) -> Flows:
    """A byte or a header at a time, each acknowledged, until the server answers with an error and closes."""
    out, state = dice.whole(1, 7), dice.pick(State.CON, State.CON, State.CON, State.FIN, State.RST)
    closing = state != State.CON
    back, error_page = (
        np.maximum(out + closing * dice.whole(-1, 1), 1),
        closing * dice.pick(0, dice.even(400, 550)),
    )
    sent = (out, ACK_SIZE + dice.pick(1, dice.even(1, 12)))
    received = (back, ACK_SIZE + error_page / back)
    lasting = dice.pick(dice.spread(0.001, 5), dice.even(2, 5))
    path = _path(dice, congested=False) | {"SrcWin": LINUX_WINDOW - 128 * closing}
    return dice.record(Proto.TCP, state, sent, received, first=False, lasting=lasting, **path)


ATTACKS: dict[str, Kinds] = {
    "UDPFlood": {_hping_udp: 1},
    "HTTPFlood": {_goldeneye_request: 3, _goldeneye_close: 2},
    "SlowrateDoS": {_slow_opening: 1, _slow_trickle: 2},
    "TCPConnectScan": {_nmap_connect: 1},
    "SYNScan": {_nmap_syn: 1},
    "UDPScan": {_nmap_udp: 30, _nmap_timestamp: 1},
    "SYNFlood": {_hping_syn_answered: 1, _hping_syn_unanswered: 1},
    "ICMPFlood": {_hping_icmp: 1},
}
