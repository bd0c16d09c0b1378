"""The frames in a pcap or pcapng stream, a buffer at a time."""

import io
import select
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place
from fl5g_shared.errors import InputError
from fl5g_shared.meter.packets import FRAME, Frames

READ_BYTES = 1 << 21
BATCH_FRAMES = 8192
QUIET_SECONDS = 0.25
MAX_PACKET_BYTES = 1 << 18  # as in libpcap and Wireshark
MAX_BLOCK_BYTES = 1 << 24  # likewise
MAX_BYTES_WITHOUT_PACKET = 1 << 26
MAX_DESCRIPTIONS = 1 << 16  # sections and interfaces in one file
MAX_SECONDS = 1 << 36  # any later time is as wrong, and would overflow in microseconds

# By magic number: the ticks in a microsecond, and the bytes before each packet.
_PCAP_FORMS = {0xA1B2C3D4: (1, 16), 0xA1B23C4D: (1000, 16), 0xA1B2CD34: (1, 24)}
_SECTION, _INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_RESOLUTION, _OFFSET = 9, 14
_DESCRIPTION = np.dtype(
    [("link", np.int64), ("snap", np.int64), ("per_second", np.uint64), ("offset", np.int64)]
)

# Why a walk through the buffer stopped, where it is not for want of so many bytes.
_FULL, _DESCRIBES, _BAD_PACKET, _BAD_BLOCK, _NO_INTERFACE = 0, -1, -2, -3, -4
_DAMAGE = {
    _BAD_PACKET: "a packet has an impossible length",
    _BAD_BLOCK: "a block has an impossible length",
    _NO_INTERFACE: "a packet is from an interface that the file does not describe",
}

Bytes = NDArray[np.uint8]
Records = NDArray[np.void]


class _DamageError(Exception):
    pass


def read_frames(stream: io.BufferedIOBase, live: bool = False) -> Iterator[Frames]:
    """All the frames of a capture. Damage is an error once the frames before it have been given.

    A `live` stream is a pipe: frames are given as they arrive, and an empty batch after each QUIET_SECONDS.
    """
    buffer, frames = _Buffer(stream, live), np.empty(BATCH_FRAMES, FRAME)
    form: _Pcap | _Pcapng | None = None
    total, wanted, last_packet = 0, 24, 0
    try:
        while True:
            while len(buffer.data) - buffer.at < wanted:
                if (arrived := buffer.fill(wanted)) is None:
                    yield Frames(buffer.data, frames[:0])
                elif not arrived:
                    if form and buffer.at == len(buffer.data):
                        return
                    raise _DamageError("it is cut short")
            form = form or _form_of(buffer)
            buffer.at, count, wanted = form.walk(buffer.data, buffer.at, frames)
            if count:
                total, last_packet = total + count, buffer.total
                yield Frames(buffer.data, frames[:count])
            elif buffer.total - last_packet > MAX_BYTES_WITHOUT_PACKET:
                raise _DamageError(f"over {MAX_BYTES_WITHOUT_PACKET >> 20} MiB of it hold no packet")
            if wanted < 0:
                raise _DamageError(_DAMAGE[wanted])
    except _DamageError as error:
        raise InputError(f"the capture cannot be read past packet {total}: {error}") from None


class _Buffer:
    """`data[at:]` has been read and not yet used. Bytes come straight from the kernel into it."""

    def __init__(self, stream: io.BufferedIOBase, live: bool) -> None:
        self._stream, self._live = stream, live
        self._space = np.empty(READ_BYTES, np.uint8)
        self._failure: Exception | None = None
        self.data, self.at, self.total = self._space[:0], 0, 0

    def fill(self, wanted: int) -> int | None:
        """Make room for `wanted` unused bytes, and read. Gives how many came, or None from a quiet pipe."""
        if self._failure:
            raise self._failure
        if self.total and not self._ready(QUIET_SECONDS):
            return None
        if wanted > len(self._space):
            self._space = np.empty(wanted, np.uint8)
        end = kept = len(self.data) - self.at
        self._space[:kept] = self.data[self.at :]
        try:
            while end < len(self._space) and (size := self._read(self._space.data[end:])):
                end += size
                if not self._ready(0):
                    break
        except Exception as failure:  # a damaged archive, say: what came before it is used first
            if end == kept:
                raise
            self._failure = failure
        self.data, self.at = self._space[:end], 0
        return end - kept

    def _ready(self, seconds: float) -> bool:
        return not self._live or bool(select.select([self._stream], [], [], seconds)[0])

    def _read(self, into: memoryview) -> int:
        if self.total:
            size = self._stream.readinto1(into)
        else:  # readinto1 would wait for more than the bytes that a caller has peeked at
            size = len(first := self._stream.read1(len(into)))
            into[:size] = first
        self.total += size
        return size


