"""The socket that stations dial, and the server that the gateway and the console each run."""

import ipaddress
import logging
import os
import resource
import socket
import threading
from asyncio import sslproto
from functools import partial
from pathlib import Path
from typing import Self

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.settings import check_certificate
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import WatchedFile
from fl5g_shared.net import Address
from fl5g_shared.service.connections import LimitedListener

FIRST_PASSED_DESCRIPTOR = 3
KEEP_ALIVE = 30
MAX_CONNECTIONS = 2048  # a station has two when idle, and up to five in a round; an idle one takes 0.1 MB
RATE = 4000  # for each address, in 10 s, in which a station connects once, or five times in a round
PIECE_BYTES = 2**15  # TLS keeps buffers as large as the most that a connection has read or written at once
OPEN_FILES = 8192
REQUEST_SECONDS = 120
ADMIT = "fl5g.admit"  # in a request's scope: what the app calls once it knows who the caller is

log = logging.getLogger(__name__)


def passed_sockets() -> dict[str, socket.socket]:
    """From systemd: `metrics` and `console` by their FileDescriptorName, and `gateway` for any other."""
    count = int(os.environ.pop("LISTEN_FDS", "0"))
    names = dict(enumerate(os.environ.pop("LISTEN_FDNAMES", "").split(":")))
    if os.environ.pop("LISTEN_PID", "") != str(os.getpid()):
        return {}
    return {
        names[index] if names.get(index) in ("metrics", "console") else "gateway": socket.socket(
            fileno=FIRST_PASSED_DESCRIPTOR + index
        )
        for index in range(count)
    }


def default_listen(dialled: Address) -> Address:
    """Loopback if that is what stations dial. Otherwise every interface: the host may be behind NAT."""
    try:
        host = ipaddress.ip_address("127.0.0.1" if dialled.host == "localhost" else dialled.host)
    except ValueError:
        return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", dialled.port)
    everywhere = "::" if host.version == 6 else "0.0.0.0"
    return Address(str(host) if host.is_loopback else everywhere, dialled.port)


def listen_on(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, dualstack_ipv6=address.host == "::")
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from error


def _connection_limit() -> int:
    """Raise the soft limit on open files if that is allowed, and leave half of them for other uses."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_CONNECTIONS, soft // 2)


async def _send_in_pieces(send: Send, message: Message) -> None:
    body, start = message.get("body", b""), 0
    while len(body) - start > PIECE_BYTES:
        await send({**message, "body": body[start : start + PIECE_BYTES], "more_body": True})
        start += PIECE_BYTES
    await send({**message, "body": body[start:]} if start else message)


class HttpServer:
    """Serves on a thread of its own. With a `certificate` it speaks TLS; that file may hold the key too."""

    def __init__(
        self,
        name: str,
        app: ASGIApp,
        listener: socket.socket,
        limit: int,
        certificate: Path | None = None,
        key: Path | None = None,
    ) -> None:
        self.name, self._app, self._key = name, app, key
        self._listener = LimitedListener(listener, name, limit, RATE)
        self._tls_files = [WatchedFile(path) for path in (certificate, key) if path]
        for file in self._tls_files:
            file.changed()
        self._stale = False  # stays true after a reload that fails
        self._config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            loop="asyncio",  # uvloop would not call the listener's `accept`
            http="h11",  # httptools takes headers of any size
            callback_notify=self._each_second,
            timeout_notify=0,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_config=None,
            log_level="error",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=1,
        )
        self._config.load()
        sslproto.SSLProtocol.max_size = PIECE_BYTES
        self._server = uvicorn.Server(self._config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), name=name)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def reload_certificate(self) -> None:
        """New connections get a certificate that has been replaced on disk."""
        for file in self._tls_files:
            self._stale |= file.changed()
        if self._stale:
            certificate = self._tls_files[0].path
            self._check_certificate(certificate)
            assert self._config.ssl
            self._config.ssl.load_cert_chain(certificate, self._key)
            self._stale = False
            log.info("the %s is serving a renewed certificate", self.name)

    def _check_certificate(self, certificate: Path) -> None:
        """A load that fails halfway would leave the server with no usable certificate."""
        check_certificate(certificate, self._key)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer, admitted = scope["client"] or ("", 0), False

        def admit() -> None:
            nonlocal admitted
            admitted = True
            self._listener.keep(peer, REQUEST_SECONDS)

        await self._app({**scope, ADMIT: admit}, receive, partial(_send_in_pieces, send))
        if not admitted:
            self._listener.count_refusal(peer)

    async def _each_second(self) -> None:
        self._listener.cut_overdue()


class HttpsServer(HttpServer):
    """The gateway's, with the federation's own certificate."""

    def __init__(self, app: ASGIApp, listener: socket.socket, certificate: Path) -> None:
        self.expires = pki.expiry(certificate)
        super().__init__("gateway", app, listener, _connection_limit(), certificate)

    def _check_certificate(self, certificate: Path) -> None:
        self.expires = pki.expiry(certificate)
