"""Several captures as one recording, with their packets in time order."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.errors import InputError
from fl5g_shared.meter.packets import Frames

MAX_GAP = 3600 * 10**6  # microseconds; a capture that starts longer after the others end is unrelated
MAX_LAST_STEP = 60 * 10**6  # no later packet vouches for the last of a batch
MAX_OVERLAPPING = 100  # each is an open file and a buffer

log = logging.getLogger(__name__)


class Capture(NamedTuple):
    name: str
    read: Callable[[], Generator[Frames, None, None]]  # from its start, at each call


def recordings(captures: Sequence[Capture]) -> Iterator[tuple[str, Iterator[Frames]]]:
    """The frames of each recording, under the name of its earliest file. Read each before asking for more.

    A damaged file gives its packets up to the damage, and the error is raised when its recording ends.
    """
    starts = _starts(captures) if len(captures) > 1 else [0] * len(captures)
    waiting = deque(sorted(zip(starts, captures, strict=True), key=lambda pair: pair[0]))
    while waiting:
        yield waiting[0][1].name, _merged(waiting)


def _starts(captures: Sequence[Capture]) -> list[float]:
    """A file with no packet to go by is put with the earliest."""
    starts = [math.inf] * len(captures)
    for place, capture in enumerate(captures):
        with suppress(InputError, StopIteration), closing(capture.read()) as batches:
            starts[place] = int(_places(next(batches).frames["time"])[0])
    earliest = min(starts)
    return [earliest + 1 if start == math.inf else start for start in starts]


def _places(times: NDArray[np.int64]) -> NDArray[np.int64]:
    """Times to merge by. They never fall, and one wild packet does not hold back the rest of its file."""
    places = times.copy()
    if len(times) > 2:
        before, after = times[:-2], times[2:]
        places[1:-1] = times[1:-1].clip(np.minimum(before, after), np.maximum(before, after))
        places[0] = places[1] if abs(places[1] - places[0]) > MAX_GAP else min(places[:2])
        places[-1] = places[-2] if places[-1] - places[-2] > MAX_LAST_STEP else places[-1]
    return np.maximum.accumulate(places)


class _Batch:
    """Frames of one file, of which the first `used` have been given."""

    def __init__(self, frames: Frames) -> None:
        self.whole, self.used = frames, 0

    @cached_property
    def places(self) -> NDArray[np.int64]:
        return _places(self.whole.frames["time"])

    def take(self, until: float) -> tuple[Frames, NDArray[np.int64]]:
        rows = slice(self.used, int(self.places.searchsorted(until, "right")))
        self.used = max(self.used, rows.stop)
        return Frames(self.whole.data, self.whole.frames[rows]), self.places[rows]


def _merged(waiting: deque[tuple[float, Capture]]) -> Iterator[Frames]:
    """Take files from `waiting` as their time comes, up to the first long gap."""
    batches: dict[Iterator[Frames], _Batch] = {}
    failures: list[InputError] = []
    reached = waiting[0][0]

    def advance(reader: Iterator[Frames]) -> None:
        try:
            batches[reader] = _Batch(next(reader))
        except (StopIteration, InputError) as end:
            batches.pop(reader, None)
            if isinstance(end, InputError):
                failures.append(end)

    while batches or (waiting and waiting[0][0] <= reached + MAX_GAP):
        if len(batches) == 1 and not waiting:
            ((reader, batch),) = batches.items()
            yield Frames(batch.whole.data, batch.whole.frames[batch.used :])
            advance(reader)
            continue
        until = min((int(batch.places[-1]) for batch in batches.values()), default=math.inf)
        next_start = waiting[0][0] if waiting else math.inf
        parts = [batch.take(min(until, next_start)) for batch in batches.values()]
        if parts := [part for part in parts if len(part[1])]:
            reached = max(reached, min(until, next_start))
            yield parts[0][0] if len(parts) == 1 else _interleaved(parts)
            for reader in [one for one, batch in batches.items() if batch.used == len(batch.places)]:
                advance(reader)
        elif len(batches) < MAX_OVERLAPPING:
            advance(waiting.popleft()[1].read())
        else:
            raise InputError(f"over {MAX_OVERLAPPING} captures cover the same moment; give fewer at a time")
    for failure in failures[:-1]:
        log.error("%s", failure)
    if failures:
        raise failures[-1]


def _interleaved(parts: Sequence[tuple[Frames, NDArray[np.int64]]]) -> Frames:
    spans, moved, size = [], [], 0
    for (data, frames), _ in parts:
        first = int(frames["start"][0])
        spans.append(data[first : frames["start"][-1] + frames["captured"][-1]])
        moved.append(frames.copy())
        moved[-1]["start"] += size - first
        size += len(spans[-1])
    order = np.concatenate([places for _, places in parts]).argsort(kind="stable")
    return Frames(np.concatenate(spans), np.concatenate(moved, dtype=moved[0].dtype).take(order))
