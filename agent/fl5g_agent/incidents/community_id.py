"""Version 1 of the Community ID, the hash by which Zeek, Suricata and others name a flow."""

import base64
import hashlib
import struct
from ipaddress import ip_address

from fl5g_shared.flows.schema import Proto

_NUMBERS = {Proto.TCP: 6, Proto.UDP: 17, Proto.SCTP: 132}
SEED = 0


def community_id(proto: Proto, source: str, sport: float, destination: str, dport: float) -> str:
    """Empty for a flow without IP addresses and ports."""
    if proto not in _NUMBERS or not (0 <= sport < 1 << 16 and 0 <= dport < 1 << 16):
        return ""
    try:
        ends = (ip_address(source).packed, int(sport)), (ip_address(destination).packed, int(dport))
    except ValueError:
        return ""
    (low, low_port), (high, high_port) = sorted(ends)
    key = struct.pack(">H", SEED) + low + high + struct.pack(">BxHH", _NUMBERS[proto], low_port, high_port)
    return "1:" + base64.b64encode(hashlib.sha1(key, usedforsecurity=False).digest()).decode()
