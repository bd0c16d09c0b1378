"""Flows from NetFlow and IPFIX exporters: their datagrams, through nfcapd and pairing, into the backlog.

The sensor holds the listening socket itself, as nfcapd can neither admit a subnet nor count refusals.
"""

import functools
import ipaddress
import logging
import socket
import struct
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.nfcapd import BUFFER_BYTES, Nfcapd, finished_files, folder_bytes
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.capture import nfdump
from fl5g_shared.capture.relay import locate
from fl5g_shared.errors import ConfigError, InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.pairing import Pairer, joined
from fl5g_shared.flows.reader import read_text
from fl5g_shared.flows.sampled import SamplingRate, with_likely_answers
from fl5g_shared.net import parse_subnet
from fl5g_shared.service.children import in_background

POLL_SECONDS = 0.1
PAIR_SECONDS = 4  # so a record meets those of the next file, which can come a second late
MAX_EXPORTERS = 4096
MAX_FOLDER_BYTES = 256 << 20
JUDGED_PACKETS = 20  # at a time, for whether most cannot be parsed
VERSIONS = (b"\0\5", b"\0\x09", b"\0\x0a")

_SO_MEMINFO, _DROPS = 55, struct.Struct("32xI")

log = logging.getLogger(__name__)


def check(settings: SensorSettings) -> None:
    for program in "nfcapd", "nfdump":
        locate(program)
    _listen(settings).close()


def _listen(settings: SensorSettings) -> socket.socket:
    host, port = settings.netflow_address()
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        listener.bind(("" if host == "*" else host, port))
    except OSError as error:
        listener.close()
        raise ConfigError(f"cannot listen for NetFlow on {settings.netflow}: {error.strerror}") from error
    if not settings.exporters and not parse_subnet(listener.getsockname()[0].partition("%")[0]).is_loopback:
        listener.close()
        raise ConfigError(
            f"anybody who reaches {settings.netflow} could send flows: list the exporters, "
            "with --exporter ADDRESS or `exporters`"
        )
    return listener


class Exporters:
    """Numbers those that are listed. With no list, which is only for loopback, all are."""

    def __init__(self, listed: tuple[str, ...]) -> None:
        self._subnets = list(map(parse_subnet, listed))
        self._numbers: dict[str, int] = {}
        self._warned = False
        self.number = functools.lru_cache(2 * MAX_EXPORTERS)(self._number)

    def _number(self, host: str) -> int | None:
        written = ipaddress.ip_address(host.partition("%")[0])
        address = getattr(written, "ipv4_mapped", None) or written
        listed = not self._subnets or any(address in subnet for subnet in self._subnets)
        if listed and (host in self._numbers or len(self._numbers) < MAX_EXPORTERS):
            return self._numbers.setdefault(host, len(self._numbers))
        if not self._warned:
            self._warned = True
            why = f"there are {MAX_EXPORTERS} exporters already" if listed else "it is not among `exporters`"
            log.warning("datagrams from %s are refused: %s. Any others are only counted", address, why)
        return None


