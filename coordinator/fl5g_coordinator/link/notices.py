"""The gateway and the ServerApp tell each other when the SuperLink has something for the other.

Flower can only be polled, and a poll costs the SuperLink as much as any other request. Two hundred stations
that are each polled for would leave it no time for their messages. A notice is only a reason to ask it.
"""

import asyncio
import os
import select
import socket
from collections.abc import Mapping
from contextlib import suppress

from fl5g_shared.errors import StateError

VARIABLE = "FL5G_NOTICES"
MAX_NOTICE_BYTES = 1024


class GatewayNotices:
    """Lasts as long as the coordinator. `pushed` and `wait` are for the gateway's event loop."""

    def __init__(self) -> None:
        self._socket, self.server_app_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self.pushed = asyncio.Event()  # set, and replaced, when the ServerApp has pushed messages
        self._released = False

    def environment(self) -> dict[str, str]:
        """For a ServerApp that inherits `server_app_end`."""
        return {VARIABLE: str(self.server_app_end.fileno())}

    def replied(self, station: str) -> None:
        with suppress(BlockingIOError):  # the ServerApp also polls, slowly
            self._socket.send(station.encode())

    async def wait(self, pushed: asyncio.Event, until: float) -> bool:
        """Whether messages were pushed after `pushed` was current, and before this time of the loop."""
        if self._released:
            return False
        asyncio.get_running_loop().add_reader(self._socket, self._read)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await pushed.wait()
        return pushed.is_set() and not self._released

    def release(self) -> None:
        """End every wait, for good. Any thread may call this."""
        self._socket.shutdown(socket.SHUT_RD)

    def _read(self) -> None:
        if not self._socket.recv(MAX_NOTICE_BYTES):
            self._released = True
            asyncio.get_running_loop().remove_reader(self._socket)
        self.pushed.set()
        self.pushed = asyncio.Event()


class ServerAppNotices:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._socket = socket.socket(fileno=os.dup(int(environment[VARIABLE])))
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def pushed(self) -> None:
        with suppress(BlockingIOError):  # unread ones say the same
            self._socket.send(b"pushed", socket.MSG_DONTWAIT)

    def replied(self, timeout: float) -> list[str]:
        """The stations that have finished with a message since the last call. Waits for the first."""
        names: list[str] = []
        while self._poll.poll(0 if names else 1000 * timeout):
            if not (notice := self._socket.recv(MAX_NOTICE_BYTES)):
                raise StateError("the coordinator has ended")
            names.append(notice.decode())
        return names
