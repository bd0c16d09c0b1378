"""Tells a process that is starved of CPU from one that is frozen: only the first waits in a run queue."""

import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

WINDOW = 20.0
STARVED_BELOW = 0.2  # of a core


class Usage(NamedTuple):
    """A moment, and the seconds that some threads had by then spent on a core and waiting for one."""

    time: float
    ran: float = 0
    waited: float = 0

    def since(self, earlier: "Usage") -> float:
        """The seconds that have passed, less those spent waiting for a core. Time limits count these.

        Several threads can wait at once, so it is never less than the time spent running: a process that
        spins for ever reaches any limit.
        """
        passed = self.time - earlier.time
        return min(passed, max(passed - (self.waited - earlier.waited), self.ran - earlier.ran))


class UsageWindow:
    """The last WINDOW seconds of usage."""

    def __init__(self, first: Usage) -> None:
        self.latest = first
        self.starved = False
        self._window = deque([first])

    def add(self, usage: Usage) -> None:
        self._window.append(usage)
        while usage.time - self._window[1].time >= WINDOW:
            self._window.popleft()
        passed = usage.time - self._window[0].time
        self.latest = usage
        self.starved = passed >= WINDOW and usage.since(self._window[0]) < STARVED_BELOW * passed


class CpuMonitor(UsageWindow):
    """Follows every thread of the processes in `pids`, by the scheduler's own counters."""

    def __init__(self, *pids: int) -> None:
        super().__init__(Usage(time.monotonic()))
        self.pids = list(pids)
        self._threads = self._counters()

    def sample(self) -> Usage:
        before, self._threads = self._threads, self._counters()
        _, ran, waited = self.latest
        for thread, (has_run, has_waited) in self._threads.items():
            had_run, had_waited = before.get(thread, (0, 0))
            ran, waited = ran + has_run - had_run, waited + has_waited - had_waited
        self.add(Usage(time.monotonic(), ran, waited))
        return self.latest

    def _counters(self) -> dict[Path, tuple[float, float]]:
        counters = {}
        for pid in self.pids:
            try:
                threads = list(Path(f"/proc/{pid}/task").iterdir())
            except (FileNotFoundError, ProcessLookupError):  # it has ended
                continue
            for thread in threads:
                try:
                    ran, waited, _ = (thread / "schedstat").read_text().split()
                except (FileNotFoundError, ProcessLookupError):
                    continue
                counters[thread] = int(ran) / 1e9, int(waited) / 1e9
        return counters
