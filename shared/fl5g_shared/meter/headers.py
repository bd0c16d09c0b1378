"""Reading the headers of frames, through every wrapping. The bytes are hostile, so indices stay checked.

A frame gives one row for each IP header in it, outermost first. `tunnels` chooses the one that counts.
"""

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place, signed
from fl5g_shared.meter.packets import (
    DOWNLINK,
    FIRST_FRAGMENT,
    LATER_FRAGMENT,
    NO_TUNNEL,
    UNKNOWN_DIRECTION,
    UPLINK,
)

Words = NDArray[np.int64]
Rows = NDArray[np.void]

# What is known of a row besides its PACKET.
LAYER = np.dtype(
    [
        ("digest", np.int64),  # of the fields that no hop changes, and that tell a flow's packets apart
        ("datagram", np.uint32),  # the identification that fragments share
        ("role", np.uint8),
    ],
    align=True,
)
PLAIN, TUNNEL, WRAPPER = range(3)  # a WRAPPER holds the next row; a TUNNEL holds none that can be read
MAX_LAYERS = 5
MAX_CHAIN = 16  # of tags, labels or extension headers

IPV4, IPV6, ETHERNET = 0x0800, 0x86DD, 0x6558
VLAN_TAGS, MPLS = (0x8100, 0x88A8, 0x9100), (0x8847, 0x8848)
ERSPAN_2, ERSPAN_3 = 0x88BE, 0x22EB
# ARP, RARP, slow protocols, EAPOL, LLDP, PTP and loop tests; a type up to 1500 is an LLC frame's length.
LINK_CONTROL, LLC = (0x0806, 0x8035, 0x8809, 0x888E, 0x88CC, 0x88F7, 0x9000), 1500
UNKNOWN, NOT_A_TUNNEL = 0x10000, 0x10001  # in place of an EtherType

ICMP, TCP, UDP, GRE, ESP, ICMPV6, SCTP = 1, 6, 17, 47, 50, 58, 132
IPV6_FRAGMENT, IPV6_OPTIONS = 44, (0, 43, 60)
VXLAN_PORTS, GENEVE_PORT, TZSP_PORT = (4789, 8472), 6081, 37008
MIRROR_PORTS = (*VXLAN_PORTS, GENEVE_PORT, TZSP_PORT)
PFCP_PORT = 8805
G_PDU, PDU_SESSION_CONTAINER = 255, 0x85
SYN = 0x02
PORT_UNREACHABLE = 0x0303  # type and code
ETHERNET_HEADER = 14
NO_LIMIT = 1 << 62
MIXER = 0x2545F4914F6CDD1D


def words_of(data: NDArray[np.uint8]) -> Words:
    """A view with the 8 bytes that start at each place, so that a field takes one checked read."""
    whole = data if len(data) > 8 else np.pad(data, (0, 9))
    words: Words = np.ndarray(len(whole) - 7, np.int64, whole, strides=(1,))
    words.flags.writeable = False
    return words


@in_place
def _quad(data: Words, at: int, end: int) -> int:
    """8 bytes in network order. What was not captured reads as 0."""
    if at + 8 <= end:
        return _swapped(data[np.uint64(at)])
    if at >= end:
        return 0
    place = min(at, len(data) - 1)
    return _swapped(data[np.uint64(place)]) << 8 * (at - place) & -1 << 8 * (at + 8 - end)


@in_place
def _swapped(little: int) -> int:
    little = (little & 0x00FF00FF00FF00FF) << 8 | little >> 8 & 0x00FF00FF00FF00FF
    little = (little & 0x0000FFFF0000FFFF) << 16 | little >> 16 & 0x0000FFFF0000FFFF
    return little << 32 | little >> 32 & 0xFFFFFFFF


@in_place
def _long(data: Words, at: int, end: int) -> int:
    return _quad(data, at, end) >> 32 & 0xFFFFFFFF


@in_place
def _word(data: Words, at: int, end: int) -> int:
    return _quad(data, at, end) >> 48 & 0xFFFF


@in_place
def _byte(data: Words, at: int, end: int) -> int:
    return _quad(data, at, end) >> 56 & 0xFF


@in_place
def _ip_type(data: Words, at: int, end: int) -> int:
    version = _byte(data, at, end) >> 4
    return IPV4 if version == 4 else IPV6 if version == 6 else UNKNOWN


