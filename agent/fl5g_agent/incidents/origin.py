"""What the stage remembers of each origin of flows: its clock, and when it was last heard from."""

import zlib

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.rows import TIME, Batch, Ints, Rows
from fl5g_shared.flows.batch import Flows

LONGEST_STEP_MS = 15_000


class Origin:
    """Its clock moves by the steps between its flows' times, each cut to LONGEST_STEP_MS, and never back.

    Rows out of order cancel out, as do a wild time and the return from it, and a jump of years is one short
    step. So an incident is ended by other traffic going on without it, never by a clock that is set.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._salt = zlib.crc32(name.encode(errors="replace")) >> 1
        self.heard = 0.0  # wall-clock seconds
        self.model_version = 0
        self.entered = 0  # the clock at the last row that the docket has seen
        self._rows = self._clock = self._elapsed = 0
        self._time: Ints | None = None

    def batch(self, flows: Flows, verdicts: NDArray[np.int8]) -> Batch:
        """The origin's next flows, made ready for the stage."""
        rows = Rows.of(flows, verdicts, self._salt, self._rows)
        self._rows += len(rows)
        return Batch(flows, rows, self._advance(rows[TIME]))

    def _advance(self, times: Ints) -> NDArray[np.int64]:
        steps = times - np.concatenate([times[:1] if self._time is None else self._time, times[:-1]])
        elapsed = np.minimum(np.maximum(steps, -LONGEST_STEP_MS), LONGEST_STEP_MS).cumsum() + self._elapsed
        clock: NDArray[np.int64] = np.maximum.accumulate(np.maximum(elapsed, self._clock))
        self._time, self._elapsed, self._clock = times[-1:].copy(), int(elapsed[-1]), int(clock[-1])
        return clock