def _form_of(buffer: _Buffer) -> "_Pcap | _Pcapng":
    for order in "<>":
        magic, version, link = struct.unpack_from(f"{order}IH14xI", buffer.data.data)
        if magic == _SECTION:
            return _Pcapng()
        if magic in _PCAP_FORMS:
            if version != 2:
                raise _DamageError(f"pcap version {version} is unknown")
            buffer.at = 24
            return _Pcap(order == ">", link & 0xFFFF, *_PCAP_FORMS[magic])
    raise _DamageError("it is neither pcap nor pcapng")


class _Pcap:
    def __init__(self, big_endian: bool, link: int, ticks: int, header: int) -> None:
        self._form = big_endian, link, ticks, header

    def walk(self, data: Bytes, at: int, frames: Records) -> tuple[int, int, int]:
        """Fill `frames`. Gives the place reached, their number, and the bytes wanted there or the damage."""
        return _walk_pcap(data, at, frames, *self._form)


class _Pcapng:
    def __init__(self) -> None:
        self._order = "<"
        self._interfaces = np.empty(MAX_DESCRIPTIONS, _DESCRIPTION)
        self._in_section = self._descriptions = self._time = 0

    def walk(self, data: Bytes, at: int, frames: Records) -> tuple[int, int, int]:
        interfaces = self._interfaces[: self._in_section]
        at, count, wanted = _walk_pcapng(data, at, frames, self._order == ">", interfaces, self._time)
        if count:
            self._time = int(frames[count - 1]["time"])
            return at, count, _FULL
        if wanted == _DESCRIBES:
            return at + self._describe(data.data[at:]), 0, _FULL
        return at, 0, wanted

    def _describe(self, data: memoryview) -> int:
        """Take in the section or interface block at the start of `data`, and give its size."""
        self._descriptions += 1
        if self._descriptions > MAX_DESCRIPTIONS:
            raise _DamageError(f"it has over {MAX_DESCRIPTIONS:,} sections and interfaces")
        if section := struct.unpack_from("<I", data)[0] == _SECTION:
            self._order = _BYTE_ORDERS.get(bytes(data[8:12]), "")
            if not self._order or struct.unpack_from(f"{self._order}H", data, 12)[0] != 1:
                raise _DamageError("a section has an unknown byte order or version")
        size: int = struct.unpack_from(f"{self._order}I", data, 4)[0]
        if section:
            self._in_section = 0
        else:
            self._interfaces[self._in_section] = self._interface(data[8 : size - 4])
            self._in_section += 1
        return size

    def _interface(self, body: memoryview) -> tuple[int, int, int, int]:
        link, snap = struct.unpack_from(f"{self._order}H2xI", body)
        per_second, offset, at = 10**6, 0, 8
        for _ in range(256):  # far more options than any writer sets
            if at + 4 > len(body):
                break
            code, size = struct.unpack_from(f"{self._order}HH", body, at)
            value = body[at + 4 : at + 4 + size]
            if code == _RESOLUTION and len(value) == 1:
                per_second = 2 ** (value[0] & 0x7F) if value[0] & 0x80 else 10 ** value[0]
            elif code == _OFFSET and len(value) == 8:
                (offset,) = struct.unpack(f"{self._order}q", value)
            at += 4 + size + -size % 4
        if per_second >> 64 or abs(offset) > MAX_SECONDS:
            raise _DamageError("an interface has an impossible time resolution or offset")
        return link, snap or MAX_PACKET_BYTES, per_second, offset