@in_place
def _link(data: Words, at: int, end: int, link: int) -> tuple[int, int]:
    """The EtherType and the place of what a frame carries, as are the results of the functions below."""
    if link == 1:
        return ETHERNET, at
    if link == 113:  # Linux cooked, as from the interface `any`
        return _word(data, at + 14, end), at + 16
    if link == 276:  # Linux cooked, version 2
        return _word(data, at, end), at + 20
    if link in (12, 14, 101, 228, 229):  # raw IP, as from a tun device
        return _ip_type(data, at, end), at
    if link in (0, 108):  # BSD loopback
        return _ip_type(data, at + 4, end), at + 4
    return UNKNOWN, at


@in_place
def _skip_tags(data: Words, at: int, end: int, kind: int) -> tuple[int, int]:
    """Passes Ethernet headers, VLAN tags and MPLS labels."""
    for _ in range(MAX_CHAIN):
        if kind == ETHERNET:
            kind, at = _word(data, at + 12, end), at + ETHERNET_HEADER
        elif kind in VLAN_TAGS:
            kind, at = _word(data, at + 2, end), at + 4
        elif kind in MPLS:
            at += 4
            if _byte(data, at - 2, end) & 1:  # the last label, which does not say what follows
                kind = _ip_type(data, at, end)
                if kind == UNKNOWN:  # a pseudowire, with or without its control word
                    kind, at = ETHERNET, at + (4 if _word(data, at, end) == 0 else 0)
        else:
            break
    return (kind if at <= end else UNKNOWN), at


@in_place
def _ip(data: Words, at: int, end: int, limit: int, kind: int, row: np.void, layer: np.void) -> int:
    """Fills in the IP header's fields, and gives the place after it, or -1. The packet ends by `limit`."""
    if kind != _ip_type(data, at, end):
        return -1
    if kind == IPV4:
        first, second = _quad(data, at, end), _quad(data, at + 8, end)
        after, length = at + 4 * (first >> 56 & 15), first >> 32 & 0xFFFF
        if at + 20 > end or after < at + 20:
            return -1
        row["src_high"] = row["dst_high"] = 0
        row["src_low"] = 0xFFFF << 32 | second & 0xFFFFFFFF
        row["dst_low"] = 0xFFFF << 32 | _long(data, at + 16, end)
        row["tos"], row["ttl"], proto = first >> 48 & 0xFF, second >> 56 & 0xFF, second >> 48 & 0xFF
        datagram, more, offset = first >> 16 & 0xFFFF, first & 0x2000, first & 0x1FFF
    elif kind == IPV6 and at + 40 <= end:
        after, length = at + 40, _word(data, at + 4, end)
        row["src_high"], row["src_low"] = _quad(data, at + 8, end), _quad(data, at + 16, end)
        row["dst_high"], row["dst_low"] = _quad(data, at + 24, end), _quad(data, at + 32, end)
        row["tos"], row["ttl"] = _word(data, at, end) >> 4 & 0xFF, _byte(data, at + 7, end)
        proto, datagram, offset, more = _byte(data, at + 6, end), 0, 0, 0
        length += 40 if length or proto != TCP else 0
        for _ in range(MAX_CHAIN):
            if offset or after + 8 > end or not (proto == IPV6_FRAGMENT or proto in IPV6_OPTIONS):
                break
            size = 8 + 8 * _byte(data, after + 1, end)
            if proto == IPV6_FRAGMENT:
                offset, more = _word(data, after + 2, end) >> 3, _byte(data, after + 3, end) & 1
                datagram, size = _long(data, after + 4, end), 8
            proto, after = _byte(data, after, end), after + size
    else:
        return -1
    if length == 0:  # left for the network card to fill in, when it splits the segment
        length = (end if limit == NO_LIMIT else limit) - at
    length = max(min(length, limit - at), 20)
    row["size"], row["payload"] = ETHERNET_HEADER + length, max(at + length - after, 0)
    row["proto"], row["ip_id"] = proto, datagram & 0xFFFF
    row["fragment"] = LATER_FRAGMENT if offset else FIRST_FRAGMENT if more else 0
    layer["datagram"], layer["digest"] = datagram, datagram << 32 | offset << 16 ^ length << 8 ^ proto
    return after


