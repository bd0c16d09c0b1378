"""The kernel's ring on real interfaces, each test in a network namespace of its own."""

import fcntl
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest

from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.meter.bpf import SNAP_BYTES
from fl5g_shared.meter.ring import Ring
from tests import packets as p
from tests.private_network import add_cable, ip, private_network

DNS, NTP = (p.ip(p.STATION, p.CORE, p.UDP, p.udp(40000, port, bytes(30))) for port in (53, 123))
MEGABYTE = 1 << 20
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001

pytestmark = pytest.mark.needs("ip")


@pytest.fixture(autouse=True)
def network():
    with private_network():
        yield


def captured(ring, count):
    """The link type, length and bytes of so many frames, and of any that closely follow."""
    found, deadline = [], time.monotonic() + 30
    while len((batch := ring.read(0.05)).frames) or (len(found) < count and time.monotonic() < deadline):
        for frame in batch.frames:
            assert abs(frame["time"] / 1e6 - time.time()) < 60
            content = batch.data[frame["start"] :][: frame["captured"]].tobytes()
            found.append((frame["link"], frame["length"], content))
    return found


def whole(packet, link=p.ETHERNET):
    return link, len(p.framed(packet, link)), p.framed(packet, link)


@pytest.mark.parametrize("only", ["", "udp"])
def test_frames_come_in_order_and_cut_short_through_many_turns_of_the_ring(only):
    frames = [p.framed(p.ip(p.STATION, p.CORE, p.UDP, p.udp(1, 2, bytes(size)))) for size in range(1000)]
    with add_cable() as cable, Ring("n3", True, only, MEGABYTE) as ring:
        for start in list(range(0, 1000, 250)) * 3:
            sent = frames[start : start + 250]
            for frame in sent:
                cable.send(frame)
            assert captured(ring, 250) == [(p.ETHERNET, len(frame), frame[:SNAP_BYTES]) for frame in sent]
        assert ring.newly_dropped() == 0


@pytest.mark.parametrize(
    ("only", "count"), [("udp port 53", 2), ("vlan 100 and udp port 53", 1), ("vlan 7", 0)]
)
def test_a_filter_knows_of_the_vlan_tag_that_the_kernel_takes_off(only, count):
    with add_cable() as cable, Ring("n3", True, only, MEGABYTE) as ring:
        for frame in p.framed(DNS), p.framed(DNS, vlans=[0x8100]), p.framed(NTP, vlans=[0x8100]):
            cable.send(frame)
        assert captured(ring, count) == [whole(DNS)] * count


@pytest.mark.parametrize("interface", ["lo", "any"])
@pytest.mark.parametrize("only", ["", "udp port 9"])
def test_a_packet_on_loopback_comes_once(interface, only):
    with Ring(interface, True, only, MEGABYTE) as ring, socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 9))
        own.sendto(b"hello", own.getsockname())
        [(_, _, content)] = captured(ring, 1)
    assert content.endswith(b"hello")


@pytest.mark.skipif(not Path("/dev/net/tun").exists(), reason="needs tun devices")
@pytest.mark.parametrize("interface", ["ue0", "any"])
def test_a_link_without_a_header_gives_cooked_frames(interface):
    six = p.ip("2001:db8::1", "2001:db8::2", p.UDP, p.udp(40000, 53, b""))
    with Path("/dev/net/tun").open("r+b", buffering=0) as tun:
        fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"ue0", TUN_WITHOUT_HEADER))
        ip("link set ue0 up")
        with Ring(interface, True, "udp port 53", MEGABYTE) as ring:
            for packet in DNS, NTP, six:
                tun.write(packet)
            assert captured(ring, 2) == [whole(DNS, p.COOKED), whole(six, p.COOKED)]


@pytest.mark.parametrize("promiscuous", [False, True])
def test_promiscuous_mode_lasts_as_long_as_the_capture(promiscuous):
    def details():
        return subprocess.check_output(["ip", "-details", "link", "show", "n3"], text=True)

    with add_cable():
        with Ring("n3", promiscuous, "", MEGABYTE):
            assert f"promiscuity {promiscuous:d}" in details()
        assert "promiscuity 0" in details()


def test_a_link_that_goes_down_gives_its_last_frames_and_then_an_error():
    with add_cable() as cable, Ring("n3", True, "", MEGABYTE) as ring:
        cable.send(p.framed(DNS))
        ip("link set n3 down")
        assert len(ring.read(1).frames) == 1
        with pytest.raises(Fl5gError, match="n3: Network is down"):
            captured(ring, 1)
        with pytest.raises(ConfigError, match="n3: Network is down"):
            Ring("n3", True, "", MEGABYTE)
