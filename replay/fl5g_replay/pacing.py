"""When each flow of a replay is due, in seconds from its start."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.errors import InputError
from fl5g_shared.flows import Flows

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


class Playhead:
    """How far the replay has got. After a long stall it carries on from there, and sends no burst."""

    def __init__(self) -> None:
        self._start: float | None = None

    def position(self, now: float, next_due: float) -> float:
        if self._start is None or now - self._start > next_due + MAX_LAG:
            self._start = now - next_due
        return now - self._start
