"""The flows of a replay's files, in order, once or repeated, each with the time at which it is due."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.capture import ra
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError, InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.label_map import LabelMap
from fl5g_shared.flows.reader import read_flows
from fl5g_shared.flows.schema import UNLABELLED, Missing
from fl5g_shared.flows.sources import Sources, is_capture_file, is_file

MAX_PAUSE = 60  # recorded seconds; some captures span years
STDIN = "-"
MAX_ORIGIN = 300
MAX_CACHED_ROWS = 1_000_000  # about 150 MB
SORTED_ROWS = 24_000  # as many as `fl5g-agent detect` sorts
PASS_GAP, MAX_PASS_SHIFT = 60, 86400

log = logging.getLogger(__name__)


class Steady:
    """So many flows a second, which may be infinitely many."""

    def __init__(self, rate: float) -> None:
        self._rate, self._count = rate, 0

    def due(self, flows: Flows, starts_file: bool) -> NDArray[np.float64]:
        first, self._count = self._count, self._count + len(flows)
        return np.arange(first, self._count, dtype=np.float64) / self._rate


class Recorded:
    """By StartTime. A row that is out of order or has no time goes with the one before it."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._last_time: float | None = None
        self._position = self._latest = 0.0

    def due(self, flows: Flows, starts_file: bool) -> NDArray[np.float64]:
        timed = ~np.isnan(flows["StartTime"])
        times = flows["StartTime"][timed]
        if starts_file or self._last_time is None:
            if not len(times):
                raise InputError("its records have no StartTime to go by; use --rate with a number")
            self._last_time, self._position = times[0], self._latest
        steps = np.zeros(len(flows))
        steps[timed] = np.diff(times, prepend=self._last_time).clip(-MAX_PAUSE, MAX_PAUSE)
        positions = self._position + steps.cumsum()
        due = np.maximum.accumulate(positions.clip(self._latest))
        self._position, self._latest = positions[-1], due[-1]
        self._last_time = times[-1] if len(times) else self._last_time
        return due / self._speed


@dataclass(frozen=True)
class Chunk:
    origin: str
    flows: Flows
    due: NDArray[np.float64]  # seconds from the start of the replay; never decreasing
    file_bytes: int  # how much further into its file this chunk reaches, for the progress bar


class _Read(NamedTuple):
    source: int  # its place in the pass
    name: str
    parsed: ParsedBatch
    file_bytes: int


class Playlist:
    def __init__(
        self,
        files: Sequence[str],
        pace: Steady | Recorded,
        passes: int | None,
        labels: bool = True,
        gtpu_ports: Sequence[int] = GTPU_PORTS,
        label_map: Path | None = None,
    ) -> None:
        """With `passes` None it plays for ever. Other data sets' labels are sent only with a `label_map`."""
        self._label_map = LabelMap.load(label_map) if label_map else None
        self._labels = labels
        self._announced: set[str] = set()
        self.rejected = 0
        self._files, self._pace, self._passes = files, pace, passes
        self._gtpu_ports = gtpu_ports
        self._cache_room = 0 if passes == 1 else MAX_CACHED_ROWS
        self._cache: list[_Read] = []
        self._spans: dict[str, tuple[float, float]] = {}

    def size(self) -> int | None:
        """Bytes in all, if that is known."""
        if self._passes is None or not all(map(is_file, self._files)):
            return None
        return self._passes * sum(Path(file).stat().st_size for file in self._files)

    def check(self) -> None:
        """Fail now on what would fail on opening. The first file does so anyway, before it sends."""
        for place, file in enumerate(self._files):
            if file != STDIN and not Path(file).is_fifo():
                with Path(file).open("rb") as opened:
                    if (
                        place
                        and is_file(file)
                        and not (ra.is_argus(opened.read(16)) or is_capture_file(file))
                    ):
                        _read_first_block(file)
        if self._passes != 1 and not all(map(is_file, self._files)):
            raise ConfigError("a pipe can be played only once; give a file")

    def chunks(self) -> Iterator[Chunk]:
        for repeat in itertools.islice(itertools.count(), self._passes):
            playing = None
            for source, name, parsed, file_bytes in self._cache or self._read():
                self.rejected += parsed.rejected
                if len(parsed.flows):
                    origin = f"replay:{printable(Path(name).name)}"[:MAX_ORIGIN]
                    flows = self._shift_times(name, self._as_sent(parsed.flows, origin), repeat)
                    try:
                        due = self._pace.due(flows, starts_file=source != playing)
                    except InputError as error:
                        raise InputError(f"{name}: {error}") from error
                    yield Chunk(origin, flows, due, file_bytes)
                    playing = source

    def _as_sent(self, flows: Flows, origin: str) -> Flows:
        if not self._labels:
            return flows.labelled(UNLABELLED)
        if origin not in self._announced and (flows.label != UNLABELLED).any():
            self._announced.add(origin)
            log.warning(
                "%s has labels: the station will train on them, and so will its fleet. "
                "For a trial, use --no-labels",
                origin.removeprefix("replay:"),
            )
        return flows

    def _read(self) -> Iterator[_Read]:
        """One pass. If it will be played again it is kept in memory, where there is room."""
        sources, reached, batches = Sources(self._files, self._gtpu_ports, labels=self._label_map), 0, []
        for place, source in enumerate(sources):
            for parsed in source.batches if source.piped else _by_start(source.batches):
                before, reached = reached, max(reached, sources.bytes_read() if len(parsed.flows) else 0)
                batches.append(_Read(place, source.name, parsed, reached - before))
                yield batches[-1]
                self._cache_room -= len(parsed.flows) + parsed.rejected
                if self._cache_room < 0:
                    batches.clear()
        self._cache = batches

    def _shift_times(self, file: str, flows: Flows, repeat: int) -> Flows:
        """Date each pass after the one before. With its times repeated, any file would look like a flood."""
        times, (earliest, latest) = flows["StartTime"], self._spans.get(file, (np.inf, -np.inf))
        if repeat == 0:
            self._spans[file] = np.fmin.reduce(times, initial=earliest), np.fmax.reduce(times, initial=latest)
            return flows
        later = replace(flows, numbers=flows.numbers.copy())
        later["StartTime"][:] += repeat * np.clip(latest - earliest + PASS_GAP, 0, MAX_PASS_SHIFT)
        return later


def _by_start(batches: Iterable[ParsedBatch]) -> Iterator[ParsedBatch]:
    """Whole connections are written as they time out. An agent can sort only those that come together."""
    held: list[Flows] = []

    def release() -> Iterator[ParsedBatch]:
        if held:
            flows = Flows.concat(held)
            held.clear()
            yield ParsedBatch(flows.take(flows["StartTime"].argsort(kind="stable")))

    try:
        for parsed in batches:
            if not (parsed.flows.missing & Missing.CAUSE).any():
                yield from release() if len(parsed.flows) else ()
                yield parsed
                continue
            held.append(parsed.flows)
            yield replace(parsed, flows=Flows.of(0))  # for its bad rows
            if sum(map(len, held)) >= SORTED_ROWS:
                yield from release()
    except (InputError, OSError):
        yield from release()  # the flows before the damage are still played
        raise
    yield from release()


def _read_first_block(file: str) -> None:
    logging.disable(logging.WARNING)  # its bad rows are reported when it is played
    try:
        next(read_flows(file))
    finally:
        logging.disable(logging.NOTSET)
