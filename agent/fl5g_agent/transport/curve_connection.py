"""A connection with CURVE: its frames are relayed to a libzmq socket of its own, for the cryptography.

A frame's length travels in the clear, but whether another follows does not. So what libzmq holds of a message
is worked out as what went in, less what came out.
"""

import select
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import zmq

from fl5g_agent.transport import zmtp
from fl5g_agent.transport.connection import (
    CHUNK_BYTES,
    QUEUED_MESSAGES,
    TOO_LARGE,
    TOO_MANY_FRAMES,
    Connection,
    Role,
)
from fl5g_agent.transport.messages import RawMessage
from fl5g_shared import curve, wire
from fl5g_shared.net import socket_path

ENCRYPTION_BYTES = 33  # added to each frame
PONG_BYTES = ENCRYPTION_BYTES + 5  # no topic and no body is as short
FRAME_COST = 1024  # counted for each frame beside its bytes, so that empty ones add up too
SLACK_BYTES = 2 << 20  # for whole messages that libzmq has yet to hand over
HANDSHAKE_FRAMES = 2
RELAY_SECONDS, SETTLE_MILLISECONDS = 5, 250
NEVER = 1 << 30  # milliseconds; with reconnection switched off, libzmq would discard unread messages


class Relay:
    """A libzmq socket that is a CURVE server, and the Unix socket that is its only peer."""

    def __init__(self, context: zmq.Context[Any], role: Role, state_dir: Path, name: str) -> None:
        path = state_dir / "inner.sock"
        path.unlink(missing_ok=True)
        with ExitStack() as undo, socket.create_server(socket_path(path), family=socket.AF_UNIX) as listener:
            self.clear: zmq.Socket[bytes] = undo.enter_context(context.socket(role.socket_type))
            self.clear.linger = self.clear.rcvhwm = 0
            self.clear.reconnect_ivl = NEVER
            if role.socket_type == zmq.XPUB:
                self.clear.sndhwm = QUEUED_MESSAGES
                self.clear.set(zmq.XPUB_NODROP, 1)  # so that a full queue is reported
            curve.make_server(self.clear, curve.keys_dir(state_dir), name)
            self.clear.connect(f"ipc://{socket_path(path)}")
            listener.settimeout(RELAY_SECONDS)
            self.encrypted = undo.enter_context(listener.accept()[0])
            self.encrypted.settimeout(RELAY_SECONDS)
            path.unlink()
            self._ready = select.poll()
            self._ready.register(self.encrypted, select.POLLIN)
            self.close = undo.pop_all().close

    def has_output(self) -> bool:
        return bool(self._ready.poll(0))


