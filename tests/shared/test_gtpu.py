import io
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl5g_shared.capture import libpcap
from fl5g_shared.capture.gtpu import Stripper
from fl5g_shared.capture.packets import KEPT_BYTES
from tests import packets as p

INNER = p.ip(p.SUBSCRIBER, p.SERVER, p.TCP, p.tcp(40000, 443, p.ACK, bytes(range(250)) * 5))
INNER_V6 = p.ip("2001:db8:45::7", "2001:db8::9", p.UDP, p.udp(40000, 53, b"question"))
TUNNEL = p.udp(2152, 2152, p.gtp(INNER))
ENDS = {"v4": (p.STATION, p.CORE), "v6": ("2001:db8::1", "2001:db8::2")}

pytestmark = pytest.mark.needs("argus", "ra")


def stripped(*batches, link=p.ETHERNET):
    """For each frame that Argus would get: all that follows its MAC addresses, and its length as sent."""
    stripper, frames = Stripper(), []
    for batch in batches:
        for packets in libpcap.read_packets(io.BytesIO(p.pcap(batch, link))):
            records = io.BytesIO(packets.as_ethernet(stripper.strip(packets)))
            while header := records.read(16):
                captured, length = struct.unpack("=8xII", header)
                frames.append((records.read(captured)[12:], length))
    return frames


def as_kept(frame):
    return frame[12 : 14 + KEPT_BYTES], len(frame)


def outer(datagram, ends="v4", **options):
    return p.ip(*ENDS[ends], p.UDP, datagram, **options)


def with_gtp(*args, **options):
    return p.framed(outer(p.udp(2152, 2152, p.gtp(*args, **options))))


SHAPES = {
    "5G": p.tunnelled(INNER),
    "no optional fields": with_gtp(INNER, flags=0x30),
    "sequence number": with_gtp(INNER, (), flags=0x32),
    "extension type without its flag": with_gtp(INNER, (), flags=0x32).replace(
        b"\0\0\0\0\x45", b"\0\0\0\x85\x45"
    ),
    "three extensions": with_gtp(INNER, (p.PDU_SESSION, b"\x02" + bytes(6), p.PDU_SESSION)),
    "from port 2152": p.framed(outer(p.udp(2152, 50000, p.gtp(INNER)))),
    "to port 2152": p.framed(outer(p.udp(50000, 2152, p.gtp(INNER)))),
    "VLAN": p.framed(outer(TUNNEL), vlans=[0x8100]),
    "two VLANs": p.framed(outer(TUNNEL, "v6"), vlans=[0x88A8, 0x8100]),
    "IPv4 options": p.framed(outer(TUNNEL, options=b"\1" * 8)),
    "outer IPv6": p.framed(outer(TUNNEL, "v6")),
    "IPv6 options": p.framed(p.ip(*ENDS["v6"], 0, bytes([60, 0, *[0] * 6, p.UDP, 1, *[0] * 14]) + TUNNEL)),
    "trailer": p.tunnelled(INNER) + b"FCS!",
}
NOT_TUNNELS = {
    "plain": p.framed(INNER),
    "plain in a VLAN": p.framed(INNER_V6, vlans=[0x8100]),
    "ARP": b"\xff" * 12 + b"\x08\x06" + bytes(28),
    "other port": p.framed(outer(p.udp(2123, 2123, p.gtp(INNER)))),
    "TCP": p.framed(p.ip(p.STATION, p.CORE, p.TCP, TUNNEL)),
    "echo request": with_gtp(bytes(4), (), flags=0x32, kind=1),
    "GTP version 2": with_gtp(INNER, flags=0x54),
    "no IP inside": with_gtp(bytes(60)),
    "extension of length 0": with_gtp(INNER, (b"\0\0\0\x85\0\0\0",)),
    "cut short": p.tunnelled(INNER)[:66],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_tunnel_packet_becomes_the_packet_inside(shape):
    assert stripped([SHAPES[shape]]) == [as_kept(p.framed(INNER))]


@pytest.mark.parametrize("kind", NOT_TUNNELS)
def test_any_other_packet_is_left_alone(kind):
    assert stripped([NOT_TUNNELS[kind]]) == [as_kept(NOT_TUNNELS[kind])]


@pytest.mark.parametrize("link", [p.ETHERNET, p.COOKED, p.COOKED_2, p.RAW, p.LOOPBACK])
def test_sizes_are_those_of_ethernet_on_every_link(link):
    sent = [INNER, INNER_V6, outer(p.udp(2152, 2152, p.gtp(INNER_V6))), outer(TUNNEL, "v6")]
    expected = [as_kept(p.framed(packet)) for packet in (INNER, INNER_V6, INNER_V6, INNER)]
    assert stripped([p.framed(packet, link) for packet in sent], link=link) == expected


def test_only_one_layer_is_stripped():
    assert stripped([p.tunnelled(outer(TUNNEL))]) == [as_kept(p.framed(outer(TUNNEL)))]


@pytest.mark.parametrize("ends", ENDS)
def test_a_fragmented_tunnel_packet_counts_once_and_whole(ends):
    first, rest = map(p.framed, p.fragments(*ENDS[ends], TUNNEL, 1000))
    for batches in [[first, rest]], [[rest, first]], [[first], [rest]]:
        assert stripped(*batches) == [as_kept(p.framed(INNER))]


@pytest.mark.parametrize("ends", ENDS)
def test_other_fragments_are_kept(ends):
    first = p.framed(p.fragments(*ENDS[ends], TUNNEL, 1000)[0])
    answer = p.udp(53, 40000, bytes(1400))
    others = [*p.fragments(*ENDS[ends], answer, 1000, 2), *p.fragments(*ENDS[ends][::-1], answer, 1000, 1)]
    assert stripped([first, *map(p.framed, others)])[1:] == [as_kept(p.framed(other)) for other in others]


@given(
    st.sampled_from(list(SHAPES.values())), st.integers(0, 130), st.binary(max_size=4), st.integers(0, 200)
)
def test_a_damaged_packet_and_its_neighbours_do_not_affect_each_other(frame, at, noise, length):
    damaged = (frame[:at] + noise + frame[at + len(noise) :])[:length]
    good = SHAPES["5G"]
    assert stripped([good, damaged, good]) == stripped([good], [damaged], [good])
