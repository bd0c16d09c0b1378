import struct
from ipaddress import ip_address

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl5g_shared.meter import packets as m
from fl5g_shared.meter.parser import Parser
from tests import packets as p
from tests.shared.meter import wrappings as w
from tests.shared.meter.wrappings import (
    BYSTANDER,
    MADE_UP,
    TO_CORE,
    WRAPPINGS,
    from_core,
    made_up,
    n3,
    parse,
    syn,
)

SEGMENT = p.ip(p.SUBSCRIBER, p.SERVER, p.TCP, p.tcp(40000, 443, p.ACK, bytes(range(250)) * 5, 2**32 - 5))
QUESTION = p.ip("2001:db8:45::7", "2001:db8::9", p.UDP, p.udp(40000, 53, b"a longer question"))
OWN_FIELDS = [name for name in m.PACKET.names if name not in ("time", "qfi", "direction", "teid")][:-4]


def own(packets):
    return packets[OWN_FIELDS].tolist()


def low(address):
    return 0xFFFF << 32 | int(ip_address(address))


def test_the_fields_of_a_packet():
    options = b"\x02\x04\x05\xb4\x01\x03\x03\x07"
    segment = struct.pack(">HHIIBBHHH", 40000, 443, 2**31 + 1, 2**31 + 2, 0x70, 0x12, 64240, 0, 0) + options
    packet = p.ip(p.SUBSCRIBER, p.SERVER, p.TCP, segment + b"abc", identification=50000, options=b"\1" * 4)
    (found,) = parse([p.framed(packet[:1] + b"\xb8" + packet[2:])])
    assert dict(zip(OWN_FIELDS, own(found), strict=True)) == {
        **{"src_high": 0, "src_low": low(p.SUBSCRIBER), "dst_high": 0, "dst_low": low(p.SERVER)},
        **{"size": 69, "payload": 3, "seq": 2**31 + 1, "ack": 2**31 + 2, "sport": 40000, "dport": 443},
        **{"window": 64240, "ip_id": 50000, "proto": 6, "ttl": 64, "tos": 0xB8, "tcp_flags": 0x12},
        **{"window_scale": 7, "fragment": 0},
    }
    assert (found["time"], found["direction"]) == (p.EPOCH * 10**6, m.NO_TUNNEL)


def test_ipv6_options_and_icmp():
    ping = b"\x80\x00\x00\x00\xab\xcd\x00\x01" + bytes(10)
    (found,) = parse([p.framed(p.ip("fe80::1", "ff02::2", 0, bytes([58, 0, *[0] * 6]) + ping))])
    fields = ["src_high", "src_low", "dst_high", "proto", "sport", "seq", "size", "payload"]
    assert found[fields].tolist() == (0xFE80 << 48, 1, 0xFF02 << 48, 58, 128, 0xABCD0001, 80, 10)


def test_the_port_that_is_unreachable_and_the_spi():
    refusal = p.ip(
        p.SERVER, p.CORE, 1, b"\3\3" + bytes(6) + p.ip(p.CORE, p.SERVER, p.UDP, p.udp(9, 161, b""))
    )
    found = parse([p.framed(refusal), p.framed(p.ip(p.SERVER, p.CORE, 50, b"\xf0\0\0\1" + bytes(20)))])
    assert (found["ack"][0], found["seq"][1]) == (161, 0xF0000001)


@pytest.mark.parametrize("form", WRAPPINGS)
def test_a_packet_is_the_same_in_each_wrapping(form):
    found = parse(WRAPPINGS[form](SEGMENT) + WRAPPINGS[form](QUESTION))
    assert own(found) == own(parse([p.framed(SEGMENT), p.framed(QUESTION)]))
    assert found["size"].tolist() == [14 + len(SEGMENT), 14 + len(QUESTION)]
    assert set(found["direction"] != m.NO_TUNNEL) == {"GTP-U" in form}


@pytest.mark.parametrize("link", [p.COOKED, p.COOKED_2, p.RAW, p.LOOPBACK])
def test_a_packet_is_the_same_on_each_link(link):
    found = parse([p.framed(packet, link) for packet in (w.gtpu(SEGMENT)[14:], QUESTION)], link=link)
    assert own(found) == own(parse([p.framed(SEGMENT), p.framed(QUESTION)]))