@in_place
def _word(data: Bytes, at: int, big_endian: bool) -> int:
    first = np.uint64(at)  # unsigned, which spares the test for an index from the end
    a, b = np.int64(data[first]), np.int64(data[first + np.uint64(1)])
    c, d = np.int64(data[first + np.uint64(2)]), np.int64(data[first + np.uint64(3)])
    return int(a << 24 | b << 16 | c << 8 | d if big_endian else d << 24 | c << 16 | b << 8 | a)


@in_place
def _walk_pcap(
    data: Bytes, at: int, frames: Records, big_endian: bool, link: int, ticks: int, header: int
) -> tuple[int, int, int]:
    for count in range(len(frames)):
        if at + header > len(data):
            return at, count, header
        captured, length = _word(data, at + 8, big_endian), _word(data, at + 12, big_endian)
        seconds, fraction = _word(data, at, big_endian), _word(data, at + 4, big_endian)
        if captured > MAX_PACKET_BYTES or seconds | captured | length == 0:  # a crash leaves zeros
            return at, count, _BAD_PACKET
        if at + header + captured > len(data):
            return at, count, header + captured
        frame = frames[count]
        frame["time"] = seconds * 1_000_000 + (fraction if ticks == 1 else fraction // 1000)
        frame["start"], frame["captured"], frame["link"] = at + header, captured, link
        frame["length"] = min(max(length, captured), 0x7FFFFFFF)
        at += header + captured
    return at, len(frames), _FULL


@in_place
def _walk_pcapng(
    data: Bytes, at: int, frames: Records, big_endian: bool, interfaces: Records, time: int
) -> tuple[int, int, int]:
    """A simple packet block has no time of its own, and takes that of the packet before it."""
    count = 0
    while count < len(frames):
        if at + 12 > len(data):
            return at, count, 12
        kind = _word(data, at, big_endian)
        order = data[at + 8] == 0x1A if kind == _SECTION else big_endian
        size = _word(data, at + 4, order)
        if size < 12 or size & 3 or size > MAX_BLOCK_BYTES:
            return at, count, _BAD_BLOCK
        if at + size > len(data):
            return at, count, size
        if _word(data, at + size - 4, order) != size:
            return at, count, _BAD_BLOCK
        if kind in (_SECTION, _INTERFACE):
            return at, count, _DESCRIBES if size >= 20 else _BAD_BLOCK
        if kind in (_PACKET, _OLD_PACKET, _SIMPLE_PACKET):
            header = 12 if kind == _SIMPLE_PACKET else 28
            if size < header + 4:
                return at, count, _BAD_BLOCK
            number = 0 if kind == _SIMPLE_PACKET else _word(data, at + 8, order)
            if kind == _OLD_PACKET:
                number = number >> 16 if order else number & 0xFFFF
            if number >= len(interfaces):
                return at, count, _NO_INTERFACE
            interface, length = interfaces[number], _word(data, at + header - 4, order)
            if kind == _SIMPLE_PACKET:
                captured = min(length, interface["snap"])
            else:
                captured = _word(data, at + 20, order)
                ticks = np.uint64(_word(data, at + 12, order) << 32 | _word(data, at + 16, order))
                seconds, fraction = ticks // interface["per_second"], ticks % interface["per_second"]
                whole = max(int(np.int64(min(seconds, np.uint64(MAX_SECONDS)))) + interface["offset"], 0)
                time = whole * 1_000_000 + int(fraction * 1e6 / interface["per_second"])
            if captured > min(size - header - 4, MAX_PACKET_BYTES):
                return at, count, _BAD_PACKET
            frame = frames[count]
            frame["time"], frame["start"], frame["link"] = time, at + header, interface["link"]
            frame["captured"], frame["length"] = captured, min(max(length, captured), 0x7FFFFFFF)
            count += 1
        at += size
    return at, count, _FULL
