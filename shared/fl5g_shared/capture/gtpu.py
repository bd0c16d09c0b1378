"""Taking subscribers' packets out of GTP-U (3GPP TS 29.281), inside which Argus cannot see."""

from dataclasses import dataclass

import numpy as np

from fl5g_shared.capture.packets import IPV4, IPV6, Mask, Numbers, Packets, Payloads

GTPU_PORT = 2152
VERSION_1_GTP, G_PDU = 0x30, 255
HAS_OPTIONAL_FIELDS, HAS_EXTENSION = 0x07, 0x04
UDP, IPV6_FRAGMENT = 17, 44
IPV6_OPTIONS = (0, 43, 60)  # hop by hop, routing, destination
VLAN_TAGS = (0x8100, 0x88A8, 0x9100)
UDP_HEADER, GTP_HEADER, IPV4_HEADER, IPV6_HEADER = 8, 8, 20, 40
MAX_CHAIN = 16  # of tags or extension headers; a packet with more is passed on as it is
REMEMBERED_DATAGRAMS = 4096

_HASH = np.full(32, 0x100000001B3, np.int64).cumprod()  # a weight for each byte of two IPv6 addresses


@dataclass(frozen=True)
class _Outer:
    """Each packet's outer IP header."""

    start: Numbers
    end: Numbers
    is_v6: Mask
    carries_udp: Mask
    first_fragment: Mask
    later_fragment: Mask
    identification: Numbers


class Stripper:
    """Replaces each tunnel packet by the one that it carries, one layer deep, and leaves the others alone.

    Where a tunnel packet was fragmented, its first fragment holds all the headers and the whole length, so
    that one stands for the packet and the rest are dropped. Other traffic's fragments are kept.
    """

    def __init__(self) -> None:
        self.stripped = 0
        self._fragmented: Numbers = np.empty(0, np.int64)

    def strip(self, packets: Packets) -> Payloads:
        plain = packets.payloads()
        outer = _outer_header(packets, plain)
        tunnelled, start, length = _inner_packet(packets, outer)
        self.stripped += int(tunnelled.sum())
        return Payloads(
            np.where(tunnelled, packets.ip_ethertype(start), plain.ethertype),
            np.where(tunnelled, start, plain.start),
            np.where(tunnelled, length, plain.length),
            plain.wanted & ~self._remainders(packets, outer, tunnelled),
        )

    def _remainders(self, packets: Packets, outer: _Outer, tunnelled: Mask) -> Mask:
        """Marks the later fragments of tunnel packets."""
        begun = _datagrams(packets, outer, tunnelled & outer.first_fragment)
        self._fragmented = np.concatenate([self._fragmented[-REMEMBERED_DATAGRAMS:], begun])
        later = outer.carries_udp & outer.later_fragment
        if later.any():
            later[later] = np.isin(_datagrams(packets, outer, later), self._fragmented)
        return later


def _outer_header(packets: Packets, plain: Payloads) -> _Outer:
    ethertype, start = plain.ethertype, plain.start
    for _ in range(MAX_CHAIN):
        if not (tagged := np.isin(ethertype, VLAN_TAGS)).any():
            break
        ethertype = np.where(tagged, packets.word(start + 2), ethertype)
        start = start + 4 * tagged

    is_v4, is_v6 = ethertype == IPV4, ethertype == IPV6
    protocol = packets.byte(start + np.where(is_v6, 6, 9))
    end = start + np.where(is_v6, IPV6_HEADER, 4 * (packets.byte(start) & 0xF))
    fragment, identification = packets.word(start + 6) * is_v4, packets.word(start + 4)
    offset, more = fragment & 0x1FFF, fragment & 0x2000
    for _ in range(MAX_CHAIN):
        split = is_v6 & (protocol == IPV6_FRAGMENT) & (offset == 0)
        options = is_v6 & np.isin(protocol, IPV6_OPTIONS) & (offset == 0)
        if not (split | options).any():
            break
        fragment = packets.word(end + 2)
        offset, more = np.where(split, fragment >> 3, offset), np.where(split, fragment & 1, more)
        identification = np.where(split, packets.word(end + 4) << 16 | packets.word(end + 6), identification)
        protocol = np.where(split | options, packets.byte(end), protocol)
        end = end + 8 * split + 8 * (packets.byte(end + 1) + 1) * options
    carries_udp = (is_v4 | is_v6) & (protocol == UDP) & (end <= packets.end)
    return _Outer(start, end, is_v6, carries_udp, (offset == 0) & (more > 0), offset > 0, identification)


def _inner_packet(packets: Packets, outer: _Outer) -> tuple[Mask, Numbers, Numbers]:
    """Which packets carry an IP packet in GTP-U, where it starts, and how long it is."""
    udp, gtp = outer.end, outer.end + UDP_HEADER
    flags = packets.byte(gtp)
    tunnelled = (
        (outer.carries_udp & ~outer.later_fragment)
        & ((packets.word(udp) == GTPU_PORT) | (packets.word(udp + 2) == GTPU_PORT))
        & ((flags & 0xF0 == VERSION_1_GTP) & (packets.byte(gtp + 1) == G_PDU))
    )
    start = gtp + GTP_HEADER + 4 * (flags & HAS_OPTIONAL_FIELDS > 0)
    extended = tunnelled & (flags & HAS_EXTENSION > 0) & (packets.byte(start - 1) > 0)
    for _ in range(MAX_CHAIN):  # each extension begins with its length and ends with the next one's type
        if not extended.any():
            break
        start = start + 4 * packets.byte(start) * extended
        extended &= packets.byte(start - 1) > 0
    length = gtp + GTP_HEADER + packets.word(gtp + 2) - start
    whole_header = (length >= IPV4_HEADER) & (start + IPV4_HEADER <= packets.end)
    return tunnelled & ~extended & whole_header & (packets.ip_ethertype(start) > 0), start, length


def _datagrams(packets: Packets, outer: _Outer, rows: Mask) -> Numbers:
    """A hash of what the fragments of one datagram share: both addresses and the identification."""
    is_v6, start = outer.is_v6[rows, None], outer.start[rows, None]
    place = np.arange(len(_HASH))
    addresses = packets.byte(start + np.where(is_v6, 8, 12) + place) * (place < np.where(is_v6, 32, 8))
    hashes: Numbers = addresses @ _HASH + outer.identification[rows]
    return hashes
