"""Addresses as two 64-bit words. IPv4 is mapped into IPv6, so both spellings of a host are one host."""

import ipaddress
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_shared.compiled import compiled, in_place, signed

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Words = NDArray[np.uint64]

MAPPED = np.uint64(0xFFFF << 32)
NOT_IP = np.uint64(
    0x01F1_5F15_F15F_15F1
)  # a name or a MAC address is hashed into this /64, which is reserved
_ZERO, _DOT, _COLON, _A = b"0.:a"


def to_words(addresses: pa.StringArray) -> Words:
    """A blank is two zeros."""
    _, offsets, text = addresses.buffers()
    starts = np.frombuffer(offsets, np.int32, len(addresses) + 1, 4 * addresses.offset)
    letters = np.frombuffer(text or b"", np.uint8)[starts[0] : starts[-1]]
    return _to_words(letters.copy(), starts - starts[0])


def from_words(high: int, low: int) -> Address | None:
    if high == NOT_IP or not high | low:
        return None
    address = ipaddress.IPv6Address(high << 64 | low)
    return address.ipv4_mapped or address


def common_network(hosts: Sequence[Address]) -> str:
    """The smallest subnet, of at least 256 addresses, that holds all of these; "" if there is none."""
    if len({host.version for host in hosts}) != 1:
        return ""
    host_bits = max(8, (min(map(int, hosts)) ^ max(map(int, hosts))).bit_length())
    return str(ipaddress.ip_network((hosts[0], hosts[0].max_prefixlen - host_bits), strict=False))


@compiled
def _to_words(text: Any, starts: Any) -> Words:
    words, groups = np.zeros((len(starts) - 1, 2), np.uint64), np.zeros(10, np.uint64)
    for row in range(len(words)):
        start, end = starts[row], starts[row + 1]
        ipv4 = _ipv4(text, start, end)
        if ipv4 >= 0:
            words[row, 1] = MAPPED | np.uint64(ipv4)
        elif _ipv6(text, start, end, groups):
            for group in range(8):
                words[row, group // 4] = words[row, group // 4] << np.uint64(16) | groups[group]
        elif end > start:
            words[row, 0] = NOT_IP
            for at in range(start, end):
                words[row, 1] = (words[row, 1] ^ np.uint64(text[at])) * np.uint64(0x100000001B3)
    return words


@partial(in_place, checked=False)  # the offsets are Arrow's own
def _ipv4(text: Any, start: int, end: int) -> int:
    whole, part, dots = 0, -1, 0
    for at in range(start, end):
        digit = int(signed(text[at]) - _ZERO)
        if 0 <= digit <= 9 and part <= 255:
            part = 10 * max(part, 0) + digit
        elif text[at] == _DOT and 0 <= part <= 255:
            whole, part, dots = whole << 8 | part, -1, dots + 1
        else:
            return -1
    return whole << 8 | part if dots == 3 and 0 <= part <= 255 else -1


@in_place
def _ipv6(text: Any, start: int, end: int, groups: Any) -> bool:
    count, gap, value, digits = 0, -1, 0, 0
    for at in range(start, end + 1):
        letter = signed(text[at]) if at < end else _COLON
        if count > 8:
            return False
        if letter == _DOT:
            ipv4 = _ipv4(text, at - digits, end)
            if ipv4 < 0:
                return False
            groups[count], groups[count + 1], count = ipv4 >> 16, ipv4 & 0xFFFF, count + 2
            break
        if letter != _COLON:
            digit = int(letter - _ZERO if letter < _COLON else (letter | 32) - _A + 10)
            if digits == 4 or digit < (0 if letter < _COLON else 10) or digit > 15:
                return False
            value, digits = 16 * value + digit, digits + 1
        elif digits:
            groups[count], count, value, digits = value, count + 1, 0, 0
        elif start < at < end:
            if gap >= 0:
                return False
            gap = count
    if gap < 0 or count > 7:
        return count == 8
    for group in range(7, gap - 1, -1):
        groups[group] = groups[group - 8 + count] if group - 8 + count >= gap else 0
    return True
