"""ZeroMQ's wire protocol, ZMTP 3.1 (RFC 37): the greeting, frames and commands.

The agent reads frames itself because libzmq holds a message whole before it hands over any of it, and
limits neither a message's frames, nor a queue's bytes, nor its connections.
"""

import re
from collections.abc import Iterator

from fl5g_shared.wire import Frame

MORE, LONG, COMMAND = 1, 2, 4
GREETING_BYTES = 64
MAX_COMMAND_BYTES = 4096
DISCONNECT_BYTES = 1 << 30

# A run of short frames that each announce another. Millions of them are too slow to skip one by one.
_SHORT_FRAMES = re.compile(
    rb"(?:\x01(?:%b))*+" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256)), re.DOTALL
)


class ProtocolError(Exception):
    """The connection cannot go on."""


class OversizedError(ProtocolError):
    """A message is too large even to skip."""


def greeting(mechanism: bytes) -> bytes:
    return (b"\xff" + bytes(7) + b"\x01\x7f\x03\x01" + mechanism).ljust(GREETING_BYTES, b"\0")


def check_greeting(theirs: bytes, mechanism: bytes) -> None:
    if theirs[0] != 0xFF or not theirs[9] & 1 or theirs[10] < 3:
        raise ProtocolError("it does not speak the protocol of ZeroMQ 4")
    if theirs[12:32].rstrip(b"\0") != mechanism:
        raise ProtocolError("only one of the two ends uses a key")


def frame(body: Frame, flags: int = 0) -> bytes:
    size = len(body)
    return (bytes((flags, size)) if size < 256 else bytes((flags | LONG,)) + size.to_bytes(8)) + body


def command(name: bytes, data: bytes) -> bytes:
    return frame(bytes((len(name),)) + name + data, COMMAND)


def split_command(body: Frame) -> tuple[bytes, bytes]:
    end = 1 + int.from_bytes(body[:1])
    return bytes(body[1:end]), bytes(body[end:])


def socket_type(name: bytes) -> bytes:
    """The property by which a READY command names its socket."""
    return b"\x0bSocket-Type" + len(name).to_bytes(4) + name


class FrameReader:
    """Cuts bytes into frames. `limit` and `skipping` may be changed between any two of them."""

    def __init__(self) -> None:
        self.limit = MAX_COMMAND_BYTES  # a longer frame is not kept, and its body is None
        self.skipping = False  # whether frames that announce another may be left out
        self._header = b""
        self._flags = self._missing = 0
        self._body: bytearray | None = None

    @property
    def held(self) -> int:
        return len(self._body or b"")

    @property
    def midway(self) -> bool:
        return bool(self._header or self._missing)

    def feed(self, data: bytes) -> Iterator[tuple[int, Frame | None]]:
        """The flags and body of each frame that these bytes complete."""
        data, self._header = self._header + data, b""
        at, end = 0, len(data)
        while at < end:
            if self._missing:
                size = min(self._missing, end - at)
                if self._body is not None:
                    self._body += memoryview(data)[at : at + size]
                at += size
                self._missing -= size
                if not self._missing:
                    body, self._body = self._body, None
                    yield self._flags, None if body is None else memoryview(body)
                continue
            if self.skipping and (run := _SHORT_FRAMES.match(data, at)) and (at := run.end()) == end:
                return
            flags = data[at]
            start = at + (9 if flags & LONG else 2)
            if start > end:
                self._header = data[at:]
                return
            size = int.from_bytes(data[at + 1 : start])
            if size > DISCONNECT_BYTES:
                raise OversizedError(f"it is over {DISCONNECT_BYTES >> 30} GiB")
            if size <= self.limit and start + size <= end:
                at = start + size
                yield flags, data[start:at]
            else:
                at, self._flags, self._missing = start, flags, size
                self._body = bytearray() if size <= self.limit else None
