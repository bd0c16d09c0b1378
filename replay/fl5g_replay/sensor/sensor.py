"""The sensor: it keeps a capture running, queues its flows, and sends them to the agent with heartbeats."""

import logging
import socket
import threading
import time
from collections import deque
from concurrent.futures import wait
from functools import partial

from fl5g_replay.sender import MESSAGE_ROWS, FlowSender
from fl5g_replay.sensor import sources
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_replay.sensor.sources import Health
from fl5g_shared.capture.ra import Printer
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import read_stream
from fl5g_shared.service.backoff import Backoff
from fl5g_shared.service.children import in_background
from fl5g_shared.service.systemd import Signals

RESTART_SECONDS = 2
FINISH_SECONDS = 10
POLL_SECONDS = 0.2
BATCH_SECONDS = 0.01  # ra writes line by line, and a parse costs much the same for one line as for many
HEARTBEAT_SECONDS = 1
SHUTDOWN_SECONDS = 5
LOSS_REPORT_SECONDS = 60
LOSSES = ("packets_dropped_by_kernel", "records_dropped_by_argus", "records_dropped_by_sensor")

log = logging.getLogger(__name__)


class Backlog:
    """A queue of messages' worth of flows, between two threads. Over its limit, the oldest flows go."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._batches: deque[Flows] = deque()
        self._filled = threading.Condition()

    def put(self, flows: Flows) -> int:
        """Return how many flows that pushed out."""
        with self._filled:
            self.size += len(flows)
            if self._batches and len(self._batches[-1]) + len(flows) <= MESSAGE_ROWS:
                flows = Flows.concat([self._batches.pop(), flows])
            starts = range(0, len(flows), MESSAGE_ROWS)
            self._batches.extend(flows.take(slice(start, start + MESSAGE_ROWS)) for start in starts)
            dropped = max(0, self.size - self._limit)
            while (excess := self.size - self._limit) > 0:
                oldest = self._pop()
                if len(oldest) > excess:
                    self._batches.appendleft(oldest.take(slice(excess, None)))
                    self.size = self._limit
            self._filled.notify()
            return dropped

    def take(self, seconds: float) -> Flows | None:
        with self._filled:
            return self._pop() if self._filled.wait_for(lambda: self._batches, seconds) else None

    def _pop(self) -> Flows:
        oldest = self._batches.popleft()
        self.size -= len(oldest)
        return oldest


class CaptureSupervisor:
    def __init__(self, settings: SensorSettings, health: Health, backlog: Backlog) -> None:
        self.stop = threading.Event()
        warn = partial(log.warning, f"%s; trying again every {RESTART_SECONDS} s")
        self._backoff = Backoff(RESTART_SECONDS, RESTART_SECONDS, warn)
        self._settings, self._health, self._backlog = settings, health, backlog
        self._last_record = 0.0

    def run(self) -> None:
        """Run until `stop` is set. A wrong setting ends the first attempt, and nothing ends a later one."""
        health = self._health
        while not self.stop.is_set():
            try:
                self._run_once()
            except (Fl5gError, OSError) as error:
                if isinstance(error, ConfigError) and health.state == "starting":
                    raise
                self._backoff.fail(error)
                health.state, health.last_error = "down", str(error)
                self.stop.wait(self._backoff.pause)

    def _run_once(self) -> None:
        open_source = sources.own_argus if self._settings.interface else sources.running_argus
        with open_source(self._settings, self._health) as source, Printer(source.records) as printer:
            printer.done.add_done_callback(lambda _: source.records.close())
            self._health.restarts += self._health.state == "down"
            self._health.state, self._last_record = "capturing", time.monotonic()
            self._backoff.reset()
            log.info("reading %s", self._settings.interface or f"the Argus at {self._settings.attach}")
            self._follow(source, printer)

    def _follow(self, source: sources.CaptureSource, printer: Printer) -> None:
        reading = in_background(lambda: self._read(source, printer))
        while not wait([reading], POLL_SECONDS).done:
            if self.stop.is_set():
                source.finish()
                wait([reading], FINISH_SECONDS)
                return
            if time.monotonic() - self._last_record > source.max_silence:
                raise Fl5gError(f"argus and ra have given nothing for {source.max_silence:g} s")
        reading.result()
        printer.done.result()
        source.why_ended()

    def _read(self, source: sources.CaptureSource, printer: Printer) -> None:
        with printer.output:
            if not printer.output.peek(1):
                return
            for parsed in read_stream(printer.output, "ra"):
                self._last_record = time.monotonic()
                flows = source.traffic(parsed)
                self._health.flows += len(flows)
                self._health.records_dropped_by_sensor += parsed.rejected + self._backlog.put(flows)
                time.sleep(BATCH_SECONDS)


class Sensor:
    def __init__(self, settings: SensorSettings, sender: FlowSender) -> None:
        name = settings.name or f"{socket.gethostname()}:{settings.interface or settings.attach}"
        self._origin = f"sensor:{printable(name)}"[:300]
        self._sender, self._health, self._backlog = sender, Health(), Backlog(settings.backlog_flows)
        self._capture = CaptureSupervisor(settings, self._health, self._backlog)
        self._next_heartbeat = self._next_loss_report = 0.0
        self._reported_losses = dict.fromkeys(LOSSES, 0)

    def run(self) -> None:
        """Until SIGTERM or SIGINT. The flows that Argus holds then are still sent."""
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
        flows = self._backlog.take(seconds)
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
            self._sender.send(flows, self._origin, self._health.report(time.time(), self._backlog.size))
        elif flows is not None:
            self._sender.send(flows, self._origin)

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
