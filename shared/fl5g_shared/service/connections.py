"""A listening TCP socket that limits its connections in number, in time and in rate."""

import logging
import math
import socket
import threading
import time
from collections import Counter
from contextlib import suppress

FIRST_REQUEST_SECONDS = 10
RATE_SECONDS = 10
MAX_CLOSING = 16  # connections that were cut, and whose descriptors the server has yet to close
CLOSING_PAUSE, FAILURE_PAUSE = 0.001, 0.05
REPORT_SECONDS = 60

Peer = tuple[str, int]
log = logging.getLogger(__name__)


class LimitedListener(socket.socket):
    """Takes over a listening socket, for a server that calls `accept`, and `cut_overdue` now and then.

    A connection is cut after FIRST_REQUEST_SECONDS, whatever it sends, unless the server calls `keep`. At the
    limit a new connection takes the place of an old one, so idle ones cannot lock anybody out.
    """

    def __init__(self, listener: socket.socket, name: str, limit: int, rate: float = math.inf) -> None:
        """`rate` is how many attempts one address may make in RATE_SECONDS."""
        super().__init__(fileno=listener.detach())
        self.setblocking(False)
        self._name, self._limit, self._rate = name, limit, rate
        self._lock = threading.RLock()
        self._open: dict[_Connection, None] = {}  # oldest first
        self._closing: set[_Connection] = set()
        self._attempts: Counter[str] = Counter()
        self._next_rate_period = self._next_report = -math.inf

    def accept(self) -> tuple[socket.socket, Peer]:
        """Its only failure is BlockingIOError, after which a server tries again."""
        if len(self._closing) >= MAX_CLOSING:
            time.sleep(CLOSING_PAUSE)
            raise BlockingIOError
        try:
            accepted, address = super().accept()
        except BlockingIOError:
            raise
        except OSError as error:
            self._report(f"cannot accept a connection: {error.strerror}")
            time.sleep(FAILURE_PAUSE)
            raise BlockingIOError from error
        if not self._within_rate(address[0]):
            accepted.close()
            raise BlockingIOError
        connection = _Connection(accepted, address[:2], self)
        with self._lock:
            if len(self._open) >= self._limit:
                self._make_room()
            self._open[connection] = None
        return connection, address

    def keep(self, peer: Peer, seconds: float) -> None:
        """This peer has made a proper request. Give it so long from now, and cut others before it."""
        with self._lock:
            for connection in self._open:
                if connection.peer == peer:
                    connection.kept, connection.deadline = True, time.monotonic() + seconds

    def count_refusal(self, peer: Peer) -> None:
        """A refused request counts towards its address's rate, as a new connection does."""
        if not self._within_rate(peer[0]):
            with self._lock:
                self._cut(*(one for one in self._open if one.peer == peer))

    def cut_overdue(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._cut(*(one for one in self._open if one.deadline < now))

    def forget(self, connection: "_Connection") -> None:
        with self._lock:
            self._open.pop(connection, None)
            self._closing.discard(connection)

    def _make_room(self) -> None:
        """Cut the oldest connection of the address that has the most, sparing those that are kept."""
        candidates = [one for one in self._open if not one.kept] or list(self._open)
        [(host, _)] = Counter(one.peer[0] for one in candidates).most_common(1)
        self._cut(next(one for one in candidates if one.peer[0] == host))
        self._report(f"is at its limit of {self._limit:,} connections, and closes the oldest from {host}")

    def _cut(self, *connections: "_Connection") -> None:
        """The server sees the stream end, and closes the descriptor itself."""
        for connection in connections:
            del self._open[connection]
            self._closing.add(connection)
            with suppress(OSError):  # the peer was first
                connection.shutdown(socket.SHUT_RDWR)

    def _within_rate(self, host: str) -> bool:
        if (now := time.monotonic()) >= self._next_rate_period:
            self._attempts, self._next_rate_period = Counter(), now + RATE_SECONDS
        self._attempts[host] += 1
        if over := self._attempts[host] > self._rate:
            self._report(f"turns {host} away: it made over {self._rate:,} attempts in {RATE_SECONDS} s")
        return not over

    def _report(self, problem: str) -> None:
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + REPORT_SECONDS
            log.warning("the %s %s", self._name, problem)


class _Connection(socket.socket):
    def __init__(self, accepted: socket.socket, peer: Peer, listener: LimitedListener) -> None:
        super().__init__(fileno=accepted.detach())
        self.peer, self._listener = peer, listener
        self.kept, self.deadline = False, time.monotonic() + FIRST_REQUEST_SECONDS

    def close(self) -> None:
        self._listener.forget(self)
        super().close()