class NetflowSource:
    """The socket and the records that wait for their other direction outlast a restart of nfcapd."""

    def __init__(self, settings: SensorSettings, health: Health, backlog: Backlog) -> None:
        self.name = f"NetFlow on {settings.netflow}"
        self._settings, self._health, self._backlog = settings, health, backlog
        joined(Flows.of(0), 0)  # compiled now, so that no record waits for it
        self._listener, self._exporters = _listen(settings), Exporters(settings.exporters)
        self._listener.settimeout(POLL_SECONDS)
        self._rates = defaultdict[str, SamplingRate](SamplingRate)  # by exporter
        self._pairers = defaultdict[int, Pairer](Pairer)  # by sampling rate
        self._noted: dict[str, int] = {}
        self._judged = 0, 0

    def capture(self, stop: threading.Event, on_start: Callable[[], None]) -> None:
        with tempfile.TemporaryDirectory(prefix="fl5g-netflow-") as name:
            folder, ended = Path(name), threading.Event()
            nfcapd = Nfcapd(folder, self._settings.sampling_rate)
            reading = in_background(lambda: self._read_files(folder, ended))
            self._noted = {"listener": self._noted.get("listener", 0)}
            try:
                with nfcapd:
                    nfcapd.wait_until_ready()
                    on_start()
                    while not stop.is_set() and not reading.done():
                        nfcapd.check()
                        self._forward(nfcapd, folder)
                    self._forward(nfcapd, folder)
            finally:
                self._count(nfcapd)
                ended.set()
                reading.result()

    def pause(self) -> None:
        self._release(time.monotonic() - PAIR_SECONDS)

    def finish(self) -> None:
        self._release(time.monotonic())
        self._listener.close()

    def _forward(self, nfcapd: Nfcapd, folder: Path) -> None:
        """For about POLL_SECONDS."""
        health, full = self._health, folder_bytes(folder) > MAX_FOLDER_BYTES
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline:
            try:
                datagram, sender = self._listener.recvfrom(1 << 16)
            except TimeoutError:
                break
            if (exporter := self._exporters.number(sender[0])) is None:
                health.packets_refused += 1
                continue
            health.packets += 1
            health.last_traffic = time.time()
            if not datagram.startswith(VERSIONS) or len(datagram) > 65507:  # IPv6 allows a little more
                health.unparsed_packets += 1
            elif full:
                health.packets_dropped_by_sensor += 1
            else:
                nfcapd.send(datagram, exporter)
        self._count(nfcapd)

    def _count(self, nfcapd: Nfcapd) -> None:
        health = self._health
        (dropped,) = _DROPS.unpack(self._listener.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _DROPS.size))
        health.packets_dropped_by_kernel += self._new("listener", dropped) + self._new(
            "nfcapd", nfcapd.dropped()
        )
        health.unparsed_packets += self._new("bad", nfcapd.bad_packets)
        health.sequence_errors += self._new("sequence", nfcapd.sequence_errors)
        packets, unparsed = health.packets - self._judged[0], health.unparsed_packets - self._judged[1]
        if packets >= JUDGED_PACKETS:
            health.mostly_unparsed = 2 * unparsed > packets
            self._judged = health.packets, health.unparsed_packets

    def _new(self, counter: str, total: int) -> int:
        before = self._noted.get(counter, 0)
        self._noted[counter] = max(total, before)
        return self._noted[counter] - before

    def _read_files(self, folder: Path, ended: threading.Event) -> None:
        last = False
        while not last:
            last = ended.wait(POLL_SECONDS)
            for path in finished_files(folder):
                try:
                    self._read(path)
                except InputError as error:
                    log.warning("%s", error)
                path.unlink()
            self.pause()

    def _read(self, path: Path) -> None:
        with path.open("rb") as file, nfdump.printed(file, "nfcapd's file", exporters=True) as text:
            batches = list(read_text(text, {nfdump.EXPORTER: pa.string()}))
        now = time.monotonic()
        for parsed in batches:
            self._health.records_dropped_by_sensor += parsed.rejected
            if parsed.extra is None or not len(parsed.flows):
                continue
            exporters = parsed.extra[nfdump.EXPORTER].combine_chunks().dictionary_encode()
            places, rates = exporters.indices.to_numpy(), np.ones(len(parsed.flows), np.int64)
            for place, exporter in enumerate(exporters.dictionary.to_pylist()):
                rates[places == place] = self._rates[exporter].after(parsed.flows.take(places == place))
            for rate in np.unique(rates).tolist():
                own = replace(parsed, flows=parsed.flows.take(rates == rate), extra=None)
                self._queue(self._pairers[rate].add(own, now), rate)

    def _release(self, added_by: float) -> None:
        for rate, pairer in list(self._pairers.items()):
            self._queue(pairer.added_by(added_by), rate)
            if not pairer:
                del self._pairers[rate]

    def _queue(self, batches: list[ParsedBatch], rate: int) -> None:
        if batches:
            flows = with_likely_answers(Flows.concat([parsed.flows for parsed in batches]), rate)
            self._health.flows += len(flows)
            self._health.records_dropped_by_sensor += self._backlog.put(flows)