@in_place
def _window_scale(data: Words, at: int, end: int) -> int:
    while at + 2 < end:
        option = _byte(data, at, end)
        if option == 0:
            break
        if option == 3:
            return min(_byte(data, at + 2, end), 14)
        at += 1 if option == 1 else max(_byte(data, at + 1, end), 2)
    return -1


@in_place
def _transport(data: Words, at: int, end: int, row: np.void, layer: np.void) -> bool:
    """Fills in the transport header's fields, and says whether those that make a flow were there."""
    proto = -1 if row["fragment"] == LATER_FRAGMENT else signed(row["proto"])
    first, second = _quad(data, at, end), _quad(data, at + 8, end)
    layer["digest"] = ((layer["digest"] * MIXER + first) * MIXER + second) * MIXER + _word(data, at + 16, end)
    row["sport"] = row["dport"] = row["seq"] = row["ack"] = row["window"] = row["tcp_flags"] = 0
    row["window_scale"] = -1
    header = needed = 0
    if proto in (TCP, UDP, SCTP):
        row["sport"], row["dport"] = first >> 48 & 0xFFFF, first >> 32 & 0xFFFF
        header, needed = 12 if proto == SCTP else 8, 4
    if proto == TCP:
        header, needed = max(4 * (second >> 28 & 15), 20), 14
        row["seq"], row["ack"] = first & 0xFFFFFFFF, second >> 32 & 0xFFFFFFFF
        row["tcp_flags"], row["window"] = second >> 16 & 0xFF, second & 0xFFFF
        if second >> 16 & SYN:
            row["window_scale"] = _window_scale(data, at + 20, min(at + header, end))
    elif proto in (ICMP, ICMPV6):
        row["sport"], row["dport"], row["seq"] = first >> 56 & 0xFF, first >> 48 & 0xFF, first & 0xFFFFFFFF
        header, needed = 8, 2
        if proto == ICMP and first >> 48 == PORT_UNREACHABLE:
            row["ack"] = _word(data, at + 10 + 4 * (second >> 56 & 15), end)
    elif proto == ESP:
        row["seq"] = first >> 32 & 0xFFFFFFFF
    elif proto == IPV6_FRAGMENT or proto in IPV6_OPTIONS:
        return False
    row["payload"] = max(signed(row["payload"]) - header, 0)
    return needed == 0 or at + needed <= end


@in_place
def _gre(data: Words, at: int, end: int) -> tuple[int, int]:
    flags, kind = _word(data, at, end), _word(data, at + 2, end)
    if flags & 0x4007:  # source routes, or PPTP
        return NOT_A_TUNNEL, at
    numbered = flags >> 12 & 1
    at += 4 + 4 * ((flags >> 15) + (flags >> 13 & 1) + numbered)
    if kind == ERSPAN_2:  # or type I, which has neither numbers nor a header
        return ETHERNET, at + 8 * numbered
    if kind == ERSPAN_3:
        last = _word(data, at + 10, end)
        at += 12 + 8 * (last & 1)
        return (_ip_type(data, at, end) if last >> 10 & 31 == 2 else ETHERNET), at
    return kind, at


@in_place
def _udp_mirror(data: Words, at: int, end: int, port: int) -> tuple[int, int]:
    first = _byte(data, at, end)
    if port in VXLAN_PORTS and first & 0x08:
        return ETHERNET, at + 8
    if port == GENEVE_PORT and first >> 6 == 0:
        return _word(data, at + 2, end), at + 8 + 4 * (first & 63)
    if port == TZSP_PORT and _long(data, at, end) & ~0x10000 == 0x01000001:  # an Ethernet frame
        at += 4
        for _ in range(MAX_CHAIN):
            tag = _byte(data, at, end)
            at += 1 if tag <= 1 else 2 + _byte(data, at + 1, end)
            if tag == 1:
                return ETHERNET, at
        return UNKNOWN, at
    return NOT_A_TUNNEL, at


