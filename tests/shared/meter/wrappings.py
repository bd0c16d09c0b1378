"""Generated packets in each wrapping that the meter opens, and a way to hand them to the parser."""

import random
import struct
from itertools import count

import numpy as np

from fl5g_shared.meter.packets import FRAME, Frames
from fl5g_shared.meter.parser import Parser
from tests import packets as p

GRE = 47
SWITCH, COLLECTOR = "203.0.113.1", "203.0.113.2"
ENDS_V6 = "2001:db8::1", "2001:db8::2"
OTHER_PORT = 3386
_identifications = count()


def over_udp(port, payload, src=SWITCH, dst=COLLECTOR, sport=50000):
    return p.framed(p.ip(src, dst, p.UDP, p.udp(sport, port, payload)))


def over_gre(flags, kind, payload, src=SWITCH, dst=COLLECTOR):
    fields = bytes(4 * (flags & 0xB000).bit_count())
    return p.framed(p.ip(src, dst, GRE, struct.pack(">HH", flags, kind) + fields + payload))


def labelled(payload):
    return p.framed(b"\x45")[:12] + b"\x88\x47" + struct.pack(">II", 16 << 12, 17 << 12 | 0x100) + payload


def vxlan(frame, **ends):
    return over_udp(4789, b"\x08\0\0\0\0\0\x2a\0" + frame, **ends)


def erspan(frame, **ends):
    return over_gre(0x1000, 0x88BE, b"\x10" + bytes(7) + frame, **ends)


def gtpu(payload, src=p.STATION, dst=p.CORE, port=2152, **options):
    return p.framed(p.ip(src, dst, p.UDP, p.udp(port, port, p.gtp(payload, **options))))


def in_fragments(packet, ends=(p.STATION, p.CORE)):
    datagram = p.udp(2152, 2152, p.gtp(packet))
    cut = (len(datagram) - 1) // 8 * 8
    return [p.framed(piece) for piece in p.fragments(*ends, datagram, cut, next(_identifications) % 2**16)]


def _typed(packet):
    return p.framed(packet)[12:14]


# From an IP packet to the frames that carry it.
WRAPPINGS = {
    "plain": lambda ip: [p.framed(ip)],
    "padded": lambda ip: [p.framed(ip) + b"\xff" * 10],
    "VLAN": lambda ip: [p.framed(ip, vlans=[0x8100])],
    "QinQ": lambda ip: [p.framed(ip, vlans=[0x88A8, 0x8100])],
    "MPLS": lambda ip: [labelled(ip)],
    "MPLS pseudowire": lambda ip: [labelled(bytes(4) + p.framed(ip))],
    "GRE": lambda ip: [over_gre(0, int.from_bytes(_typed(ip)), ip)],
    "GRE with Ethernet and every field": lambda ip: [over_gre(0xB000, 0x6558, p.framed(ip))],
    "ERSPAN I": lambda ip: [over_gre(0, 0x88BE, p.framed(ip))],
    "ERSPAN II": lambda ip: [erspan(p.framed(ip))],
    "ERSPAN III": lambda ip: [
        over_gre(0x1000, 0x22EB, b"\x20" + bytes(10) + b"\1" + bytes(8) + p.framed(ip))
    ],
    "VXLAN": lambda ip: [vxlan(p.framed(ip))],
    "Geneve": lambda ip: [over_udp(6081, b"\x02\0\x65\x58" + bytes(12) + p.framed(ip))],
    "TZSP": lambda ip: [over_udp(37008, b"\1\0\0\1" + b"\0\x0a\x01\x01" + b"\1" + p.framed(ip))],
    "GTP-U": lambda ip: [gtpu(ip)],
    "GTP-U without options": lambda ip: [gtpu(ip, flags=0x30)],
    "GTP-U with three extensions": lambda ip: [
        gtpu(ip, extensions=(p.PDU_SESSION, b"\2" + b"\xf0" * 6, p.PDU_SESSION))
    ],
    "GTP-U over IPv6": lambda ip: [gtpu(ip, *ENDS_V6)],
    "GTP-U on another port": lambda ip: [gtpu(ip, port=OTHER_PORT)],
    "GTP-U with Ethernet": lambda ip: [gtpu(p.framed(ip, vlans=[0x8100]))],
    "GTP-U with a MAC address that begins as IP": lambda ip: [gtpu(b"\x44" + p.framed(ip)[1:])],
    "GTP-U in fragments": lambda ip: in_fragments(ip),
    "GTP-U in IPv6 fragments": lambda ip: in_fragments(ip, ENDS_V6),
    "GTP-U in MPLS in ERSPAN": lambda ip: [erspan(labelled(gtpu(ip)[14:]))],
    "GTP-U in fragments in VXLAN": lambda ip: [vxlan(frame) for frame in in_fragments(ip)],
    "GTP-U in VXLAN in ERSPAN": lambda ip: [erspan(vxlan(gtpu(ip), src="10.0.0.1", dst="10.0.0.2"))],
    "mirrored twice": lambda ip: [p.framed(ip), p.framed(ip, vlans=[0x8100])],
    "GTP-U mirrored twice": lambda ip: [gtpu(ip)] * 2,
}


