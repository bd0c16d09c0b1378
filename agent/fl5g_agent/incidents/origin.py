"""What the stage remembers of each origin of flows: its clock, and when it was last heard from."""

import zlib

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.rows import Ints

LONGEST_STEP_MS = 15_000


class Origin:
    """Its clock moves by the steps between its flows' times, each cut to LONGEST_STEP_MS, and never back.

    Rows out of order cancel out, as do a wild time and the return from it, and a jump of years is one short
    step. So an incident is ended by other traffic going on without it, never by a clock that is set.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.salt = zlib.crc32(name.encode(errors="replace")) >> 1
        self.rows = 0
        self.heard = 0.0
        self.model_version = 0
        self.clock = 0
        self.period = 0
        self._elapsed = 0
        self._time: Ints | None = None

    def advance(self, times: Ints) -> NDArray[np.int64]:
        """The clock, in milliseconds, at each of the origin's next rows."""
        steps = times - np.concatenate([times[:1] if self._time is None else self._time, times[:-1]])
        elapsed = np.minimum(np.maximum(steps, -LONGEST_STEP_MS), LONGEST_STEP_MS).cumsum() + self._elapsed
        clock: NDArray[np.int64] = np.maximum.accumulate(np.maximum(elapsed, self.clock))
        self._time, self._elapsed, self.clock = times[-1:].copy(), int(elapsed[-1]), int(clock[-1])
        self.rows += len(times)
        return clock
