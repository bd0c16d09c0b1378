"""The sensor: it keeps a capture running, queues its flows, and sends them to the agent with heartbeats."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from fl5g_replay.sender import FlowSender
from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.service.backoff import Backoff
from fl5g_shared.service.children import in_background
from fl5g_shared.service.systemd import Signals

FIRST_RESTART_SECONDS, RESTART_SECONDS = 0.25, 2
POLL_SECONDS = 0.2
HEARTBEAT_SECONDS = 1
SHUTDOWN_SECONDS = 5
LOSS_REPORT_SECONDS = 60
LOSSES = (
    "packets_dropped_by_kernel",
    "packets_dropped_by_sensor",
    "records_dropped_by_argus",
    "records_dropped_by_sensor",
)

log = logging.getLogger(__name__)


class Source(Protocol):
    """It fills the backlog, and keeps the counters in the sensor's health."""

    name: str

    def capture(self, stop: threading.Event, on_start: Callable[[], None]) -> None:
        """One attempt. It returns once `stop` is set, or raises why it could not go on."""

    def pause(self) -> None:
        """Between attempts: queue the flows that are due."""

    def finish(self) -> None:
        """After the last attempt: queue the flows that are still open."""


SourceMaker = Callable[[SensorSettings, Health, Backlog], Source]


class CaptureSupervisor:
    def __init__(self, source: Source, health: Health) -> None:
        self.stop = threading.Event()
        warn = partial(log.warning, f"%s; trying again every {RESTART_SECONDS} s")
        self._backoff = Backoff(FIRST_RESTART_SECONDS, RESTART_SECONDS, warn)
        self._source, self._health = source, health
        self._started = 0.0

    def run(self) -> None:
        """Run until `stop` is set. A wrong setting ends the first attempt, and nothing ends a later one."""
        health = self._health
        while not self.stop.is_set():
            try:
                self._source.capture(self.stop, self._on_start)
            except (Fl5gError, OSError) as error:
                if isinstance(error, ConfigError) and health.state == "starting":
                    raise
                if health.state == "capturing" and time.monotonic() - self._started > RESTART_SECONDS:
                    self._backoff.reset()
                self._backoff.fail(error)
                health.state, health.last_error = "down", str(error)
                self.stop.wait(self._backoff.pause)
                self._source.pause()
        self._source.finish()

    def _on_start(self) -> None:
        self._health.restarts += self._health.state == "down"
        self._health.state, self._started = "capturing", time.monotonic()
        log.info("reading %s", self._source.name)


class Sensor:
    def __init__(self, settings: SensorSettings, sender: FlowSender, make_source: SourceMaker) -> None:
        name = settings.name or f"{socket.gethostname()}:{settings.source}"
        self._origin = f"sensor:{printable(name)}"[:300]
        self._sender, self._health, self._backlog = sender, Health(), Backlog(settings.backlog_flows)
        self._capture = CaptureSupervisor(make_source(settings, self._health, self._backlog), self._health)
        self._next_heartbeat = self._next_loss_report = 0.0
        self._reported_losses = dict.fromkeys(LOSSES, 0)

    def run(self) -> None:
        """Until SIGTERM or SIGINT. The flows that are open then are still sent."""
        signals = Signals()
        capturing = in_background(self._capture.run)
        # One heartbeat from a sensor with a wrong setting would have the agent report it as down for good.
        while self._health.state == "starting" and not capturing.done():
            time.sleep(POLL_SECONDS / 10)
        if not capturing.done():
            signals.notifier.ready()
        while not capturing.done():
            if not signals.keep_running():
                self._capture.stop.set()
            self._send_next(POLL_SECONDS)
            if time.monotonic() >= self._next_loss_report:
                self._report_losses()
        capturing.result()
        self._shut_down()

    def _send_next(self, seconds: float) -> None:
        if not self._sender.ready(seconds):
            return
        # Flows wait for the events before them, or a TEID's last holder could be named for its next.
        message = None if self._backlog.sessions else self._backlog.take(seconds, time.monotonic())
        flows, early = message or (None, False)
        health, sessions = None, self._backlog.take_sessions()
        if sessions or time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
            health = self._health.report(time.time(), self._backlog.size)
        if flows is not None or health:
            self._sender.send(flows, self._origin, health, early=early, sessions=sessions)

    def _shut_down(self) -> None:
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        while self._backlog.size and self._sender.connected and time.monotonic() < deadline:
            self._send_next(POLL_SECONDS)
        self._health.state = "stopped"
        self._health.records_dropped_by_sensor += self._backlog.size
        self._report_losses()
        if self._sender.ready(POLL_SECONDS):
            self._sender.send(None, self._origin, self._health.report(time.time(), 0))
        if self._sender.ready(POLL_SECONDS):
            self._sender.flush(lambda: time.monotonic() > deadline)

    def _report_losses(self) -> None:
        """In the log too, since the agent may be the one that is missing."""
        losses = {name: getattr(self._health, name) for name in LOSSES}
        if losses != self._reported_losses:
            log.warning(
                "so far: %s", ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in losses.items() if n)
            )
            self._reported_losses, self._next_loss_report = losses, time.monotonic() + LOSS_REPORT_SECONDS
