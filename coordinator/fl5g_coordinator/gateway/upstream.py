"""The gateway's HTTPS client for the SuperLink: a few kept connections, which callers take in turn.

httpx would take two thirds of the gateway's processor time, and far more once many requests wait for it.
"""

import asyncio
import ssl
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import h11

from fl5g_shared.net import Address

CONNECTIONS = 8  # the SuperLink is one Python process, and its ServerApp must get a turn
KEEP_ALIVE = 4  # the SuperLink closes an idle connection after 5 s
TIMEOUT = 20  # including the wait for a connection
READ_BYTES = 2**18
LARGE_BYTES = 2**16

Headers = Sequence[tuple[bytes, bytes]]


class Unreachable(Exception):
    """The SuperLink gave no whole reply in time."""


class Reply(NamedTuple):
    status: int
    content_type: str | None
    body: bytes

    @property
    def is_success(self) -> bool:
        return self.status == HTTPStatus.OK


class Upstream:
    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._idle: list[_Connection] = []
        self._last_large: Reply | None = None

    async def post(self, address: Address, path: str, headers: Headers, body: bytes) -> Reply:
        try:
            async with asyncio.timeout(TIMEOUT), self._turns:
                connection = await self._connection(address)
                try:
                    return self._shared(await connection.post(path, headers, body))
                finally:
                    self._idle.append(connection)
                    connection.close_unless_reusable()
        except (OSError, h11.ProtocolError) as error:
            raise Unreachable from error

    def _shared(self, reply: Reply) -> Reply:
        """Every station is sent the same model. Keep one copy, however many slow ones are downloading it."""
        if len(reply.body) < LARGE_BYTES:
            return reply
        if self._last_large is None or reply != self._last_large:
            self._last_large = reply
        return self._last_large

    async def _connection(self, address: Address) -> "_Connection":
        while self._idle:
            if (connection := self._idle.pop()).is_usable(address):
                return connection
            connection.close()
        return _Connection(address, *await asyncio.open_connection(*address, ssl=self._tls))


class _Connection:
    def __init__(self, address: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._address, self._reader, self._writer = address, reader, writer
        self._http = h11.Connection(h11.CLIENT)
        self._used = time.monotonic()

    def is_usable(self, address: Address) -> bool:
        is_open = not (self._writer.is_closing() or self._reader.at_eof())
        return is_open and address == self._address and time.monotonic() - self._used < KEEP_ALIVE

    async def post(self, path: str, headers: Headers, body: bytes) -> Reply:
        framing = [(b"host", str(self._address).encode()), (b"content-length", b"%d" % len(body))]
        request = h11.Request(method="POST", target=path, headers=[*framing, *headers])
        sent = self._http.send(request), self._http.send(h11.Data(body)), self._http.send(h11.EndOfMessage())
        self._writer.write(b"".join(filter(None, sent)))
        response, parts = None, []
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                response = event
            elif isinstance(event, h11.Data):
                parts.append(event.data)
            else:  # h11 raises if the stream ends here
                self._http.receive_data(await self._reader.read(READ_BYTES))
        assert response
        content_type = dict(response.headers).get(b"content-type", b"").decode()
        return Reply(response.status_code, content_type or None, b"".join(parts))

    def close_unless_reusable(self) -> None:
        if self._http.our_state is self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
            self._used = time.monotonic()
        else:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()
