"""The coordinator's process: its sockets, its signals and its main loop."""

import logging
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from fl5g_coordinator import overview
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.enrolment import trust
from fl5g_coordinator.link import listener
from fl5g_coordinator.link.gateway import Gateway
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_coordinator.status import read_status
from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.federation.kit import Address
from fl5g_shared.process import metrics, state, status_socket
from fl5g_shared.process.notify import Notifier
from fl5g_shared.process.scratch import fresh_scratch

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
            coordinator, server = self._start(stack)
            asked = stack.enter_context(status_socket.listening(self._state_dir))
            asking = select.poll()  # `select.select` fails on a descriptor above 1023
            asking.register(asked, select.POLLIN)
            self._notifier.ready()
            while not self._signals - {signal.SIGHUP}:
                if not server.alive:
                    raise StateError("the gateway has stopped")
                if signal.SIGHUP in self._signals:
                    self._reload(coordinator)
                self._tend_certificate(coordinator, server)
                coordinator.tick()
                self._notifier.feed()
                if asking.poll(1000 * TICK):
                    status_socket.answer(asked, lambda: overview.status_of(coordinator, server.expires))
            self._notifier.stopping()

    def _start(self, stack: ExitStack) -> tuple[Coordinator, listener.HttpsServer]:
        settings, scratch = self._load_settings(), self._state_dir / "scratch"
        dialled = Address.parse(trust.identity(self._state_dir).address)
        stack.enter_context(state.hold(self._state_dir))
        passed = listener.passed_sockets()
        local = Address.parse(settings.listen) if settings.listen else listener.default_listen(dialled)
        port = stack.enter_context(passed.get("gateway") or listener.listen_on(local))
        if (bound := port.getsockname()[1]) != dialled.port and "gateway" in passed:
            log.warning("systemd's socket is on port %d, but stations dial %s", bound, dialled)
        os.environ.update(fresh_scratch(scratch))
        coordinator = Coordinator(self._state_dir, settings, scratch)
        stack.enter_context(closing(coordinator.keeper))
        certificate = trust.certificate_file(self._state_dir)
        self._renew_if_due()
        server = stack.enter_context(listener.HttpsServer(Gateway(coordinator).app(), port, certificate))
        stack.enter_context(
            metrics.serve(
                passed.get("metrics", settings.metrics),
                lambda: overview.metrics_of(read_status(self._state_dir)),
            )
        )
        log.info(
            "stations can dial %s; the leading model is %d", dialled, coordinator.progress.checkpoint.head
        )
        return coordinator, server

    def _reload(self, coordinator: Coordinator) -> None:
        self._signals.discard(signal.SIGHUP)
        self._notifier.reloading()
        try:
            coordinator.settings = self._load_settings()
            log.info("reloaded; the next run uses the new settings, and new addresses need a restart")
        except (Fl5gError, OSError) as error:
            coordinator.note(StateError(f"the settings are unchanged: {error}"))
        self._notifier.ready()

    def _tend_certificate(self, coordinator: Coordinator, server: listener.HttpsServer) -> None:
        try:
            self._renew_if_due()
            server.take_up_renewal()
        except (Fl5gError, OSError) as error:
            coordinator.note(StateError(f"the certificate was not renewed: {error}"))

    def _renew_if_due(self) -> None:
        if time.monotonic() >= self._next_renewal_check:
            self._next_renewal_check = time.monotonic() + RENEWAL_CHECK_EVERY
            if trust.renewal_due(self._state_dir):
                trust.renew(self._state_dir)
