"""The connections to one ZeroMQ endpoint, with limits on their number and on time.

It all runs on the main thread. So while the pipeline is busy nothing is read, and senders wait.
"""

import logging
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import zmq

from fl5g_agent.transport import binding, zmtp
from fl5g_agent.transport.connection import Connection, PlainConnection, Role
from fl5g_agent.transport.curve_connection import CurveConnection
from fl5g_agent.transport.messages import RawMessage
from fl5g_shared import curve
from fl5g_shared.errors import Fl5gError

HANDSHAKE_SECONDS = 10
STALL_SECONDS = 30  # without a byte, inside a message
IDLE_SECONDS = 10  # without a message, before a connection may have to make room
CHECK_SECONDS = 1
ACCEPTS_PER_TURN = 8
WARNING_SECONDS = 60

log = logging.getLogger(__name__)


class Listener:
    def __init__(self, endpoint: str, role: Role, state_dir: Path) -> None:
        self._role, self._state_dir = role, state_dir
        self._context = None
        if not curve.is_local(endpoint):
            curve.require_server_key(curve.keys_dir(state_dir), endpoint)
            self._context = zmq.Context()
        sockets, self.endpoint = binding.listen(endpoint)
        self._sockets = {one.fileno(): one for one in sockets}
        self._epoll = select.epoll()
        self._accepting = False
        self._events: dict[Connection, dict[int, int]] = {}
        self._owners: dict[int, Connection] = {}
        self._check_due = 0.0
        self._next_warning: dict[str, float] = {}
        self.dropped = 0  # connections that the agent ended or turned away
        self._set_accepting(True)

    def fileno(self) -> int:
        """Readable whenever `ready` has work."""
        return self._epoll.fileno()

    @property
    def connections(self) -> list[Connection]:
        return list(self._events)

    def is_open(self, connection: Connection) -> bool:
        return connection in self._events

    def wait(self, seconds: float) -> bool:
        return bool(self._epoll.poll(seconds))

    def ready(self, now: float) -> list[Connection]:
        """Accept new connections, and return the connections to `advance`, the longest unread first."""
        ready = set()
        for descriptor, _ in self._epoll.poll(0):
            if descriptor in self._sockets:
                self._accept(self._sockets[descriptor], now)
            elif descriptor in self._owners:
                ready.add(self._owners[descriptor])
        return sorted(filter(self.is_open, ready), key=lambda connection: connection.last_bytes)

    def advance(self, connection: Connection, now: float) -> list[RawMessage]:
        with self.using(connection):
            connection.advance(now)
        messages, connection.arrived = connection.arrived, []
        if messages:
            connection.last_message = now
        return messages

    @contextmanager
    def using(self, connection: Connection) -> Iterator[None]:
        """Afterwards, watch for what the connection needs next, or close it if it is over."""
        try:
            yield
        except (zmtp.ProtocolError, OSError, zmq.ZMQError, Fl5gError) as error:
            if isinstance(error, zmtp.OversizedError) and connection.established:
                connection.arrived.append(RawMessage(None, refusal=str(error)))
            self.drop(connection, str(error))
        else:
            if connection.ended:
                self._close(connection)
            else:
                self._watch(connection, connection.events())

    def drop(self, connection: Connection, why: str) -> None:
        self.dropped += 1
        self._warn(f"dropped {connection.name}", why)
        self._close(connection)

    def check(self, now: float) -> None:
        """End the connections that have run out of time, or whose key is gone."""
        if now < self._check_due:
            return
        self._check_due = now + CHECK_SECONDS
        self._set_accepting(True)
        keys = curve.enrolled(curve.keys_dir(self._state_dir)) if self._context else set()
        unread = {self._owners.get(descriptor) for descriptor, _ in self._epoll.poll(0)}
        for one in self.connections:
            waited_for = not one.paused and one not in unread
            if isinstance(one, CurveConnection) and one.key and one.key not in keys:
                self.drop(one, "its key was removed")
            elif not one.established and now - one.opened > HANDSHAKE_SECONDS:
                self.drop(one, "it did not finish the handshake")
            elif one.midway and waited_for and now - one.last_bytes > STALL_SECONDS:
                self.drop(one, "it stalled inside a message")

    def stop_accepting(self) -> None:
        self._set_accepting(False)
        while self._sockets:
            self._sockets.popitem()[1].close()

    def close(self) -> None:
        self.stop_accepting()
        for connection in self.connections:
            self._close(connection)
        self._epoll.close()
        if self._context:
            self._context.destroy()

    def _accept(self, listening: socket.socket, now: float) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                peer, address = listening.accept()
            except BlockingIOError:
                return
            except OSError as error:  # out of descriptors, most likely; `check` tries again
                self._warn("cannot accept a connection", error.strerror or "")
                self._set_accepting(False)
                return
            name = "a local client" if peer.family == socket.AF_UNIX else address[0].removeprefix("::ffff:")
            if self._make_room(now):
                self._open(peer, name, now)
            else:
                peer.close()
                self.dropped += 1
                self._warn(f"turned {name} away", f"{self._role.connections} connections are in use")

    def _make_room(self, now: float) -> bool:
        """Those that have sent nothing go first, then those in their handshake, then the longest idle."""
        if len(self._events) < self._role.connections:
            return True
        spare = [
            one
            for one in self._events
            if not one.established or (now - one.last_message > IDLE_SECONDS and not one.paused)
        ]
        if spare:
            least = min(spare, key=lambda one: (one.established, bool(one.greeting), one.last_message))
            self.drop(least, "it was idle, and another needed its place")
        return bool(spare)

    def _open(self, peer: socket.socket, name: str, now: float) -> None:
        peer.setblocking(False)
        if peer.family != socket.AF_UNIX:
            with suppress(OSError):  # it has left already
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection = (
            CurveConnection(peer, name, self._role, now, self._context, self._state_dir)
            if self._context
            else PlainConnection(peer, name, self._role, now)
        )
        self._events[connection] = {}
        self._watch(connection, connection.events())

    def _watch(self, connection: Connection, events: dict[int, int]) -> None:
        if events != self._events[connection]:
            for descriptor in self._events[connection]:
                self._epoll.unregister(descriptor)
                del self._owners[descriptor]
            for descriptor, mask in events.items():
                self._epoll.register(descriptor, mask)
                self._owners[descriptor] = connection
            self._events[connection] = events

    def _close(self, connection: Connection) -> None:
        self._watch(connection, {})
        del self._events[connection]
        connection.close()

    def _set_accepting(self, accepting: bool) -> None:
        if accepting != self._accepting:
            self._accepting = accepting
            for descriptor in self._sockets:
                if accepting:
                    self._epoll.register(descriptor, select.EPOLLIN)
                else:
                    self._epoll.unregister(descriptor)

    def _warn(self, what: str, why: str) -> None:
        """Once a minute for each cause."""
        if (now := time.monotonic()) >= self._next_warning.get(why, 0):
            self._next_warning[why] = now + WARNING_SECONDS
            log.warning("%s: %s: %s", self.endpoint, what, why)
