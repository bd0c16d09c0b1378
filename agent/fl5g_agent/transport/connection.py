"""One peer's connection to a ZeroMQ endpoint of the agent. Nothing here waits for the peer."""

import select
import socket
from abc import ABC, abstractmethod
from collections import deque
from typing import NamedTuple

import zmq

from fl5g_agent.transport import zmtp
from fl5g_agent.transport.messages import RawMessage
from fl5g_shared import wire

CHUNK_BYTES = 1 << 18
QUEUED_MESSAGES = 1000  # for a subscriber; a stuck one holds some 40 MB
TOO_LARGE = f"it is over {wire.MAX_MESSAGE_BYTES >> 20} MiB"
TOO_MANY_FRAMES = "it has more than two frames"


class Role(NamedTuple):
    """What the agent's end is, what the peer's may be, and how much it takes."""

    socket_type: zmq.SocketType
    peer_types: tuple[bytes, ...]
    frame_bytes: int
    connections: int


class Connection(ABC):
    MECHANISM: bytes

    def __init__(self, peer: socket.socket, name: str, role: Role, now: float) -> None:
        self.socket, self.name, self.role = peer, name, role
        self.established = self.ended = self.paused = False
        self.opened = self.last_bytes = self.last_message = now
        self.greeting = b""  # the peer's, as far as it has come
        self.topics: set[bytes] = set()  # the prefixes that a subscriber has asked for
        self.arrived: list[RawMessage] = []
        self._frames = zmtp.FrameReader()
        self._outgoing: deque[wire.Frame] = deque()
        self._write(zmtp.greeting(self.MECHANISM))

    @property
    def held(self) -> int:
        """The bytes kept of a message that is not yet whole."""
        return self._frames.held

    @property
    def midway(self) -> bool:
        return self._frames.midway

    @property
    def unsent(self) -> bool:
        return bool(self._outgoing)

    def events(self) -> dict[int, int]:
        """The descriptors to watch, and for what."""
        wanted = (0 if self.paused else select.EPOLLIN) | (select.EPOLLOUT if self._outgoing else 0)
        return {self.socket.fileno(): wanted} if wanted else {}

    def advance(self, now: float) -> None:
        """Write what the peer will take, and read one chunk, whose messages go to `arrived`."""
        self._flush()
        if self.paused:
            return
        try:
            data = self.socket.recv(CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.ended, self.last_bytes = not data, now
        if missing := zmtp.GREETING_BYTES - len(self.greeting):
            self.greeting, data = self.greeting + data[:missing], data[missing:]
            if len(self.greeting) == zmtp.GREETING_BYTES:
                zmtp.check_greeting(self.greeting, self.MECHANISM)
        for flags, body in self._frames.feed(data):
            self._take(flags, body)

    def close(self) -> None:
        self.socket.close()

    @abstractmethod
    def send(self, topic: bytes, body: bytes) -> bool:
        """Return False if the peer is too far behind to be given it."""

    @abstractmethod
    def _take(self, flags: int, body: wire.Frame | None) -> None: ...

    def _write(self, data: bytes) -> None:
        self._outgoing.append(data)
        self._flush()

    def _flush(self) -> None:
        try:
            while self._outgoing:
                first = self._outgoing[0]
                if (sent := self.socket.send(first)) < len(first):
                    self._outgoing[0] = memoryview(first)[sent:]
                    return
                self._outgoing.popleft()
        except BlockingIOError:
            pass
        except OSError:  # the peer has left, but what it sent is still to be read
            self._outgoing.clear()


class PlainConnection(Connection):
    MECHANISM = b"NULL"

    _first: RawMessage | None = None  # while its second frame is awaited

    @property
    def held(self) -> int:
        return super().held + len((self._first and self._first.body) or b"")

    @property
    def midway(self) -> bool:
        return super().midway or self._first is not None or self._frames.skipping

    def send(self, topic: bytes, body: bytes) -> bool:
        if len(self._outgoing) >= QUEUED_MESSAGES:
            self._flush()
        if room := len(self._outgoing) < QUEUED_MESSAGES:
            self._write(zmtp.frame(topic, zmtp.MORE) + zmtp.frame(body))
        return room

    def _take(self, flags: int, body: wire.Frame | None) -> None:
        more = bool(flags & zmtp.MORE)
        if flags & zmtp.COMMAND or not self.established:
            self._on_command(*zmtp.split_command(body or b""))
        elif self._frames.skipping:
            self._frames.skipping = more
        elif self._first is not None:
            metadata = bytes(wire.MAX_METADATA_BYTES + 1 if body is None else body)
            first, self._first = RawMessage(None, refusal=TOO_MANY_FRAMES) if more else self._first, None
            self.arrived.append(RawMessage(first.body, metadata, first.refusal))
            self._frames.skipping = more
        else:
            message = RawMessage(None, refusal=TOO_LARGE) if body is None else RawMessage(body)
            if more:
                self._first = message
            else:
                self.arrived.append(message)
        later = self._first is not None or self._frames.skipping
        self._frames.limit = wire.MAX_METADATA_BYTES if later else self.role.frame_bytes

    def _on_command(self, name: bytes, data: bytes) -> None:
        if not self.established:
            # Only now: a sender that is turned away before this has not yet parted with a message.
            self._write(zmtp.command(b"READY", zmtp.socket_type(self.role.socket_type.name.encode())))
            suits = any(zmtp.socket_type(kind).lower() in data.lower() for kind in self.role.peer_types)
            if name != b"READY" or not suits:
                raise zmtp.ProtocolError(f"it is no {self.role.peer_types[0].decode()} socket")
            self.established = True
        elif name == b"PING" and not self._outgoing:  # whatever else goes out is as good an answer
            self._write(zmtp.command(b"PONG", data[2:18]))
        elif name in (b"SUBSCRIBE", b"CANCEL") and self.role.socket_type == zmq.XPUB:
            self.arrived.append(RawMessage(bytes((name == b"SUBSCRIBE",)) + data))