@pytest.mark.parametrize(
    ("extensions", "qfi", "direction"),
    [([b"\1\x10\x09"], 9, m.UPLINK), ([b"\1\x00\xc5"], 5, m.DOWNLINK), ([], -1, m.UNKNOWN_DIRECTION)],
)
def test_a_packet_carries_its_tunnel(extensions, qfi, direction):
    (found,) = parse([w.vxlan(w.gtpu(SEGMENT, extensions=extensions))])
    fields = ["outer_src_low", "outer_dst_low", "teid", "qfi", "direction"]
    assert found[fields].tolist() == (low(p.STATION), low(p.CORE), 1, qfi, direction)


@pytest.mark.parametrize("form", ["GTP-U", "VXLAN", "ERSPAN II", "Geneve", "TZSP", "GRE"])
def test_what_a_subscriber_wraps_is_not_opened(form):
    (frame,) = WRAPPINGS[form](SEGMENT)
    (found,) = parse([w.gtpu(frame[14:])])
    assert (found["size"], found["direction"]) == (len(frame), m.UPLINK)
    assert found["dst_low"] == low(p.CORE if form == "GTP-U" else w.COLLECTOR)


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (w.gtpu(SEGMENT), {"open_gtpu": False}),
        (w.gtpu(SEGMENT, port=w.OTHER_PORT), {}),
        (w.gtpu(bytes(4), extensions=(), flags=0x32, kind=1), {}),
        (w.gtpu(SEGMENT, flags=0x54), {}),
        (w.gtpu(b"\xff" * 60), {}),
        (w.gtpu(SEGMENT, extensions=[b"\0\0\0\x85\0\0\0"]), {}),
    ],
    ids=["not asked", "other port", "echo", "version 2", "no IP inside", "extension of length 0"],
)
def test_other_packets_of_a_tunnel_count_as_udp(frame, options):
    (found,) = parse([frame], parser=Parser(**options))
    assert found[["dst_low", "proto", "size", "direction"]].tolist() == (low(p.CORE), 17, len(frame), 0)


def test_fragments_of_a_tunnel_packet_count_once_and_others_are_kept():
    first, rest = w.in_fragments(SEGMENT)
    parser = Parser()
    assert own(parse([rest, first])) == own(parse([p.framed(SEGMENT)]))
    assert [len(parse([frame], parser=parser)) for frame in (first, rest)] == [1, 0]
    others = [p.framed(piece) for piece in p.fragments(p.STATION, p.CORE, p.udp(53, 9, bytes(99)), 48, 65535)]
    assert parse([first, *others])["fragment"].tolist() == [0, m.FIRST_FRAGMENT, m.LATER_FRAGMENT]


def test_one_tunnel_packet_does_not_hide_a_flood_of_fragments():
    first, rest = w.in_fragments(SEGMENT)
    assert len(parse([first, *(rest[:-2] + number.to_bytes(2) for number in range(1000))])) > 990


@pytest.mark.parametrize(("form", "snap"), [("plain", 68), ("QinQ", 68), ("VXLAN", 104), ("GTP-U", 96)])
def test_a_short_snap_length_changes_nothing(form, snap):
    assert own(parse(WRAPPINGS[form](SEGMENT), snap=snap)) == own(parse([p.framed(SEGMENT)]))


def test_a_packet_cannot_claim_more_bytes_than_were_sent():
    liar = SEGMENT[:2] + b"\xff\xff" + SEGMENT[4:]
    for frame in p.framed(liar), w.gtpu(liar), p.framed(SEGMENT[:2] + b"\0\0" + SEGMENT[4:]):
        assert parse([frame])["size"].tolist() == [14 + len(SEGMENT)]


