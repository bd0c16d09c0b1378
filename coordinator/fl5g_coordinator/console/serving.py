"""The console's socket and server. Its thread and event loop are its own, apart from the gateway's."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from fl5g_coordinator.console.app import Console
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.gateway.server import HttpServer, listen_on
from fl5g_coordinator.settings import DEFAULT_CONSOLE, CoordinatorSettings, check_certificate
from fl5g_shared.errors import ConfigError
from fl5g_shared.net import Address

MAX_CONNECTIONS = 256

log = logging.getLogger(__name__)


@contextmanager
def serve(coordinator: Coordinator, passed: socket.socket | None) -> Iterator[HttpServer | None]:
    """Gives None if the console is off. `passed` is systemd's socket."""
    settings = coordinator.settings
    if (listener := _listener(settings, passed)) is None:
        yield None
        return
    with listener:
        address = Address(*listener.getsockname()[:2])
        settings.require_console_tls(address)
        certificate, key = settings.console_certificate, settings.console_key
        if certificate:
            check_certificate(certificate, key)
        with HttpServer(
            "console", Console(coordinator).app(), listener, MAX_CONNECTIONS, certificate, key
        ) as server:
            coordinator.console_url = f"{'https' if certificate else 'http'}://{address}"
            log.info("the console is at %s", coordinator.console_url)
            yield server


def _listener(settings: CoordinatorSettings, passed: socket.socket | None) -> socket.socket | None:
    if not settings.console:
        return None
    try:
        return passed or listen_on(settings.console_address())
    except ConfigError as error:
        if settings.console != DEFAULT_CONSOLE:
            raise ConfigError(f"the console {error}") from error
        log.warning("no console is served: %s; choose another port with --console", error)
        return None
