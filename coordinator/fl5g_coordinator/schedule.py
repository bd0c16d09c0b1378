"""When to start a run. The time is an argument.

New labels wait for the interval, unless the station is owed a run. It is owed one for its first labels, for
labels that came during the run that those started, and for labels that a run set out to learn and did not,
because something failed. A station that lacks the leading model gets it at once, with no round spent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fl5g_shared.formats import Stored

SCHEDULE_FILE = "schedule.json"
MAX_BACKOFF = 900.0

RunType = Literal["train", "deliver"]


@dataclass(frozen=True)
class StationNeeds:
    """What one connected station has and lacks."""

    learnt: str  # the revision of its labels that a run last learnt, or "" before any
    new_labels: bool
    behind: bool


class ScheduleState(Stored):
    """The part of the schedule that outlasts a restart."""

    WHAT = "a schedule"

    last_run: float = 0
    owed: dict[str, str] = {}  # noqa: RUF012  (by station: a run is owed while this is still its `learnt`)


class Schedule:
    def __init__(self, promises: ScheduleState) -> None:
        self.promises = promises
        self._attempts: dict[str, int] = {}  # runs in a row that left the station still waiting
        self._ended = 0.0

    def due(self, needs: Mapping[str, StationNeeds], now: float, interval: float) -> RunType | None:
        self._attempts = {
            name: count
            for name, count in self._attempts.items()
            if name not in needs or self._is_waiting(name, needs[name])
        }
        heard = {name: need for name, need in needs.items() if abs(now - self._ended) >= self._backoff(name)}
        if any(self._is_owed(name, need) for name, need in heard.items()):
            return "train"
        if any(need.new_labels for need in needs.values()) and abs(now - self.promises.last_run) >= interval:
            return "train"
        return "deliver" if any(need.behind for need in heard.values()) else None

    def started(self, errand: RunType, needs: Mapping[str, StationNeeds], now: float) -> None:
        if errand == "train":
            self.promises.last_run = now
            # A station's first labels may reach this run before word of them reaches the schedule.
            self.promises.owed |= {
                name: need.learnt for name, need in needs.items() if need.new_labels or not need.learnt
            }
        for name, need in needs.items():
            if self._is_waiting(name, need):
                self._attempts[name] = self._attempts.get(name, 0) + 1

    def ended(self, needs: Mapping[str, StationNeeds], now: float) -> None:
        self._ended = now
        for name, need in needs.items():
            if self.promises.owed.get(name) == "" and need.new_labels:
                self.promises.owed[name] = need.learnt
            elif self.promises.owed.get(name) != need.learnt:
                self.promises.owed.pop(name, None)

    def _is_owed(self, name: str, need: StationNeeds) -> bool:
        return need.new_labels and need.learnt in ("", self.promises.owed.get(name))

    def _is_waiting(self, name: str, need: StationNeeds) -> bool:
        return need.behind or self._is_owed(name, need)

    def _backoff(self, name: str) -> float:
        attempts = self._attempts.get(name, 0)
        return min(2.0 ** min(attempts, 20), MAX_BACKOFF) if attempts > 1 else 0
