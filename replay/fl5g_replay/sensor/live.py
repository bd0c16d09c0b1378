"""Flows from an interface: the kernel's ring, through the meter, into the backlog."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.settings import GTPU_PORT, SensorSettings
from fl5g_shared.flows.batch import Flows
from fl5g_shared.meter import ring
from fl5g_shared.meter.meter import Meter
from fl5g_shared.meter.packets import FRAME, Frames

QUIET_SECONDS = 0.05
EARLY_SECONDS = 0.005  # between looks for a flood
JUDGED_PACKETS = 1000  # at a time, for whether most cannot be parsed; the first look comes after a tenth
METER_COUNTERS = {
    "packets": "packets",
    "gtpu_packets": "gtpu_packets",
    "duplicates": "duplicate_packets",
    "unparsed": "unparsed_packets",
    "evicted": "flows_evicted",
}

_DATAGRAM = bytes.fromhex(
    "020000000002 020000000001 0800 4500001c000000004011 0000 c0000201 c0000202 0009000900080000"
)

log = logging.getLogger(__name__)


def check(settings: SensorSettings) -> None:
    """Raise ConfigError unless the interface and the filter can be used."""
    with ring.Ring(settings.interface, False, settings.filter, ring.BLOCK_BYTES):
        pass


class LiveSource:
    """One meter serves every attempt to capture, so flows outlast a link that goes down for a moment."""

    def __init__(self, settings: SensorSettings, health: Health, backlog: Backlog) -> None:
        self.name = settings.interface
        self._settings, self._health, self._backlog = settings, health, backlog
        self._judged = Counter[str]()
        self._next_early, self._warned = 0.0, False
        _prepare()
        self._meter = Meter(
            max_flows=settings.max_flows,
            early=True,
            gtpu_ports=(GTPU_PORT, *settings.gtpu_ports),
            open_gtpu=settings.strip_gtpu,
        )

    def capture(self, stop: threading.Event, on_start: Callable[[], None]) -> None:
        settings = self._settings
        with ring.Ring(
            self.name, settings.promiscuous, settings.filter, settings.capture_buffer_mb << 20
        ) as link:
            on_start()
            while not stop.is_set():
                self._step(link)
            stopped = time.time()
            while self._step(link) < stopped:  # what the kernel still holds
                pass

    def pause(self) -> None:
        self._queue(self._meter.expire(time.time()))

    def finish(self) -> None:
        self._queue(self._meter.finish())

    def _step(self, link: ring.Ring) -> float:
        """Return when the last packet came, or infinity if none did."""
        began = time.time()
        frames = link.read(QUIET_SECONDS)
        self._health.packets_dropped_by_kernel += link.newly_dropped()
        if len(frames.frames):
            self._health.last_traffic = time.time()
            flows = self._meter.feed(frames)
            if self._meter.sessions:
                self._backlog.put_sessions(self._meter.sessions)
            self._queue(flows)
            self._count()
        else:
            self._queue(self._meter.expire(began))  # whatever came before would have been handed over
        if (now := time.monotonic()) >= self._next_early:
            self._next_early = now + EARLY_SECONDS
            self._backlog.put_early(self._meter.early(), now)
        return int(frames.frames["time"][-1]) / 1e6 if len(frames.frames) else math.inf

    def _queue(self, flows: Flows) -> None:
        self._health.flows += len(flows)
        self._health.records_dropped_by_sensor += self._backlog.put(flows)

    def _count(self) -> None:
        counters, health = Counter(self._meter.counters()), self._health
        for counter, field in METER_COUNTERS.items():
            setattr(health, field, counters[counter])
        recent = counters - self._judged
        if recent["packets"] >= (JUDGED_PACKETS if self._judged else JUDGED_PACKETS // 10):
            blind = 2 * recent["unparsed"] > recent["packets"]
            if blind and not self._warned:
                self._warned = True
                log.warning("most packets on %s cannot be parsed, so attacks in them are not seen", self.name)
            health.mostly_unparsed, self._judged = blind, counters


def _prepare() -> None:
    """Compile or load all the code on a made-up packet, so that no real one waits for it."""
    ring.prepare()
    frames = np.array([(10**15, 0, len(_DATAGRAM), len(_DATAGRAM), ring.LINKTYPE_ETHERNET)], FRAME)
    meter = Meter(max_flows=1024, early=True)
    meter.feed(Frames(np.frombuffer(_DATAGRAM, np.uint8).copy(), frames))
    meter.expire(1e9 + 1)
    meter.early()
    meter.finish().to_arrow()
