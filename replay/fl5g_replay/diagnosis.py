"""What the kernel knows about the way to an agent, and ZeroMQ does not tell."""

import os
import socket
import stat
import struct
from contextlib import suppress
from pathlib import Path

DEAD_SECONDS = 30
DEAD_TRIES = 3
_TCP_INFO = struct.Struct("=2xBB52xI")  # tcpi_retransmits, tcpi_probes, tcpi_last_ack_recv
_DISCARD_UNSENT = struct.pack("ii", 1, 0)


def obstacle(endpoint: str) -> str | None:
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
    """End a TCP connection whose other host has stopped acknowledging, so that ZeroMQ dials again.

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
