"""The coordinator's process: its sockets, its signals and its main loop."""

import logging
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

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
from fl5g_shared.service.systemd import Notifier

TICK = 0.25
RENEWAL_CHECK_EVERY = 3600.0

log = logging.getLogger(__name__)


class Service:
    def __init__(self, state_dir: Path, load_settings: Callable[[], CoordinatorSettings]) -> None:
        self._state_dir, self._load_settings = state_dir, load_settings
        self._notifier = Notifier()
        self._signals: set[int] = set()
        self._next_renewal_check = 0.0

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: self._signals.add(received))
        with ExitStack() as stack:
            coordinator, https = self._start(stack)
            asked = stack.enter_context(status_socket.listening(self._state_dir))
            asking = select.poll()  # `select.select` fails on a descriptor above 1023
            asking.register(asked, select.POLLIN)
            self._notifier.ready()
            while not self._signals - {signal.SIGHUP}:
                if not https.alive:
                    raise StateError("the gateway has stopped")
                if signal.SIGHUP in self._signals:
                    self._reload(coordinator)
                self._poll_certificate(coordinator, https)
                coordinator.tick()
                self._notifier.feed()
                if asking.poll(1000 * TICK):
                    status_socket.answer(asked, lambda: status_of(coordinator, https.expires))
            self._notifier.stopping()

    def _start(self, stack: ExitStack) -> tuple[Coordinator, server.HttpsServer]:
        settings, scratch = self._load_settings(), self._state_dir / "scratch"
        dialled = Address.parse(pki.identity(self._state_dir).address)
        stack.enter_context(state.hold(self._state_dir))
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
        stack.enter_context(
            metrics.serve(
                passed.get("metrics", settings.metrics),
                lambda: metrics_of(read_status(self._state_dir)),
            )
        )
        log.info(
            "stations can dial %s; the global model is %d",
            dialled,
            coordinator.cache.checkpoint.global_version,
        )
        return coordinator, https

    def _reload(self, coordinator: Coordinator) -> None:
        self._signals.discard(signal.SIGHUP)
        self._notifier.reloading()
        try:
            coordinator.settings = self._load_settings()
            log.info("reloaded; the next run uses the new settings, and new addresses need a restart")
        except (Fl5gError, OSError) as error:
            coordinator.record_error(StateError(f"the settings are unchanged: {error}"))
        self._notifier.ready()

    def _poll_certificate(self, coordinator: Coordinator, https: server.HttpsServer) -> None:
        try:
            self._renew_if_due()
            https.reload_certificate()
        except (Fl5gError, OSError) as error:
            coordinator.record_error(StateError(f"the certificate was not renewed: {error}"))

    def _renew_if_due(self) -> None:
        if time.monotonic() >= self._next_renewal_check:
            self._next_renewal_check = time.monotonic() + RENEWAL_CHECK_EVERY
            if pki.renewal_due(self._state_dir):
                pki.renew(self._state_dir)
