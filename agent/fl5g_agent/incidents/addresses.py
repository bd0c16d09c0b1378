"""Addresses: as hashes in the stream, and as real addresses once there is something to report."""

import ipaddress
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_agent.incidents.allow import Address

WORD = 8
LONGEST = 48  # an IPv6 address has at most 45 characters
_PADDING = pa.array(["\0" * WORD])
_MIX = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_BROADCAST_SUFFIX = int.from_bytes(b".255", "little")
_FIRST_GROUP, _LAST_GROUP, _IPV6_GROUP = (int.from_bytes(text) for text in (b"224.", b"255.", b"ff"))


class Ends(NamedTuple):
    source: NDArray[np.int32]  # a hash; 0 for a blank
    target: NDArray[np.int32]
    multicast: NDArray[np.bool_]
    maybe_broadcast: NDArray[np.bool_]


def hash_addresses(src: pa.StringArray, dst: pa.StringArray) -> Ends:
    """Reads the text straight from Arrow's buffers, eight bytes at a time.

    An address's first and last eight cover all of IPv4, so only longer ones cost more.
    """
    size = len(src)
    _, offset_buffer, text = pa.concat_arrays([src, dst, _PADDING]).buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, 2 * size + 1).astype(np.intp)
    words = np.ndarray((offsets[-1] + 1,), "<u8", text, strides=(1,))
    starts, ends = offsets[:-1], offsets[1:]
    lengths = ends - starts
    head, tail = words[starts], words[ends - WORD if offsets[-1] >= WORD else starts]
    group = _is_group(head[size:])
    if len(short := (lengths < WORD).nonzero()[0]):
        head[short] <<= (8 * (WORD - lengths[short])).astype(np.uint64)
        tail[short] = 0
    hashes = _mix(head, tail)
    for skipped in range(WORD, LONGEST - WORD, WORD):
        if not len(longer := (lengths > skipped + WORD).nonzero()[0]):
            break
        hashes[longer] = _mix(hashes[longer], words[starts[longer] + skipped])
    hashes = (hashes + lengths.view(np.uint64)) * _MIX
    folded = (hashes >> _HALF).astype(np.int32)
    return Ends(folded[:size], folded[size:], group, tail[size:] >> _HALF == _BROADCAST_SUFFIX)


def _mix(hashes: NDArray[np.uint64], words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed = hashes * _MIX
    mixed ^= mixed >> _HALF
    mixed += words
    mixed *= _MIX
    mixed ^= mixed >> _HALF
    return mixed


def _is_group(words: NDArray[np.uint64]) -> NDArray[np.bool_]:
    start = words.astype(np.uint32).byteswap()
    ipv4 = (start >= _FIRST_GROUP) & (start <= _LAST_GROUP) & (start & 0xFF == ord("."))
    group: NDArray[np.bool_] = ipv4 | (start >> 16 == _IPV6_GROUP)
    return group


def parse(text: str) -> Address | None:
    """None for a blank, a MAC address, a host name or anything else that is not an IP address."""
    try:
        return None if "%" in text else ipaddress.ip_address(text)
    except ValueError:
        return None


def neighbourhood(text: str) -> str:
    """What the hosts of an IPv4 /24, or an IPv6 /112, have in common."""
    return text[: max(text.rfind("."), text.rfind(":")) + 1]


def common_network(texts: Sequence[str]) -> str:
    """The smallest subnet, of at least 256 addresses, that holds all of these; "" if there is none."""
    hosts = [host for host in map(parse, texts) if host]
    if len({host.version for host in hosts}) != 1:
        return ""
    host_bits = max(8, (min(map(int, hosts)) ^ max(map(int, hosts))).bit_length())
    return str(ipaddress.ip_network((hosts[0], hosts[0].max_prefixlen - host_bits), strict=False))
