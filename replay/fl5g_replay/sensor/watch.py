"""Keeping Argus and ra running, and their flows coming."""

import logging
import threading
import time
from concurrent.futures import wait

from fl5g_replay.sensor import taps
from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.capture.ra import Printer
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.process.background import in_background
from fl5g_shared.reading.files import read_stream

RESTART_SECONDS = 2
FINISH_SECONDS = 10
GLANCE = 0.2
GATHER_SECONDS = 0.01  # ra writes line by line, and a parse costs much the same for one line as for many

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, settings: SensorSettings, health: Health, backlog: Backlog) -> None:
        self.stop = threading.Event()
        self._settings, self._health, self._backlog = settings, health, backlog
        self._last_heard = 0.0

    def keep(self) -> None:
        """Run until `stop` is set. A wrong setting ends the first attempt, and nothing ends a later one."""
        health = self._health
        while not self.stop.is_set():
            try:
                self._run_once()
            except (Fl5gError, OSError) as error:
                if isinstance(error, ConfigError) and health.state == "starting":
                    raise
                if health.state != "down" or health.last_error != str(error):
                    log.warning("%s; trying again every %d s", error, RESTART_SECONDS)
                health.state, health.last_error = "down", str(error)
                self.stop.wait(RESTART_SECONDS)

    def _run_once(self) -> None:
        open_tap = taps.own_argus if self._settings.interface else taps.running_argus
        with open_tap(self._settings, self._health) as tap, Printer(tap.records) as printer:
            printer.done.add_done_callback(lambda _: tap.records.close())
            self._health.restarts += self._health.state == "down"
            self._health.state, self._last_heard = "capturing", time.monotonic()
            log.info("reading %s", self._settings.interface or f"the Argus at {self._settings.attach}")
            self._follow(tap, printer)

    def _follow(self, tap: taps.Tap, printer: Printer) -> None:
        reading = in_background(lambda: self._read(tap, printer))
        while not wait([reading], GLANCE).done:
            if self.stop.is_set():
                tap.finish()
                wait([reading], FINISH_SECONDS)
                return
            if time.monotonic() - self._last_heard > tap.max_silence:
                raise Fl5gError(f"argus and ra have given nothing for {tap.max_silence:g} s")
        reading.result()
        printer.done.result()
        tap.why_ended()

    def _read(self, tap: taps.Tap, printer: Printer) -> None:
        with printer.output:
            if not printer.output.peek(1):
                return
            for reading in read_stream(printer.output, "ra"):
                self._last_heard = time.monotonic()
                flows = tap.traffic(reading)
                self._health.flows += len(flows)
                self._health.records_dropped_by_sensor += reading.rejected + self._backlog.put(flows)
                time.sleep(GATHER_SECONDS)
