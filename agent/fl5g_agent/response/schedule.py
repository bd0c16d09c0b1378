"""When the response command runs, and with which alert."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from fl5g_agent.settings import ResponseSettings

Record = dict[str, Any]

MINUTE = 60
MOST_QUEUED = 100


def metadata(record: Record, key: str) -> str:
    return str(record["alert"]["metadata"][key][0])


@dataclass
class _Incident:
    record: Record  # its latest, as an `open`
    due: float
    admitted: bool = False


class Schedule:
    """The rate limit admits incidents. It holds back no repeat and no close, which a block depends on."""

    def __init__(self, settings: ResponseSettings) -> None:
        self._settings = settings
        self._open: dict[str, _Incident] = {}
        self._admissions: deque[float] = deque(maxlen=settings.max_per_minute)
        self.queue: deque[Record] = deque()

    def add(self, record: Record, now: float) -> bool:
        """Take in an alert. False if it opens an incident that must wait."""
        key, phase = metadata(record, "incident_id"), metadata(record, "phase")
        if phase == "open":
            self._open[key] = _Incident(record, now)
            return self._admit(self._open[key], now)
        if phase == "close":
            known = self._open.pop(key, None)
            if known is None or known.admitted:  # an unknown one was left open by a crash
                self.queue.append(record)
        elif key in self._open:
            alert = record["alert"] | {"metadata": record["alert"]["metadata"] | {"phase": ["open"]}}
            self._open[key].record = record | {"alert": alert}
        return True

    def next(self, now: float) -> Record | None:
        """The alert to run the command with, if one is due."""
        if not self.queue:
            for incident in self._open.values():
                if incident.due <= now:
                    self._admit(incident, now)
        return self.queue.popleft() if self.queue else None

    def _admit(self, incident: _Incident, now: float) -> bool:
        if not incident.admitted:
            recent = self._admissions
            if len(self.queue) >= MOST_QUEUED or (len(recent) == recent.maxlen and now - recent[0] < MINUTE):
                return False
            recent.append(now)
        incident.admitted, incident.due = True, now + (self._settings.repeat or float("inf"))
        self.queue.append(incident.record)
        return True