def batch(frames, times=None, link=p.ETHERNET, snap=2**16):
    """By default a millisecond apart. Times are seconds after the epoch of the generated captures."""
    index = np.zeros(len(frames), FRAME)
    seconds = np.arange(len(frames)) / 1000 if times is None else np.array(times, float)
    index["time"], index["link"] = p.EPOCH * 10**6 + np.round(seconds * 1e6), link
    index["length"] = [len(frame) for frame in frames]
    index["captured"] = np.minimum(index["length"], snap)
    index["start"] = np.cumsum(index["captured"]) - index["captured"]
    return Frames(np.frombuffer(b"".join(frame[:snap] for frame in frames), np.uint8), index)


def parse(frames, *args, parser=None, **options):
    return (parser or Parser((2152, OTHER_PORT))).parse(batch(frames, *args, **options)).copy()


def syn(src, dst, sport=40000):
    return p.ip(src, dst, p.TCP, p.tcp(sport, 80, p.SYN))


def conversation(wrap, back):
    answer = p.ip(p.SERVER, p.SUBSCRIBER, p.TCP, p.tcp(80, 40000, p.SYN | p.ACK))
    return [
        wrap(syn(p.SUBSCRIBER, p.SERVER)),
        back(answer),
        wrap(p.ip(p.SUBSCRIBER, p.SERVER, p.TCP, p.tcp(40000, 80, p.ACK))),
        back(answer[:-1] + b"\1"),
    ]


def n3():
    return conversation(gtpu, lambda packet: gtpu(packet, p.CORE, p.STATION))


def from_core(protocol, payload):
    return [p.framed(p.ip(p.CORE, p.STATION, protocol, payload))]


TO_CORE = {
    "GTP-U": lambda packet, src, sport: over_udp(2152, p.gtp(packet), src, p.CORE, sport),
    "VXLAN": lambda packet, src, sport: vxlan(p.framed(packet), src=src, dst=p.CORE, sport=sport),
    "ERSPAN in a mirror": lambda packet, src, _: vxlan(erspan(p.framed(packet), src=src, dst=p.CORE)),
}
ATTACKER, BYSTANDER = "100.64.0.66", "198.51.100.77"
# What the link carried before, and then each packet's outer source, inner source and inner destination.
MADE_UP = {
    "random inside": ([], lambda any_: (ATTACKER, any_(), any_())),
    "random through a real tunnel": (n3(), lambda any_: (p.STATION, any_(), any_())),
    "spoofed outside": ([], lambda any_: (any_(), p.SUBSCRIBER, BYSTANDER)),
    "to a server": (from_core(p.TCP, p.tcp(443, 50000, p.ACK)), lambda any_: (ATTACKER, any_(), BYSTANDER)),
    "to a closed port": (from_core(1, b"\3\3" + bytes(6)), lambda any_: (ATTACKER, BYSTANDER, any_())),
    "to a working core": (n3(), lambda any_: (ATTACKER, any_(), BYSTANDER)),
}


def made_up(case, form, count):
    chance = random.Random(1)
    frames = []
    for number in range(count):
        outer, src, dst = MADE_UP[case][1](lambda: chance.randrange(2**24, 223 * 2**24))
        frames.append(TO_CORE[form](syn(src, dst, 1024 + number), outer, 1024 + number))
    before = MADE_UP[case][0]
    return before + frames, [0] * len(before) + list(2 + np.arange(count) / 2000)


def timed_pcap(timed):
    """A capture of frames, given in lists that each have a time in seconds."""
    parts = [p.pcap([])]
    for time, frames in timed:
        moment = divmod(p.EPOCH * 10**6 + round(time * 1e6), 10**6)
        parts += [struct.pack("<4I", *moment, len(frame), len(frame)) + frame for frame in frames]
    return b"".join(parts)
