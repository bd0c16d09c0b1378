"""What a single flow record says about itself, as bits that the rules for many flows are written in."""

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES, Cause, Proto, State

# Channels. ICMP errors travel with UDP, because a UDP flood or reflection draws them.
DATAGRAM, TCP, PING = 0, 1, 2

FUTILE = 1 << 0  # no conversation came of it: unanswered, refused or half open; also any ping
ANSWERED = 1 << 1
CONVERSED = 1 << 2  # both ends really talked
PROBE = 1 << 3  # a first record of a few small packets, answered or not
REPLY = 1 << 4  # looks like an answer whose question is not in the same record
REFLECTED = 1 << 5  # a reply of the sort that reflection floods are made of
LONE_SYN_ACK = 1 << 6
SERVED = 1 << 7  # a new TCP connection that got data back, or was closed at once
HELD = 1 << 8  # an open TCP connection that carried next to nothing
TRICKLE = 1 << 9  # a held connection whose client sent a little, which the server only acknowledged
LATER = 1 << 10  # not the flow's first record
SMALL = 1 << 11  # small packets
MIDSTREAM = 1 << 12  # established TCP, perhaps seen in one direction only
FLAGGED = 1 << 13  # its verdict is a flood or a slow-rate attack
RETRIED = 1 << 14  # a SYN sent again after a wait, as a real client does and a flood does not
ICMP_ERROR = 1 << 15
ANONYMOUS = 1 << 16  # no addresses, and a verdict other than Benign
SCANNED = 1 << 17  # belongs to a scan that is already an incident
SPENT = 1 << 18  # was evidence for an incident already

HEADER_BYTES = 100  # a TCP packet without data: 54 to 78 bytes over IPv4, and 20 more over IPv6
MIN_FRAME = 60  # a SYN with an operating system's options is longer
SMALL_BYTES = 128
ACK_BYTES = 66
HALF_SEEN_FEWEST = 4  # packets
HALF_SEEN_MOST = 500  # more than this is left to the limits on packets a second
DROWNED = 500  # small packets for each answer, at which the answers are no conversation
PROBE_PACKETS = 6
BANNER_BYTES = 1000
HELD_BYTES = 2000
TINY_WINDOW = 1460  # less than one segment
HELD_SECONDS = 10  # in one record, where the sensor reports seldom
RETRY_SECONDS = 0.3  # for each SYN
WELL_KNOWN = 1024
HTTPS = 443
PORTS = 1 << 16
# UDP services that answer a small question at length, from echo and DNS to memcached and BACnet.
AMPLIFIERS = (
    *(7, 17, 19, 53, 69, 111, 123, 137, 161, 177, 389, 427, 500, 520, 623, 1194, 1434, 1900, 3283, 3389),
    *(3702, 4500, 5093, 5351, 5353, 5683, 10001, 10074, 11211, 27015, 32414, 33848, 37810, 47808),
)

_AMPLIFIES = np.isin(np.arange(PORTS), AMPLIFIERS)
_DENIES = np.array([code != BENIGN and not name.endswith("Scan") for code, name in enumerate(CLASSES)])
_ICMP, _ICMP6, _TCP, _UDP, _OTHER = map(int, (Proto.ICMP, Proto.ICMP6, Proto.TCP, Proto.UDP, Proto.OTHER))
_REQ, _ACC, _CON, _FIN, _RST, _ECR, _ERROR = map(
    int, (State.REQ, State.ACC, State.CON, State.FIN, State.RST, State.ECR, State.ERROR)
)


def traits_of(
    flows: Flows, verdicts: NDArray[np.int8], sport: NDArray[np.int32], dport: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int8]]:
    """Each flow's traits and channel."""
    proto, state = flows.proto, flows.state
    sent, returned, sent_bytes, returned_bytes = (
        flows[name] for name in ("SrcPkts", "DstPkts", "SrcBytes", "DstBytes")
    )
    tcp, udp, icmp = proto == _TCP, proto == _UDP, (proto == _ICMP) | (proto == _ICMP6)
    reset, accepted, established = state == _RST, state == _ACC, tcp & (state == _CON)
    icmp_reply = icmp & ((state == _ERROR) | (state == _ECR))
    ping = icmp & (state != _ERROR)
    later, spoke, answered = flows.cause != int(Cause.START), sent > 0, returned > 0
    one_way, first = spoke & ~answered, spoke & ~later
    small = sent_bytes <= SMALL_BYTES * sent
    bare_answer = returned_bytes <= HEADER_BYTES * returned

    no_handshake = ~(flows["AckDat"] > 0) | (state == _REQ)
    turned_away = (accepted | (state == _REQ) | reset & (small | (sent == 1))) & bare_answer
    # Asymmetric routing shows one direction of a conversation: a run of packets, with data, past the SYN.
    past_syn = established | tcp & (reset | (state == _FIN))
    half_seen = past_syn & one_way & (sent >= HALF_SEEN_FEWEST) & (sent < HALF_SEEN_MOST)
    half_seen &= sent_bytes > ACK_BYTES * sent
    failed = tcp & spoke & no_handshake & (one_way & ~half_seen | turned_away)
    not_ip = (proto == _OTHER) & np.isnan(flows["sTtl"])
    drowned = udp & small & (sent > DROWNED * returned)
    futile = failed | ping & spoke | one_way & ~tcp & ~not_ip | drowned

    from_service = (sport > 0) & (sport < WELL_KNOWN) & (dport >= WELL_KNOWN)
    amplified = udp & one_way & _AMPLIFIES.take(sport) & (sport != dport) & (~small | (dport >= WELL_KNOWN))
    lone_syn_ack = tcp & accepted & one_way
    reply = icmp_reply | from_service & ~icmp | amplified | lone_syn_ack | reset & one_way & (sent == 1)
    empty_tcp = tcp & (sent_bytes <= HEADER_BYTES * sent) & (returned_bytes <= BANNER_BYTES)
    probe = first & (sent <= PROBE_PACKETS) & (empty_tcp | (udp | ping) & small)
    # A slow reader's tiny window lets a little data through. Its scale is known only from the handshake.
    throttled = later & ~no_handshake & (flows["SrcWin"] < TINY_WINDOW) & (returned_bytes <= HELD_BYTES)
    held = established & spoke & (bare_answer | throttled) & (sent_bytes <= HELD_BYTES)

    patient = (flows["Dur"] > RETRY_SECONDS * sent) & (sent_bytes > MIN_FRAME * sent)

    marks = {
        FUTILE: futile,
        ANSWERED: answered,
        CONVERSED: answered & ~futile | half_seen,
        PROBE: probe,
        REPLY: reply,
        REFLECTED: amplified | lone_syn_ack | udp & one_way & from_service & (sport != HTTPS),
        LONE_SYN_ACK: lone_syn_ack,
        SERVED: tcp & first & answered & ~failed & ~held,
        HELD: held,
        TRICKLE: held & answered & (sent_bytes * returned > returned_bytes * sent),
        LATER: later | held & (flows["Dur"] > HELD_SECONDS),
        SMALL: small,
        MIDSTREAM: past_syn & (~reset | one_way & (later | ~small)),
        RETRIED: (state == _REQ) & tcp & (sent > 1) & patient,
        ICMP_ERROR: icmp & ~ping,
        FLAGGED: _DENIES.take(verdicts),
    }
    traits = np.zeros(len(flows), np.uint16)
    for bit, mask in marks.items():
        traits |= mask * np.uint16(bit)
    return traits.astype(np.int32), tcp * np.int8(TCP) + ping * np.int8(PING)
