"""IP addresses as Arrow strings, in the form of RFC 5952."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place

_IPV4_BYTES, _IPV6_BYTES = 16, 40  # at most, with a separator after the last number
_COLON = ord(":")
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_OCTETS = np.frombuffer(b"".join(f"{octet}.".encode().ljust(4) for octet in range(256)), np.uint8)


def as_text(halves: NDArray[np.uint64], valid: pa.Buffer | None = None) -> pa.StringArray:
    """`halves` has a row for each address, as in a PACKET. `valid` is Arrow's bitmap."""
    offsets, text = np.empty(len(halves) + 1, np.int32), np.empty(_room(halves), np.uint8)
    _write(halves, offsets, text)
    buffers = [valid, pa.py_buffer(offsets), pa.py_buffer(text[: offsets[-1]])]
    return pa.Array.from_buffers(pa.string(), len(halves), buffers)


@in_place
def _room(halves: NDArray[np.uint64]) -> int:
    room = 0
    for row in range(len(halves)):
        room += _IPV4_BYTES if _is_ipv4(halves[row, 0], halves[row, 1]) else _IPV6_BYTES
    return room


@in_place
def _write(halves: NDArray[np.uint64], offsets: NDArray[np.int32], text: NDArray[np.uint8]) -> None:
    at = offsets[0] = 0
    for row in range(len(halves)):
        high, low = np.int64(halves[row, 0]), np.int64(halves[row, 1])
        if _is_ipv4(halves[row, 0], halves[row, 1]):
            for part in range(4):
                octet = low >> (24 - 8 * part) & 255
                for place in range(4):
                    text[np.uint64(at + place)] = _OCTETS[4 * octet + place]
                at += 2 + int(octet > 9) + int(octet > 99)
            at -= 1
        else:
            at = _write_ipv6(int(high), int(low), text, at)
        offsets[row + 1] = at


@in_place
def _is_ipv4(high: np.uint64, low: np.uint64) -> bool:
    return bool(high == 0 and low >> np.uint64(32) == 0xFFFF)


@in_place
def _group(high: int, low: int, place: int) -> int:
    return (high if place < 4 else low) >> (48 - 16 * (place & 3)) & 0xFFFF


@in_place
def _write_ipv6(high: int, low: int, text: NDArray[np.uint8], at: int) -> int:
    gap, longest, run = 8, 1, 0
    for place in range(8):
        run = 0 if _group(high, low, place) else run + 1
        if run > longest:
            gap, longest = place + 1 - run, run
    for place in range(8):
        if gap <= place < gap + longest:
            if place == gap:
                text[at] = text[at + 1] = _COLON
                at += 2
            continue
        if place and place != gap + longest:
            text[at] = _COLON
            at += 1
        group = _group(high, low, place)
        for shift in range(12, -1, -4):
            if group >> shift or not shift:
                text[at] = _DIGITS[group >> shift & 15]
                at += 1
    return at