def test_what_cannot_be_read_is_counted():
    parser = Parser()
    arp, unknown = (b"\xff" * 12 + kind + bytes(28) for kind in (b"\x08\x06", b"\x12\x34"))
    assert len(parse([arp, unknown, b"", p.framed(SEGMENT)[:30]], parser=parser)) == 0
    assert len(parse([p.framed(SEGMENT)], parser=parser, link=147)) == 0
    assert parse([w.gtpu(SEGMENT)], parser=parser, snap=68)["dport"].tolist() == [2152]
    assert parser.counters().items() >= {"packets": 6, "unparsed": 5, "not_ip": 1}.items()


def test_a_copy_counts_once_though_it_was_routed():
    parser = Parser()
    routed = SEGMENT[:8] + b"\x3f" + SEGMENT[9:]
    assert [len(parse([p.framed(packet)], parser=parser)) for packet in (SEGMENT, routed)] == [1, 0]
    assert parser.counters()["duplicates"] == 1


@pytest.mark.parametrize("gap", [0, 1e-5, 0.005, 0.02])
@pytest.mark.parametrize("sources", [1, 100])
def test_a_flood_of_identical_packets_counts(gap, sources):
    frames = [p.framed(syn(1 + number % sources, p.SERVER)) for number in range(5000)]
    assert len(parse(frames, np.arange(5000) * gap)) >= 5000 - sources


def test_identical_packets_count_once_each_where_everything_is_mirrored_twice():
    sent = [*p.scan(50), *[SEGMENT] * 1000]
    assert len(parse([p.framed(packet) for packet in sent for _ in range(2)])) == len(sent)


def test_retransmissions_count():
    assert len(parse([p.framed(SEGMENT)] * 4, [0, 0.2, 0.6, 1.4])) == 4
    fast = [p.ip(p.SUBSCRIBER, p.SERVER, p.TCP, SEGMENT[20:], identification=number) for number in (1, 2)]
    assert len(parse([p.framed(packet) for packet in fast], [0, 0])) == 2


def times_of(times, size=1000):
    frames, parser = [p.framed(packet) for packet in p.scan(len(times))], Parser()
    parts = [
        parse(frames[at : at + size], times[at : at + size], parser=parser)
        for at in range(0, len(times), size)
    ]
    return np.concatenate(parts)["time"] / 1e6 - p.EPOCH


@pytest.mark.parametrize("error", [3600, -3600, -p.EPOCH, 1e12, -1e12])
@pytest.mark.parametrize("places", [[5], [49], [50], [99], [20, 21, 22]], ids=str)
def test_a_wild_time_is_corrected(error, places):
    right = np.arange(100) / 100
    wrong = right.copy()
    wrong[places] += error
    assert times_of(wrong, size=50) == pytest.approx(right, abs=0.031)


def test_a_wild_first_time_is_corrected():
    assert times_of([3600, 0, 0.1, 0.2]) == pytest.approx([0, 0, 0.1, 0.2], abs=1e-5)


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    "times",
    [
        [0, 3600],
        np.arange(50) * 4000.0,
        [*range(40), *range(10**8, 10**8 + 40)],
        [*range(9000, 9040), *range(40)],
    ],
    ids=["two", "sparse", "years", "joined out of order"],
)
def test_real_gaps_are_kept(times, size):
    assert times_of(times, size).tolist() == list(times)


@pytest.mark.parametrize("form", TO_CORE)
@pytest.mark.parametrize("case", MADE_UP)
def test_a_flood_of_made_up_tunnel_packets_counts_against_its_receiver(case, form):
    found = parse(*made_up(case, form, 3000))
    assert (found["dst_low"] == low(p.CORE)).sum() > 2400
    assert ((found["dst_low"] == low(BYSTANDER)) | (found["src_low"] == low(BYSTANDER))).sum() < 20


def test_a_real_tunnel_stays_open_during_such_a_flood():
    frames, times = made_up("spoofed outside", "GTP-U", 1000)
    frames[::10] = [w.gtpu(packet) for packet in p.scan(100)]
    assert (parse(frames, times)["dst_low"] == low(p.SERVER)).sum() == 100


def test_a_spoofed_flood_stays_closed_when_it_is_mirrored_twice():
    frames, _ = made_up("spoofed outside", "GTP-U", 1000)
    assert (parse([frame for frame in frames for _ in range(2)])["dst_low"] == low(BYSTANDER)).sum() < 20


