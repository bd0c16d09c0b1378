"""The coordinator's process: its sockets, its signals and its main loop."""

import gc
import logging
import os
import select
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from fl5g_coordinator.backup import set_aside_damaged
from fl5g_coordinator.console import serving
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.gateway import server
from fl5g_coordinator.gateway.app import Gateway
from fl5g_coordinator.metrics import metrics_of, status_of
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_coordinator.status import read_status
from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.net import Address
from fl5g_shared.service import metrics, state, status_socket
from fl5g_shared.service.children import fresh_scratch
from fl5g_shared.service.systemd import Signals

TICK = 0.25
SWITCH_SECONDS = (
    0.001  # a page gives up the interpreter at each row that it reads, and waits this long for it
)
RENEWAL_CHECK_EVERY = 3600.0

log = logging.getLogger(__name__)


class Service:
    def __init__(self, state_dir: Path, load_settings: Callable[[], CoordinatorSettings]) -> None:
        self._state_dir, self._load_settings = state_dir, load_settings
        self._next_renewal_check = 0.0
        self._console: server.HttpServer | None = None

    def run(self) -> None:
        signals = Signals(lambda: self._reload(coordinator))
        with ExitStack() as stack:
            coordinator, https = self._start(stack)
            asked = stack.enter_context(status_socket.listening(self._state_dir))
            asking = select.poll()  # `select.select` fails on a descriptor above 1023
            asking.register(asked, select.POLLIN)
            sys.setswitchinterval(SWITCH_SECONDS)
            gc.freeze()  # a full collection would hold up every thread for 60 ms, to walk what was imported
            signals.notifier.ready()
            while signals.keep_running():
                for each in (https, self._console):
                    if each and not each.alive:
                        raise StateError(f"the {each.name} has stopped")
                self._poll_certificate(coordinator, https)
                coordinator.tick()
                if asking.poll(1000 * TICK):
                    status_socket.answer(asked, lambda: status_of(coordinator, https.expires))

    def _start(self, stack: ExitStack) -> tuple[Coordinator, server.HttpsServer]:
        settings, scratch = self._load_settings(), self._state_dir / "scratch"
        dialled = Address.parse(pki.identity(self._state_dir).address)
        stack.enter_context(state.hold(self._state_dir))
        set_aside_damaged(self._state_dir)
        passed = server.passed_sockets()
        local = Address.parse(settings.listen) if settings.listen else server.default_listen(dialled)
        port = stack.enter_context(passed.get("gateway") or server.listen_on(local))
        if (bound := port.getsockname()[1]) != dialled.port and "gateway" in passed:
            log.warning("systemd's socket is on port %d, but stations dial %s", bound, dialled)
        os.environ.update(fresh_scratch(scratch))
        coordinator = Coordinator(self._state_dir, settings, scratch)
        stack.enter_context(closing(coordinator.supervisor))
        certificate = pki.certificate_file(self._state_dir)
        self._renew_if_due()
        https = stack.enter_context(server.HttpsServer(Gateway(coordinator).app(), port, certificate))
        stack.callback(coordinator.supervisor.notices.release)
        stack.enter_context(
            metrics.serve(
                passed.get("metrics", settings.metrics),
                lambda: metrics_of(read_status(self._state_dir)),
            )
        )
        self._console = stack.enter_context(serving.serve(coordinator, passed.get("console")))
        log.info(
            "stations can dial %s; the global model is %d",
            dialled,
            coordinator.cache.checkpoint.global_version,
        )
        return coordinator, https

    def _reload(self, coordinator: Coordinator) -> None:
        try:
            coordinator.settings = self._load_settings()
            log.info("reloaded; the next run uses the new settings, and new addresses need a restart")
        except (Fl5gError, OSError) as error:
            coordinator.record_error(StateError(f"the settings are unchanged: {error}"))

    def _poll_certificate(self, coordinator: Coordinator, https: server.HttpsServer) -> None:
        try:
            self._renew_if_due()
            https.reload_certificate()
            if self._console:
                self._console.reload_certificate()
        except (Fl5gError, OSError) as error:
            coordinator.record_error(StateError(f"the certificate was not renewed: {error}"))

    def _renew_if_due(self) -> None:
        if time.monotonic() >= self._next_renewal_check:
            self._next_renewal_check = time.monotonic() + RENEWAL_CHECK_EVERY
            if pki.renewal_due(self._state_dir):
                pki.renew(self._state_dir)