@in_place
def _gtpu(data: Words, at: int, end: int, outer: np.void, inner: np.void) -> tuple[int, int, int]:
    """Reads a G-PDU (3GPP TS 29.281) into the tunnel fields of `inner`. The third result is its end."""
    flags, limit = _byte(data, at, end), at + 8 + _word(data, at + 2, end)
    inner["teid"], inner["qfi"], inner["direction"] = _long(data, at + 4, end), -1, UNKNOWN_DIRECTION
    inner["outer_src_high"], inner["outer_src_low"] = outer["src_high"], outer["src_low"]
    inner["outer_dst_high"], inner["outer_dst_low"] = outer["dst_high"], outer["dst_low"]
    at += 12 if flags & 7 else 8
    extension = _byte(data, at - 1, end) if flags & 4 else 0
    for _ in range(MAX_CHAIN):  # each begins with its length, and ends with the next one's type
        if extension == 0:
            break
        pdu_type = _byte(data, at + 1, end) >> 4
        if extension == PDU_SESSION_CONTAINER and pdu_type <= 1:
            inner["direction"] = UPLINK if pdu_type else DOWNLINK
            inner["qfi"] = _byte(data, at + 2, end) & 63
        at += 4 * _byte(data, at, end)
        extension = _byte(data, at - 1, end)
    if extension:
        return UNKNOWN, at, limit
    # Nothing says whether a session carries IP or Ethernet, and a MAC address can begin as IP does.
    kind = _ip_type(data, at, end)
    length = _word(data, at + 2, end) if kind == IPV4 else 40 + _word(data, at + 4, end)
    if kind == UNKNOWN or at + length != limit:
        framed, start = _skip_tags(data, at, end, signed(ETHERNET))
        if kind == UNKNOWN or (framed != UNKNOWN and framed == _ip_type(data, start, end)):
            return framed, start, limit
    return kind, at, limit


@in_place
def read_headers(
    data: Words,
    frames: Rows,
    times: NDArray[np.int64],
    gtpu_ports: NDArray[np.bool_],
    rows: Rows,
    layers: Rows,
    pfcp: NDArray[np.int64],
) -> tuple[int, int, int, int]:
    """Gives the number of rows, of frames that were not read in full, of link control frames, and of `pfcp`.

    That gets the row of each PFCP datagram outside GTP-U, and where its payload begins and ends.
    """
    count = unparsed = not_ip = datagrams = 0
    for number in range(len(frames)):
        frame = frames[number]
        at = frame["start"]
        end, limit = at + frame["captured"], at + max(frame["length"], frame["captured"])
        kind, at = _link(data, at, end, frame["link"])
        rows[count]["direction"], rows[count]["qfi"] = NO_TUNNEL, -1
        for depth in range(MAX_LAYERS):
            row, layer = rows[count], layers[count]
            kind, at = _skip_tags(data, at, end, kind)
            at = _ip(data, at, end, limit, kind, row, layer)
            if at < 0:
                if kind > LLC and kind not in LINK_CONTROL:
                    unparsed += 1
                elif depth == 0:
                    not_ip += 1
                break
            if depth:
                layers[count - 1]["role"] = WRAPPER
            count += 1
            row["time"], layer["role"] = times[number], PLAIN
            end = min(end, at + signed(row["payload"]))  # without padding
            if not _transport(data, at, end, row, layer):
                unparsed += 1
                break
            if row["direction"] != NO_TUNNEL or row["fragment"] == LATER_FRAGMENT:
                break  # what a subscriber wraps is never opened
            inner = rows[count]
            inner["direction"], inner["qfi"] = NO_TUNNEL, -1
            kind, limit = NOT_A_TUNNEL, NO_LIMIT  # a mirror may cut what it carries
            if row["proto"] == GRE:
                kind, at = _gre(data, at, end)
            elif row["proto"] == UDP:
                at += 8
                port = signed(row["dport"])
                on_gtpu_port = gtpu_ports[port] or gtpu_ports[row["sport"]]
                if at + 4 > end and row["payload"] >= 4 and (on_gtpu_port or port in MIRROR_PORTS):
                    kind = UNKNOWN
                elif on_gtpu_port and _word(data, at, end) & 0xF0FF == 0x3000 | G_PDU:
                    sent = NO_LIMIT if row["fragment"] else at + signed(row["payload"])
                    kind, at, limit = _gtpu(data, at, end, row, inner)
                    limit = min(limit, sent)
                else:
                    kind, at = _udp_mirror(data, at, end, port)
                    if kind == NOT_A_TUNNEL and PFCP_PORT in (port, signed(row["sport"])):
                        pfcp[datagrams, 0], pfcp[datagrams, 1], pfcp[datagrams, 2] = count - 1, at, end
                        datagrams += 1
            if kind == NOT_A_TUNNEL:
                break
            layer["role"] = TUNNEL
    return count, unparsed, not_ip, datagrams