class CurveConnection(Connection):
    MECHANISM = b"CURVE"

    def __init__(
        self, peer: socket.socket, name: str, role: Role, now: float, context: zmq.Context[Any], state: Path
    ) -> None:
        super().__init__(peer, name, role, now)
        self.key: str | None = None  # known from its first message on
        self._context, self._state_dir = context, state
        self._relay: Relay | None = None
        self._replies = zmtp.FrameReader()
        self._greeting_left = zmtp.GREETING_BYTES  # of libzmq's, which the peer does not need
        self._handshake_frames = self._inside = 0
        self._skipped = False

    @property
    def held(self) -> int:
        return super().held + self._inside

    def events(self) -> dict[int, int]:
        events = super().events()
        if self._relay:
            events[self._relay.clear.fileno()] = select.EPOLLIN
            if not self.unsent:
                events[self._relay.encrypted.fileno()] = select.EPOLLIN
        return events

    def advance(self, now: float) -> None:
        super().advance(now)
        if relay := self._relay:
            if self.ended:  # libzmq hangs up in turn, once it has read everything
                relay.encrypted.shutdown(socket.SHUT_WR)
                while relay.encrypted.recv(CHUNK_BYTES):
                    pass
            self._collect(relay)
            self._pass_replies(relay)

    def send(self, topic: bytes, body: bytes) -> bool:
        assert self._relay
        self._flush()
        self._pass_replies(self._relay)
        try:
            self._relay.clear.send_multipart([topic, body], zmq.DONTWAIT)
        except zmq.Again:
            return False
        finally:
            self._collect(self._relay)  # sending may have used up the signal that a subscription is in
        return True

    def close(self) -> None:
        super().close()
        if self._relay:
            self._relay.close()

    def _take(self, flags: int, body: wire.Frame | None) -> None:
        if not self.established:
            self._handshake_frames += 1
            if body is None or self._handshake_frames > HANDSHAKE_FRAMES:
                raise zmtp.ProtocolError("it did not wait for the end of the handshake")
        if not self._relay:
            self._relay = Relay(self._context, self.role, self._state_dir, self.name)
            self._relay.encrypted.sendall(self.greeting)
        if body is None:
            self._skip(self._relay)
            return
        self._relay.encrypted.sendall(zmtp.frame(body, flags & ~zmtp.LONG))
        if self.established:
            self._inside += len(body) + FRAME_COST
        if self._inside > self.role.frame_bytes + SLACK_BYTES:
            self._collect(self._relay)
            if self._inside > self.role.frame_bytes + SLACK_BYTES:
                raise zmtp.OversizedError(f"{TOO_LARGE}, or {TOO_MANY_FRAMES}")

    def _skip(self, relay: Relay) -> None:
        """Leave out a message's first frame. A later one may be what tells libzmq that the message ends."""
        while self._inside and relay.clear.poll(SETTLE_MILLISECONDS):
            self._collect(relay)
        self._pass_replies(relay)
        if self._inside:
            raise zmtp.OversizedError(TOO_LARGE)
        self._skipped = True
        self.arrived.append(RawMessage(None, refusal=TOO_LARGE))

    def _collect(self, relay: Relay) -> None:
        with suppress(zmq.Again):
            while True:
                frames = relay.clear.recv_multipart(zmq.DONTWAIT, copy=False)
                if self.key is None:
                    self.key = str(frames[0].get("User-Id"))
                    if self.key not in curve.enrolled(curve.keys_dir(self._state_dir)):
                        raise zmtp.ProtocolError("its key was removed")
                if self.role.socket_type == zmq.PULL:  # subscriptions stay in libzmq
                    self._inside -= sum(len(one) + ENCRYPTION_BYTES + FRAME_COST for one in frames)
                self._deliver(*(one.buffer for one in frames))

    def _deliver(self, body: memoryview, *others: memoryview) -> None:
        skipped, self._skipped = self._skipped, False
        if skipped and bytes(body[:1]) == b"{":  # the metadata of the frame that was left out
            return
        metadata = bytes(others[0][: wire.MAX_METADATA_BYTES + 1]) if others else None
        self.arrived.append(
            RawMessage(None, metadata, TOO_MANY_FRAMES) if len(others) > 1 else RawMessage(body, metadata)
        )

    def _pass_replies(self, relay: Relay) -> None:
        while not self.unsent and not self.ended and relay.has_output():
            if not (data := relay.encrypted.recv(CHUNK_BYTES)):
                raise zmtp.ProtocolError("it does not have this agent's key, or its bytes were changed")
            data, self._greeting_left = data[self._greeting_left :], max(0, self._greeting_left - len(data))
            for _, body in self._replies.feed(data):
                self._note_reply(body or b"")
            if data:
                self._write(data)

    def _note_reply(self, body: wire.Frame) -> None:
        if not self.established:
            if zmtp.split_command(body)[0] == b"READY":
                self.established = True
                self._frames.limit = self.role.frame_bytes + ENCRYPTION_BYTES
        elif self.role.socket_type == zmq.PULL or len(body) == PONG_BYTES:  # its PING had two bytes more
            self._inside -= len(body) + 2 + FRAME_COST
