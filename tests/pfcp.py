"""Generated PFCP exchanges, as lists of frames."""

import struct
from ipaddress import ip_address

from tests import packets as p

SMF, UPF = "192.0.2.10", "192.0.2.11"
ALICE, BOB = "001010000000001", "001010000000002"


def element(kind, *parts):
    return struct.pack(">HH", kind, sum(map(len, parts))) + b"".join(parts)


def message(kind, seid, sequence, *elements):
    return struct.pack(">BBHQI", 0x21, kind, 12 + sum(map(len, elements)), seid, sequence << 8) + b"".join(
        elements
    )


def exchange(kind, seid, asked=(), answered=(), cause=1, smf=SMF):
    request = message(kind, 0 if kind == 50 else seid, seid, *asked)
    response = message(kind + 1, 7, seid, element(19, bytes([cause])), *answered)
    return [
        p.framed(p.ip(smf, UPF, p.UDP, p.udp(40000, 8805, request))),
        p.framed(p.ip(UPF, smf, p.UDP, p.udp(8805, 40000, response))),
    ]


def downlink(teid, gnb, update=False):
    outer = element(84, b"\1\0", teid.to_bytes(4), ip_address(gnb).packed)
    return element(10 if update else 3, element(108, bytes(4)), element(11 if update else 4, outer))


def establishment(seid, imsi, teid=1, address=p.SUBSCRIBER, padding=0, **options):
    """The UPF chooses the TEID. The subscriber comes last, after any padding."""
    rule, handset = element(56, b"\0\1"), ip_address(address)
    detection = element(
        2, element(21, b"\5"), element(93, b"\2" if handset.version == 4 else b"\1", handset.packed)
    )
    user = (
        b"\1\x08" + bytes.fromhex((imsi + "f")[::-1])[::-1]
        if imsi.isdigit()
        else bytes([16, len(imsi)]) + imsi.encode()
    )
    asked = [
        element(57, b"\2", (7).to_bytes(8), bytes(4)),
        element(1, rule, detection),
        downlink(teid, p.STATION),
    ]
    asked += [element(999, bytes(padding)), element(159, b"\3iot\7example"), element(141, user)]
    chosen = element(8, rule, element(21, b"\1", teid.to_bytes(4), ip_address(p.CORE).packed))
    return exchange(50, seid, asked, [element(57, b"\2", seid.to_bytes(8), bytes(4)), chosen], **options)


def handover(seid, teid, gnb):
    return exchange(52, seid, [downlink(teid, gnb, update=True)])


def deletion(seid, **options):
    return exchange(54, seid, **options)
