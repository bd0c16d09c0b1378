"""Flows from an Argus that already runs, through ra, into the backlog."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress

from fl5g_replay.sender import KEEPALIVE_SECONDS
from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.settings import GTPU_PORT, SensorSettings
from fl5g_shared.capture.ra import Printer
from fl5g_shared.errors import Fl5gError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.reader import read_stream
from fl5g_shared.flows.schema import State
from fl5g_shared.service.children import in_background

CONNECT_SECONDS = 5
FINISH_SECONDS = 10
POLL_SECONDS = 0.2
BATCH_SECONDS = 0.01  # ra writes line by line, and a parse costs much the same for one line as for many

log = logging.getLogger(__name__)


class ArgusStats:
    """Reads the management records of an Argus that does its own capturing, over one connection.

    Each gives the packets received (as SrcPkts) and dropped (Sport), and the records written (DstPkts), since
    the one before. The first reaches back to before we connected, so it only starts the count.
    """

    def __init__(self, health: Health) -> None:
        self._health = health
        self._started = False
        self._missing = 0

    def note(self, parsed: ParsedBatch) -> None:
        reports = parsed.management
        if reports is not None:
            reports = reports.take(reports.state == State.CON)  # not those of its start and stop
            if len(reports) and not self._started:
                self._started, reports = True, reports.take(slice(1, None))
            self._health.packets += int(reports["SrcPkts"].sum())
            self._health.packets_dropped_by_kernel += int(reports["Sport"].sum())
            self._missing += int(reports["DstPkts"].sum())
        if self._started:
            self._missing -= len(parsed.flows) + parsed.rejected
        if self._missing > 0:
            self._health.records_dropped_by_argus += self._missing
            self._missing = 0


class AttachedSource:
    def __init__(self, settings: SensorSettings, health: Health, backlog: Backlog) -> None:
        self.name = f"the Argus at {settings.attach}"
        self._settings, self._health, self._backlog = settings, health, backlog

    def capture(self, stop: threading.Event, on_start: Callable[[], None]) -> None:
        with self._connected() as connection:
            records = connection.makefile("rb")
            with Printer(records) as printer:
                printer.done.add_done_callback(lambda _: records.close())
                on_start()
                reading = in_background(lambda: self._read(printer))
                while not wait([reading], POLL_SECONDS).done:
                    if stop.is_set():
                        _hang_up(connection)
                        wait([reading], FINISH_SECONDS)
                        return
                reading.result()
                printer.done.result()
        raise Fl5gError(f"{self.name} closed the connection")

    def pause(self) -> None:
        """Argus holds the open flows."""

    def finish(self) -> None:
        """Argus keeps the open flows."""

    @contextmanager
    def _connected(self) -> Iterator[socket.socket]:
        """We make the connection ourselves, because `ra -S` says nothing when its Argus has gone."""
        try:
            connection = socket.create_connection(self._settings.argus_address(), CONNECT_SECONDS)
        except OSError as error:
            raise Fl5gError(f"no Argus answers at {self._settings.attach}: {error}") from error
        with connection:
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
                connection.setsockopt(socket.IPPROTO_TCP, option, KEEPALIVE_SECONDS)
            try:
                connection.sendall(b"START: ")
                yield connection
            finally:
                _hang_up(connection)

    def _read(self, printer: Printer) -> None:
        health, stats, warned = self._health, ArgusStats(self._health), False
        with printer.output:
            if not printer.output.peek(1):
                return
            for parsed in read_stream(printer.output, "ra"):
                stats.note(parsed)
                if len(parsed.flows):
                    health.last_traffic = time.time()
                if not warned and (warned := GTPU_PORT in parsed.flows["Dport"]):
                    log.warning(
                        "this Argus sees GTP-U, and nothing inside it; use --interface to have it stripped"
                    )
                health.flows += len(parsed.flows)
                health.records_dropped_by_sensor += parsed.rejected + self._backlog.put(parsed.flows)
                time.sleep(BATCH_SECONDS)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # the other end was first
        connection.shutdown(socket.SHUT_RD)
