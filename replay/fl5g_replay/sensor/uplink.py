"""The sensor's main loop: flows and heartbeats to the agent."""

import logging
import signal
import socket
import time

from fl5g_replay.link import Link
from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_replay.sensor.watch import Watch
from fl5g_shared.process.background import in_background
from fl5g_shared.process.display import printable
from fl5g_shared.process.notify import Notifier

HEARTBEAT_SECONDS = 1
GLANCE = 0.2
PARTING_SECONDS = 5
LOSS_REPORT_SECONDS = 60
LOSSES = ("packets_dropped_by_kernel", "records_dropped_by_argus", "records_dropped_by_sensor")

log = logging.getLogger(__name__)


class Sensor:
    def __init__(self, settings: SensorSettings, link: Link) -> None:
        name = settings.name or f"{socket.gethostname()}:{settings.interface or settings.attach}"
        self._origin = f"sensor:{printable(name)}"[:300]
        self._link, self._health, self._backlog = link, Health(), Backlog(settings.backlog_flows)
        self._watch = Watch(settings, self._health, self._backlog)
        self._next_heartbeat = self._next_loss_report = 0.0
        self._reported_losses = dict.fromkeys(LOSSES, 0)

    def run(self) -> None:
        """Until SIGTERM or SIGINT. The flows that Argus holds then are still sent."""
        notifier = Notifier()
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: self._watch.stop.set())
        watching = in_background(self._watch.keep)
        # One heartbeat from a sensor with a wrong setting would have the agent report it as down for good.
        while self._health.state == "starting" and not watching.done():
            time.sleep(GLANCE / 10)
        if not watching.done():
            notifier.ready()
        while not watching.done():
            notifier.feed()
            self._send_next(GLANCE)
            if time.monotonic() >= self._next_loss_report:
                self._report_losses()
        watching.result()
        notifier.stopping()
        self._part()

    def _send_next(self, seconds: float) -> None:
        if not self._link.ready(seconds):
            return
        flows = self._backlog.take(seconds)
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
            self._link.send(flows, self._origin, self._health.report(time.time(), self._backlog.size))
        elif flows is not None:
            self._link.send(flows, self._origin)

    def _part(self) -> None:
        deadline = time.monotonic() + PARTING_SECONDS
        while self._backlog.size and self._link.connected and time.monotonic() < deadline:
            self._send_next(GLANCE)
        self._health.state = "stopped"
        self._health.records_dropped_by_sensor += self._backlog.size
        self._report_losses()
        if self._link.ready(GLANCE):
            self._link.send(None, self._origin, self._health.report(time.time(), 0))
        if self._link.ready(GLANCE):
            self._link.flush(lambda: time.monotonic() > deadline)

    def _report_losses(self) -> None:
        """In the log too, since the agent may be the one that is missing."""
        losses = {name: getattr(self._health, name) for name in LOSSES}
        if losses != self._reported_losses:
            log.warning(
                "so far: %s", ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in losses.items() if n)
            )
            self._reported_losses, self._next_loss_report = losses, time.monotonic() + LOSS_REPORT_SECONDS
