"""A sender's connection to an agent."""

import logging
import os
import select
import socket
import stat
import struct
import termios
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import zmq
from zmq.utils.monitor import recv_monitor_message

from fl5g_shared import curve, wire
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.net import queued_bytes
from fl5g_shared.sessions.events import Event

MESSAGE_ROWS = 8192
QUIET_SECONDS = 0.5  # of waiting for an agent, before saying so
KEEPALIVE_SECONDS = 15
CONNECT_MS = 10_000  # or the kernel's tries would come up to a minute apart
DEAD_CHECK_SECONDS = 1
STALLED_SECONDS = 0.5
LINGER_MS = 1000
DEAD_SECONDS = 30
DEAD_TRIES = 3

_TCP_INFO = struct.Struct("=2xBB52xI")  # tcpi_retransmits, tcpi_probes, tcpi_last_ack_recv
_DISCARD_UNSENT = struct.pack("ii", 1, 0)
_REFUSALS = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "this key is not enrolled there; see `fl5g-agent keys list`",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: (
        "the handshake failed. Check that --to is the agent's `listen` address, "
        "and give --key only if that address is not local"
    ),
}
_PROGRESS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL

log = logging.getLogger(__name__)


class FlowSender:
    """A PUSH socket that numbers its messages, queues one at most, and knows whether an agent is there."""

    def __init__(self, endpoint: str, key_file: Path | None) -> None:
        if reason := why_unreachable(endpoint):
            raise ConfigError(f"cannot connect to {endpoint}: {reason}")
        self.endpoint = endpoint
        self.connected = False
        self.messages = self.interruptions = 0
        self._sender_id = uuid.uuid4().hex
        self._descriptor = -1
        self._disconnected_since = time.monotonic()
        self._next_dead_check = 0.0
        self._handshake_error = self._reported = ""
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.PUSH)
        socket.sndhwm = 1
        socket.connect_timeout = CONNECT_MS
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = KEEPALIVE_SECONDS
        self._events = socket.get_monitor_socket(_PROGRESS | zmq.EVENT_DISCONNECTED | sum(_REFUSALS))
        curve.secure_client(socket, endpoint, key_file)
        try:
            socket.connect(wire.reachable(endpoint))
        except zmq.ZMQError as error:
            raise ConfigError(f"cannot connect to {endpoint}: {zmq.strerror(error.errno or 0)}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.destroy(linger=LINGER_MS if self.connected else 0)

    def ready(self, seconds: float) -> bool:
        """Wait that long at most until an agent is there and `send` would not block."""
        watched = [(self._events, zmq.POLLIN), (self._socket, zmq.POLLOUT if self.connected else 0)]
        active = dict(zmq.zmq_poll(watched, int(1000 * seconds)))
        if self._events in active:
            self._on_event(recv_monitor_message(self._events))
            return self.ready(0)
        overdue = not self.connected and time.monotonic() - self._disconnected_since > QUIET_SECONDS
        if overdue and (reason := self.why_disconnected()) != self._reported:
            log.warning("%s: %s; waiting", self.endpoint, reason)
            self._reported = reason
        if (
            self.connected
            and self.endpoint.startswith("tcp://")
            and time.monotonic() >= self._next_dead_check
        ):
            self._next_dead_check = time.monotonic() + DEAD_CHECK_SECONDS
            end_if_dead(self._descriptor)
        return self._socket in active

    def why_disconnected(self) -> str:
        remote = "" if curve.is_local(self.endpoint) else ", or its host cannot be found or reached"
        return why_unreachable(self.endpoint) or self._handshake_error or f"no agent listens{remote}"

    def send(
        self,
        flows: Flows | None,
        origin: str,
        health: dict[str, Any] | None = None,
        *,
        early: bool = False,
        sessions: tuple[Event, ...] = (),
    ) -> None:
        """Call it only after `ready`."""
        self._socket.send_multipart(
            wire.encode(
                flows,
                wire.Metadata(origin, self._sender_id, self.messages, health, early=early, sessions=sessions),
            )
        )
        self.messages += 1

    def flush(self, give_up: Callable[[], bool]) -> None:
        """Wait until the agent's end has taken every byte. Call it only after `ready`.

        ZeroMQ's linger is not enough. It counts a message as sent once the kernel has it, and so cannot
        tell that an agent died with the last flows unread.
        """
        began, interruptions = time.monotonic(), self.interruptions
        while self.ready(0) and self._unread() and not give_up():
            time.sleep(0.001)
        # One that leaves at once has most likely read it all, between two polls.
        if self.interruptions > interruptions and time.monotonic() - began > STALLED_SECONDS:
            raise Fl5gError(f"the agent at {self.endpoint} left before it had read the last flows")

    def _unread(self) -> bool:
        """Also true once the connection has ended, until ZeroMQ's event says so."""
        ending = select.poll()
        ending.register(self._descriptor, select.POLLHUP)
        try:
            # In this order: the kernel marks a hang-up first, and then throws away what was queued.
            return queued_bytes(self._descriptor, termios.TIOCOUTQ) > 0 or bool(ending.poll(0))
        except OSError:  # ZeroMQ has just closed it
            return True

    def _on_event(self, report: Any) -> None:
        match report["event"]:
            case zmq.EVENT_CONNECTED:
                self._descriptor = report["value"]
            case zmq.EVENT_HANDSHAKE_SUCCEEDED:
                if self._reported:
                    log.info("%s: an agent listens now", self.endpoint)
                self.connected, self._handshake_error, self._reported = True, "", ""
            case zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
                self._handshake_error = "the other end does not finish the handshake (is --key this agent's?)"
            case zmq.EVENT_DISCONNECTED if self.connected:
                log.warning("%s: the agent went away; it counts what was lost on the way", self.endpoint)
                self.connected, self._disconnected_since = False, time.monotonic()
                self.interruptions += 1
            case refusal if refusal in _REFUSALS:
                raise ConfigError(f"{self.endpoint} refused the connection: {_REFUSALS[refusal]}")


def why_unreachable(endpoint: str) -> str | None:
    """Why this process cannot open a Unix socket, whether or not an agent runs."""
    if not endpoint.startswith("ipc://"):
        return None
    path = Path(endpoint.removeprefix("ipc://"))
    try:
        if not stat.S_ISSOCK(path.stat().st_mode):
            return "this is not a socket"
    except FileNotFoundError:
        return None
    except OSError as error:
        return os.strerror(error.errno or 0).lower()
    return None if os.access(path, os.W_OK, effective_ids=True) else "permission denied"


def end_if_dead(descriptor: int) -> None:
    """End a TCP connection whose other host has stopped acknowledging, so that ZeroMQ reconnects.

    ZeroMQ's heartbeat and TCP_MAXRT would also end one that a busy or stopped agent only holds back, and lose
    the flows in it. That agent's host still answers the kernel's probes.
    """
    # ZeroMQ may have just closed the descriptor.
    with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, probes, silent_ms = _TCP_INFO.unpack(info)
        if max(retransmits, probes) >= DEAD_TRIES and silent_ms > 1000 * DEAD_SECONDS:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)
            connection.shutdown(socket.SHUT_RDWR)
