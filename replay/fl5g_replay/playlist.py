"""When each flow of a replay is due, in seconds from its start."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.capture import captures
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError, InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.reader import read_file, read_flows
from fl5g_shared.flows.schema import UNLABELLED

MAX_PAUSE = 60  # recorded seconds; some captures span years
MAX_LAG = 1.0


class Pace(Protocol):
    def due(self, flows: Flows, starts_file: bool) -> NDArray[np.float64]:
        """A moment for each flow, never before that of the flow ahead of it."""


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


class ReplayClock:
    """How far the replay has got. After a long stall it carries on from there, and sends no burst."""

    def __init__(self) -> None:
        self._start: float | None = None

    def position(self, now: float, next_due: float) -> float:
        if self._start is None or now - self._start > next_due + MAX_LAG:
            self._start = now - next_due
        return now - self._start


# MERGED fl5g_replay.playlist:
# The flows of a replay's files, in order, once or over and over.


STDIN = "-"
MAX_ORIGIN = 300
MAX_KEPT_ROWS = 1_000_000  # about 150 MB
PASS_GAP, MAX_PASS_SHIFT = 60, 86400

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chunk:
    origin: str
    flows: Flows
    due: NDArray[np.float64]
    file_bytes: int  # how much further into its file this part reaches, for the progress bar


class Playlist:
    def __init__(self, files: Sequence[str], pace: Pace, passes: int | None, labels: bool = True) -> None:
        """With `passes` None it plays for ever."""
        self._labels = labels
        self._announced: set[str] = set()
        self.rejected = 0
        self._files, self._pace, self._passes = files, pace, passes
        self._room = 0 if passes == 1 else MAX_KEPT_ROWS
        self._kept: dict[str, list[tuple[ParsedBatch, int]]] = {}
        self._spans = dict.fromkeys(files, (np.inf, -np.inf))

    def size(self) -> int | None:
        """Bytes in all, if that is known."""
        if self._passes is None or not all(map(_is_file, self._files)):
            return None
        return self._passes * sum(Path(file).stat().st_size for file in self._files)

    def check(self) -> None:
        """Fail now on what would fail on opening. The first file does so anyway, before it sends."""
        for place, file in enumerate(self._files):
            if file != STDIN and not Path(file).is_fifo():
                with Path(file).open("rb") as opened:
                    if place and _is_file(file) and not captures.is_capture(opened.read(128)):
                        _read_first_block(file)
        if self._passes != 1 and not all(map(_is_file, self._files)):
            raise ConfigError("a pipe can be played only once; give a file")

    def parts(self) -> Iterator[Chunk]:
        for turn in itertools.islice(itertools.count(), self._passes):
            for file in self._files:
                yield from self._parts_of(file, turn)

    def _parts_of(self, file: str, turn: int) -> Iterator[Chunk]:
        name = "stdin" if file == STDIN else file
        origin = f"replay:{printable(Path(name).name)}"[:MAX_ORIGIN]
        starts_file = True
        for reading, file_bytes in self._kept.get(file) or self._read(file, name):
            self.rejected += reading.rejected
            if len(reading.flows):
                flows = self._moved_on(file, self._as_sent(reading.flows, origin), turn)
                try:
                    due = self._pace.due(flows, starts_file)
                except InputError as error:
                    raise InputError(f"{name}: {error}") from error
                yield Chunk(origin, flows, due, file_bytes)
                starts_file = False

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

    def _read(self, file: str, name: str) -> Iterator[tuple[ParsedBatch, int]]:
        """A file that will be played again is kept in memory, if there is room."""
        reached, readings = 0, []
        with open(0, "rb", closefd=False) if file == STDIN else Path(file).open("rb") as opened:
            for reading in read_file(opened, name):
                position = os.lseek(opened.fileno(), 0, os.SEEK_CUR) if opened.seekable() else 0
                readings.append((reading, position - reached))
                yield readings[-1]
                reached = position
                self._room -= len(reading.flows) + reading.rejected
                if self._room < 0:
                    readings.clear()
        self._kept[file] = readings

    def _moved_on(self, file: str, flows: Flows, turn: int) -> Flows:
        """Each pass is dated after the one before. Piled on the same moments, any file would be a flood."""
        times, (earliest, latest) = flows["StartTime"], self._spans[file]
        if turn == 0:
            self._spans[file] = np.fmin.reduce(times, initial=earliest), np.fmax.reduce(times, initial=latest)
            return flows
        later = replace(flows, numbers=flows.numbers.copy())
        later["StartTime"][:] += turn * np.clip(latest - earliest + PASS_GAP, 0, MAX_PASS_SHIFT)
        return later


def _is_file(file: str) -> bool:
    """Whether it can be read more than once."""
    return file != STDIN and Path(file).is_file()


def _read_first_block(file: str) -> None:
    logging.disable(logging.WARNING)  # its bad rows are reported when it is played
    try:
        next(read_flows(file))
    finally:
        logging.disable(logging.NOTSET)
