"""When to start a run. The time is an argument.

New labels wait for the interval, unless the station has a run pending. It has one for its first labels, for
labels that came during the run that those started, and for labels that a run set out to train on and did not,
because something failed. A station that lacks the global model gets it at once, with no round spent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import field

from fl5g_shared.formats import Stored

SCHEDULE_FILE = "schedule.json"
MAX_BACKOFF = 900.0

RunType = Literal["train", "deliver"]


@dataclass(frozen=True)
class StationNeeds:
    """What one connected station has and lacks."""

    trained_revision: str  # of the labels that a run last trained on, or "" before any
    new_labels: bool
    behind: bool


class ScheduleState(Stored):
    """The part of the schedule that outlasts a restart."""

    WHAT = "a schedule"

    last_run: float = 0
    # By station: a run is pending while this is still its `trained_revision`.
    pending: dict[str, str] = field(default_factory=dict, name="owed")


class Schedule:
    def __init__(self, state: ScheduleState) -> None:
        self.state = state
        self._attempts: dict[str, int] = {}  # runs in a row that left the station still waiting
        self._ended = 0.0

    def due(self, needs: Mapping[str, StationNeeds], now: float, interval: float) -> RunType | None:
        self._attempts = {
            name: count
            for name, count in self._attempts.items()
            if name not in needs or self._is_waiting(name, needs[name])
        }
        ready = {name: need for name, need in needs.items() if abs(now - self._ended) >= self._backoff(name)}
        if any(self._is_pending(name, need) for name, need in ready.items()):
            return "train"
        if any(need.new_labels for need in needs.values()) and abs(now - self.state.last_run) >= interval:
            return "train"
        return "deliver" if any(need.behind for need in ready.values()) else None

    def started(self, run_type: RunType, needs: Mapping[str, StationNeeds], now: float) -> None:
        if run_type == "train":
            self.state.last_run = now
            # A station's first labels may reach this run before their check-in reaches the schedule.
            self.state.pending |= {
                name: need.trained_revision
                for name, need in needs.items()
                if need.new_labels or not need.trained_revision
            }
        for name, need in needs.items():
            if self._is_waiting(name, need):
                self._attempts[name] = self._attempts.get(name, 0) + 1

    def ended(self, needs: Mapping[str, StationNeeds], now: float) -> None:
        self._ended = now
        for name, need in needs.items():
            if self.state.pending.get(name) == "" and need.new_labels:
                self.state.pending[name] = need.trained_revision
            elif self.state.pending.get(name) != need.trained_revision:
                self.state.pending.pop(name, None)

    def _is_pending(self, name: str, need: StationNeeds) -> bool:
        return need.new_labels and need.trained_revision in ("", self.state.pending.get(name))

    def _is_waiting(self, name: str, need: StationNeeds) -> bool:
        return need.behind or self._is_pending(name, need)

    def _backoff(self, name: str) -> float:
        attempts = self._attempts.get(name, 0)
        return min(2.0 ** min(attempts, 20), MAX_BACKOFF) if attempts > 1 else 0
