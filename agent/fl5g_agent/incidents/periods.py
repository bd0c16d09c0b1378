"""When incidents end: an origin's clock is cut into periods, and an incident ends with one it sits out."""

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.claims import NOBODY, Lines
from fl5g_agent.incidents.rows import Batch
from fl5g_agent.incidents.traits import FUTILE


class Periods:
    """Keeps each incident's activity in its origin's current period."""

    def __init__(self, lines: int, seconds: float) -> None:
        self._seconds = seconds
        self._ms = int(seconds * 1000)
        self._activity, self._least = np.zeros((2, lines))

    def begin(self, line: int, least_pace: float) -> None:
        self._least[line] = max(least_pace * self._seconds, 1)

    def excuse(self, line: int) -> None:
        """The incident will outlast the current period, whatever else comes."""
        self._activity[line] = np.inf

    def first_lapse(self, lines: list[int], since: int, owners: Lines, batch: Batch) -> tuple[int, list[int]]:
        """The first row before which some of an origin's incidents end, and their lines.

        `since` is the origin's clock before the batch.
        """
        if not lines or batch.clock[-1] // self._ms == since // self._ms:
            return len(owners), []
        periods = batch.clock // self._ms - since // self._ms
        claimed = (owners != NOBODY).nonzero()[0]
        column = np.full(len(self._least), len(lines))
        column[lines] = range(len(lines))
        activity = np.zeros((periods[-1] + 1, len(lines) + 1))
        np.add.at(activity, (periods[claimed], column[owners[claimed]]), _activity(batch, claimed))
        activity[0, :-1] += self._activity[lines]
        lapsed = activity[:-1, :-1] < self._least[lines]
        if not lapsed.any():
            return len(owners), []
        period = lapsed.any(axis=1).argmax()
        return int(periods.searchsorted(period, "right")), np.compress(lapsed[period], lines).tolist()

    def enter(self, lines: list[int], since: int, owners: Lines, batch: Batch) -> None:
        period_start = batch.clock[-1] // self._ms * self._ms
        if since < period_start:
            self._activity[lines] = 0
        first = batch.clock.searchsorted(period_start)
        claimed = first + (owners[first:] != NOBODY).nonzero()[0]
        self._activity += np.bincount(owners[claimed], _activity(batch, claimed), len(self._activity))


def _activity(batch: Batch, chosen: NDArray[np.intp]) -> NDArray[np.float64]:
    """A flood may be one flow of many packets, so futile flows count by their packets."""
    return np.where(batch.rows.have(FUTILE)[chosen], batch.flows["SrcPkts"][chosen], 1)
