"""Where a sensor's records come from (its own Argus, or one that already runs), and its counters."""

import io
import logging
import math
import socket
import struct
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

import pyarrow.compute as pc

from fl5g_replay.sender import KEEPALIVE_SECONDS
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.capture import argus, libpcap
from fl5g_shared.capture.gtpu import GTPU_PORT, Stripper
from fl5g_shared.errors import Fl5gError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.schema import State

IDLE_SECONDS = 15
# On a pipe, Argus's time moves only with packets, so a flow on a quiet link would never be reported. It is
# therefore given a frame of ours at each tick. Their flow shows that Argus is alive, and is not sent on.
TICK = 0.1
TICK_SOURCE = "02:66:6c:35:67:00"
TICK_FRAME = bytes.fromhex(f"02666c356701 {TICK_SOURCE.replace(':', '')} 88b5").ljust(60, b"\0")
MISSED_REPORTS = 4
CONNECT_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass
class Health:
    """Counters since the sensor started. Only one thread at a time writes any one of them."""

    state: Literal["starting", "capturing", "down", "stopped"] = "starting"
    packets: int = 0
    gtpu_packets: int = 0
    flows: int = 0
    packets_dropped_by_kernel: int = 0
    records_dropped_by_argus: int = 0
    records_dropped_by_sensor: int = 0
    restarts: int = 0
    last_traffic: float | None = None
    last_error: str | None = None

    def report(self, now: float, backlog: int) -> dict[str, Any]:
        idle = self.state == "capturing" and now - (self.last_traffic or 0) > IDLE_SECONDS
        error = {"down": self.last_error, "stopped": "it was stopped"}.get(self.state)
        return asdict(self) | {"state": "idle" if idle else self.state, "error": error, "backlog": backlog}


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


@dataclass(frozen=True)
class CaptureSource:
    records: io.BufferedIOBase
    traffic: Callable[[ParsedBatch], Flows]  # the flows to pass on; it also updates the counters
    finish: Callable[[], None]  # makes the records end
    why_ended: Callable[[], None]  # raises the cause, once they have
    max_silence: float = math.inf


@contextmanager
def own_argus(settings: SensorSettings, health: Health) -> Iterator[CaptureSource]:
    finished = threading.Event()
    buffer_bytes = settings.capture_buffer_mb << 20
    interface = libpcap.Interface(settings.interface, settings.promiscuous, settings.filter, buffer_bytes)

    def frames() -> Generator[bytes, None, None]:
        with closing(interface):
            yield from _packets(interface, settings.strip_gtpu, health, finished)

    with argus.Meter(frames(), settings.argus_memory_mb) as meter:
        try:
            max_silence = MISSED_REPORTS * argus.STATUS_INTERVAL
            yield CaptureSource(meter.output, _without_ticks, finished.set, meter.done.result, max_silence)
        finally:
            finished.set()


def _packets(
    interface: libpcap.Interface, strip: bool, health: Health, finished: threading.Event
) -> Iterator[bytes]:
    stripper, next_tick, deadline = Stripper(), 0.0, math.inf
    while time.monotonic() < deadline:
        if finished.is_set():
            deadline = min(deadline, time.monotonic() + 2 * TICK)  # for what the kernel still holds
        packets, now = interface.wait(TICK), time.time()
        if len(packets):
            yield packets.as_ethernet(stripper.strip(packets) if strip else packets.payloads())
            health.packets += len(packets)
            health.gtpu_packets += stripper.stripped
            health.last_traffic, stripper.stripped = now, 0
        if time.monotonic() >= next_tick:
            next_tick = time.monotonic() + TICK
            health.packets_dropped_by_kernel += interface.newly_dropped()
            # Argus's time must not run ahead of packets that are still to come.
            moment = packets.times[-1] if len(packets) else divmod(int((now - TICK) * 1e6), 10**6)
            yield struct.pack("=4I", *moment, len(TICK_FRAME), len(TICK_FRAME)) + TICK_FRAME


def _without_ticks(parsed: ParsedBatch) -> Flows:
    return parsed.flows.take(pc.not_equal(parsed.flows.src, TICK_SOURCE).to_numpy(zero_copy_only=False))


@contextmanager
def running_argus(settings: SensorSettings, health: Health) -> Iterator[CaptureSource]:
    """We make the connection ourselves, because `ra -S` says nothing when its Argus has gone."""
    try:
        connection = socket.create_connection(settings.argus_address(), CONNECT_SECONDS)
    except OSError as error:
        raise Fl5gError(f"no Argus answers at {settings.attach}: {error}") from error
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        connection.setsockopt(socket.IPPROTO_TCP, option, KEEPALIVE_SECONDS)
    stats, warned = ArgusStats(health), False

    def traffic(parsed: ParsedBatch) -> Flows:
        nonlocal warned
        stats.note(parsed)
        if len(parsed.flows):
            health.last_traffic = time.time()
        if not warned and (warned := GTPU_PORT in parsed.flows["Dport"]):
            log.warning("this Argus sees GTP-U, and nothing inside it; use --interface to have it stripped")
        return parsed.flows

    def hang_up() -> None:
        with suppress(OSError):  # the other end was first
            connection.shutdown(socket.SHUT_RD)

    def why_ended() -> None:
        raise Fl5gError(f"the Argus at {settings.attach} closed the connection")

    with connection:
        try:
            connection.sendall(b"START: ")
            yield CaptureSource(connection.makefile("rb"), traffic, hang_up, why_ended)
        finally:
            hang_up()
