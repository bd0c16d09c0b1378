"""Generated packets, and capture files of them."""

import struct
from ipaddress import ip_address

ETHERNET, COOKED, COOKED_2, RAW, LOOPBACK = 1, 113, 276, 101, 0
TCP, UDP = 6, 17
SYN, ACK = 0x02, 0x10
STATION, CORE = "192.0.2.1", "192.0.2.2"
SUBSCRIBER, SERVER = "10.45.0.7", "198.51.100.9"
PDU_SESSION = b"\x01\x10\x09"  # the extension header of 5G, without its last byte
EPOCH = 1_700_000_000


def ip(src, dst, protocol, payload, *, identification=1, fragment=0, options=b""):
    src, dst = ip_address(src), ip_address(dst)
    if src.version == 6:
        return struct.pack(">IHBB", 6 << 28, len(payload), protocol, 64) + src.packed + dst.packed + payload
    size = 20 + len(options)
    fields = 0x40 | size // 4, 0, size + len(payload), identification, fragment, 64, protocol, 0
    return struct.pack(">BBHHHBBH", *fields) + src.packed + dst.packed + options + payload


def fragments(src, dst, payload, cut, identification=1):
    """A UDP datagram as two IP packets."""
    pieces = (0, 1, payload[:cut]), (cut, 0, payload[cut:])
    if ":" in src:
        headers = [struct.pack(">BxHI", UDP, at | more, identification) + piece for at, more, piece in pieces]
        return [ip(src, dst, 44, piece) for piece in headers]
    return [
        ip(src, dst, UDP, piece, identification=identification, fragment=more << 13 | at // 8)
        for at, more, piece in pieces
    ]


def udp(sport, dport, payload):
    return struct.pack(">HHHH", sport, dport, 8 + len(payload), 0) + payload


def tcp(sport, dport, flags, payload=b"", sequence=1):
    return struct.pack(">HHIIBBHHH", sport, dport, sequence, 0, 0x50, flags, 1024, 0, 0) + payload


def gtp(inner, extensions=(PDU_SESSION,), flags=0x34, kind=255):
    chain = b"".join(b"\x85" + extension for extension in extensions) + b"\0"
    body = (bytes(3) + chain if flags & 7 else b"") + inner
    return struct.pack(">BBHI", flags, kind, len(body), 1) + body


def framed(packet, link=ETHERNET, vlans=()):
    tags = b"".join(struct.pack(">HH", tag, 100) for tag in vlans)
    typed = tags + (b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd")
    return {
        ETHERNET: b"\2\0\0\0\0\2\2\0\0\0\0\1" + typed,
        COOKED: bytes(14) + typed,
        COOKED_2: typed + bytes(18),
        RAW: b"",
        LOOPBACK: struct.pack("=I", 2),
    }[link] + packet


def tunnelled(inner):
    """A frame as on an N3 link."""
    return framed(ip(STATION, CORE, UDP, udp(2152, 2152, gtp(inner))))


def scan(ports):
    return [ip(SUBSCRIBER, SERVER, TCP, tcp(40000, 1 + port, SYN)) for port in range(ports)]


def spoofed(count):
    """Packets that each have a source of their own, scattered over all addresses."""
    return (
        ip(number * 2654435761 % 2**32, SERVER, TCP, tcp(40000, 80, SYN)) for number in range(1, count + 1)
    )


def pcap(frames, link=ETHERNET, gap=0.001, order="<", per_second=10**6, start=0):
    magic = 0xA1B2C3D4 if per_second == 10**6 else 0xA1B23C4D
    parts = [struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, 65535, link)]
    for number, frame in enumerate(frames):
        seconds, fraction = divmod(round((start + number * gap) * per_second), per_second)
        parts += [struct.pack(f"{order}4I", EPOCH + seconds, fraction, len(frame), len(frame)), frame]
    return b"".join(parts)


def pcapng(frames, gap=0.001):
    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack("<II", kind, len(body) + 12) + body + struct.pack("<I", len(body) + 12)

    parts = [
        block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1)),
        block(1, struct.pack("<HHI", 1, 0, 0)),
    ]
    for number, frame in enumerate(frames):
        moment = divmod(EPOCH * 10**6 + round(number * gap * 10**6), 2**32)
        parts.append(block(6, struct.pack("<5I", 0, *moment, len(frame), len(frame)) + frame))
    return b"".join(parts)
