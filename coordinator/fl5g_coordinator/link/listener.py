"""The socket that stations dial, and the HTTPS server on it."""

import ipaddress
import logging
import os
import socket
import threading
from pathlib import Path
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from fl5g_coordinator.enrolment import certificates
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.kit import Address

FIRST_PASSED_DESCRIPTOR = 3
KEEP_ALIVE = 30

log = logging.getLogger(__name__)


def passed_sockets() -> dict[str, socket.socket]:
    """From systemd: `metrics`, if a socket has that FileDescriptorName, and `gateway` for any other."""
    count = int(os.environ.pop("LISTEN_FDS", "0"))
    names = dict(enumerate(os.environ.pop("LISTEN_FDNAMES", "").split(":")))
    if os.environ.pop("LISTEN_PID", "") != str(os.getpid()):
        return {}
    return {
        "metrics" if names.get(index) == "metrics" else "gateway": socket.socket(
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


class HttpsServer:
    """Serves on a thread of its own."""

    def __init__(self, app: ASGIApp, listener: socket.socket, certificate: Path) -> None:
        self._certificate = certificate
        self._loaded = certificate.stat().st_mtime_ns
        self.expires = certificates.expiry(certificate)
        self._config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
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
        self._server = uvicorn.Server(self._config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="gateway")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def take_up_renewal(self) -> None:
        """New connections get a certificate that has been replaced on disk."""
        if (changed := self._certificate.stat().st_mtime_ns) != self._loaded:
            self._loaded, self.expires = changed, certificates.expiry(self._certificate)
            assert self._config.ssl
            self._config.ssl.load_cert_chain(self._certificate)
            log.info("serving a renewed certificate")
