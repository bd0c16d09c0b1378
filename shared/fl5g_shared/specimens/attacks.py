"""The records that 5G-NIDD's tools leave, run from Linux over a radio link against a nearby Linux server."""

import numpy as np

from fl5g_shared.features import ACK_SIZE
from fl5g_shared.flows import Flows
from fl5g_shared.specimens.dice import BARE_TCP, EMPTY, LINUX_SYN, MSS_SYN, Column, Dice, Kinds
from fl5g_shared.vocabulary import Proto, State

TTL = 63  # Linux's 64, behind a modem
LINUX_WINDOW = 64256
SEGMENT = 1388  # the payload of a full packet in a tunnel
SYN_OPTIONS = LINUX_SYN - ACK_SIZE


def _nmap_ttl(dice: Dice) -> Column:
    """Nmap draws a TTL from 37 to 59 for each raw probe."""
    return dice.whole(37, 59) - 1


def _path(dice: Dice, *, congested: bool) -> dict[str, Column]:
    """A flood fills the radio link, which slows its own handshakes. A slow attack does not."""
    return {
        "sTtl": dice.pick(TTL),
        "dTtl": dice.pick(59),
        "SynAck": dice.spread(0.001, 0.004),
        "AckDat": dice.spread(0.017, 0.05) if congested else dice.spread(0.01, 0.017),
        "DstWin": dice.pick(64768, 64896) if congested else dice.pick(64896, 65024),
    }


def _hping_udp(dice: Dice) -> Flows:
    """Empty datagrams. The source port counts up and wraps, so a flow recurs every few seconds."""
    packets, first = dice.pick(1, 1, 2, 2, 3), dice.chance(0.3)
    state, lasting = np.where(first, State.INT, State.REQ), (packets - 1) * dice.even(1, 2.7)
    return dice.record(Proto.UDP, state, (packets, EMPTY), first=first, lasting=lasting, sTtl=TTL)


def _hping_icmp(dice: Dice) -> Flows:
    reply, lasting = (dice.chance(0.9), EMPTY), dice.spread(0.001, 0.05)
    return dice.record(Proto.ICMP, State.ECO, (1, EMPTY), reply, lasting=lasting, sTtl=TTL)


def _hping_syn_answered(dice: Dice) -> Flows:
    """SYN, SYN-ACK, and a reset from the sender's kernel, which knows of no such connection."""
    path = {
        "sTtl": dice.pick(TTL, 64),
        "SynAck": dice.spread(0.001, 0.01),
        "SrcWin": 512.0,
        "DstWin": 64240.0,
    }
    lasting = dice.spread(0.012, 0.1)
    return dice.record(Proto.TCP, State.RST, (2, BARE_TCP), (1, MSS_SYN), first=True, lasting=lasting, **path)


def _hping_syn_unanswered(dice: Dice) -> Flows:
    sent = (dice.pick(1, 1, 1, 2), BARE_TCP)
    return dice.record(Proto.TCP, State.REQ, sent, lasting=dice.even(1, 4), sTtl=TTL, SrcWin=512)


def _nmap_syn(dice: Dice) -> Flows:
    """To a filtered port, or to a closed one, which answers with a reset."""
    closed = dice.chance(0.2)
    state, lasting = np.where(closed, State.RST, State.REQ), dice.spread(0.0005, 0.05)
    probe, reset = (1, MSS_SYN), (closed, BARE_TCP)
    return dice.record(Proto.TCP, state, probe, reset, lasting=lasting, sTtl=_nmap_ttl(dice), SrcWin=1024)


def _nmap_connect(dice: Dice) -> Flows:
    """The kernel's own SYN, given up on before it is sent again."""
    return dice.record(Proto.TCP, State.REQ, (1, LINUX_SYN), sTtl=TTL - dice.whole(0, 3), SrcWin=64240)


def _nmap_udp(dice: Dice) -> Flows:
    return dice.record(Proto.UDP, State.INT, (1, EMPTY), sTtl=_nmap_ttl(dice))


def _goldeneye_request(dice: Dice) -> Flows:
    """A GET with random headers, and the page, compressed or not, on a connection that is kept alive."""
    page = dice.pick(dice.even(3200, 3700), dice.even(10_900, 11_500))
    segments = np.ceil(page / SEGMENT)
    out, back = 3 + np.ceil(segments * dice.even(0.2, 1)), 2 + segments
    sent, received = (out, ACK_SIZE + dice.even(250, 700) / out), (back, ACK_SIZE + page / back)
    lasting = dice.pick(dice.spread(0.04, 3), dice.even(3, 5), dice.even(3, 5))
    path = _path(dice, congested=True) | {"SrcWin": LINUX_WINDOW - page * dice.even(0.4, 0.7)}
    return dice.record(Proto.TCP, State.CON, sent, received, first=True, lasting=lasting, **path)


def _goldeneye_close(dice: Dice) -> Flows:
    state, out = dice.pick(State.FIN, State.RST), dice.pick(0, 1, 1)
    back = np.where(state == State.FIN, 1, 1 - out)
    path = _path(dice, congested=True) | {"SrcWin": dice.pick(56832, 62848) - 128 * dice.whole(0, 2)}
    lasting = dice.spread(0.0001, 0.08)
    return dice.record(
        Proto.TCP, state, (out, ACK_SIZE), (back, ACK_SIZE), first=False, lasting=lasting, **path
    )


def _slow_opening(dice: Dice) -> Flows:
    """A request that is never finished: Slowloris's headers, or those of Tor's Hammer and some of a body."""
    out = dice.whole(4, 10)
    sent = (out, ACK_SIZE + dice.even(180, 330) / out)
    received = (out - 1, ACK_SIZE + SYN_OPTIONS / (out - 1))
    lasting = np.where(out == 4, dice.spread(0.025, 0.08), dice.even(2, 5))
    path = _path(dice, congested=False) | {"SrcWin": dice.pick(LINUX_WINDOW)}
    return dice.record(Proto.TCP, State.CON, sent, received, first=True, lasting=lasting, **path)


def _slow_trickle(dice: Dice) -> Flows:
    """A byte or a header at a time, each acknowledged, until the server answers with an error and closes."""
    out, state = dice.whole(1, 7), dice.pick(State.CON, State.CON, State.CON, State.FIN, State.RST)
    back, error_page = out + (state == State.RST), (state != State.CON) * dice.even(400, 550)
    sent = (out, ACK_SIZE + np.where(out == 1, dice.whole(8, 12), 1))
    received = (back, ACK_SIZE + error_page / back)
    lasting = np.where(out == 1, dice.spread(0.001, 0.01), dice.even(2, 5))
    path = _path(dice, congested=False) | {"SrcWin": LINUX_WINDOW - 128 * (state != State.CON)}
    return dice.record(Proto.TCP, state, sent, received, first=False, lasting=lasting, **path)


ATTACKS: dict[str, Kinds] = {
    "UDPFlood": {_hping_udp: 1},
    "HTTPFlood": {_goldeneye_request: 3, _goldeneye_close: 2},
    "SlowrateDoS": {_slow_opening: 1, _slow_trickle: 2},
    "TCPConnectScan": {_nmap_connect: 1},
    "SYNScan": {_nmap_syn: 1},
    "UDPScan": {_nmap_udp: 1},
    "SYNFlood": {_hping_syn_answered: 2, _hping_syn_unanswered: 1},
    "ICMPFlood": {_hping_icmp: 1},
}