@pytest.mark.parametrize("answered", [False, True])
def test_a_link_with_many_stations_is_opened_from_its_first_packet(answered):
    frames = []
    for number in range(2000):
        station, subscriber, server = 0x0A000000 + number % 500, 0x0A2D0000 + number, 0x08080800 + number % 50
        frames.append(w.gtpu(p.ip(subscriber, server, p.UDP, p.udp(number, 443, b"")), station))
        if answered:
            frames.append(w.gtpu(p.ip(server, subscriber, p.UDP, p.udp(443, number, b"")), p.CORE, station))
    found = parse(frames, np.arange(len(frames)) / 10**5)
    assert (found["direction"] != m.NO_TUNNEL).sum() == len(frames)


SECOND_STATION = "192.0.2.3"
REAL = {
    "one direction": ([], w.gtpu),
    "both directions": (n3(), w.gtpu),
    "signalling only": (from_core(p.UDP, p.udp(8805, 8805, b"")) + from_core(132, bytes(12)), w.gtpu),
    "a station known by its signalling": (
        [*n3(), p.framed(p.ip(SECOND_STATION, "192.0.2.9", 132, bytes(12)))],
        lambda packet: w.gtpu(packet, SECOND_STATION),
    ),
    "one direction, in a mirror to a busy host": (
        from_core(p.TCP, p.tcp(22, 50000, p.ACK))
        + [
            w.vxlan(
                w.gtpu(p.ip(p.SUBSCRIBER, p.SERVER, p.TCP, p.tcp(9, 9, flags, sequence=at)), dst="192.0.2.9"),
                dst=p.CORE,
            )
            for at, flags in enumerate([p.SYN, p.SYN, p.ACK, p.ACK])
        ],
        lambda packet: w.vxlan(w.gtpu(packet, dst="192.0.2.9"), dst=p.CORE),
    ),
}


@pytest.mark.parametrize("case", REAL)
def test_a_subscribers_spoofed_flood_is_opened(case):
    before, wrap = REAL[case]
    times = [0] * len(before) + list(2 + np.arange(2000) / 20000)
    found = parse(before + [wrap(packet) for packet in p.spoofed(2000)], times)
    assert found["dst_low"][-2000:].tolist() == [low(p.SERVER)] * 2000


SAMPLES = [frame for wrap in WRAPPINGS.values() for frame in wrap(SEGMENT)[:1] + wrap(QUESTION)]


@st.composite
def damaged(draw):
    frame = bytearray(draw(st.sampled_from(SAMPLES))[:256])
    for at, byte in draw(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 255)), max_size=6)):
        frame[at % len(frame)] = byte
    return bytes(frame[: draw(st.integers(0, 300))])


@given(st.lists(damaged() | st.binary(max_size=80), max_size=30), st.sampled_from([0, 1, 101, 113, 276]))
def test_any_bytes_give_at_most_one_packet_for_a_frame(frames, link):
    found = parse(frames, link=link)
    assert len(found) <= len(frames)
    assert ((found["payload"] < found["size"]) & (found["size"] >= 34) & (found["size"] < 2**17)).all()


@given(damaged(), st.binary(min_size=1, max_size=64))
def test_no_byte_outside_a_frame_is_read(frame, noise):
    alone = w.batch([frame])
    among = m.Frames(np.frombuffer(noise + frame + noise * 64, np.uint8), alone.frames.copy())
    among.frames["start"] = len(noise)
    assert Parser().parse(among).tolist() == Parser().parse(alone).tolist()


@pytest.mark.parametrize("form", WRAPPINGS)
def test_a_frame_cut_anywhere_is_right_or_counted(form):
    frame = WRAPPINGS[form](QUESTION)[0]
    parser, whole = Parser([2152, w.OTHER_PORT]), parse([frame])[["dst_low", "dport", "size"]].tolist()
    for snap in range(len(frame)):
        before = parser.counters()["unparsed"]
        found = parse([frame], [2 * snap], parser=parser, snap=snap)[["dst_low", "dport", "size"]].tolist()
        assert found == whole or parser.counters()["unparsed"] == before + 1, snap
