"""Flows that wait for the agent."""

import threading
from collections import deque

from fl5g_replay.link import MESSAGE_ROWS
from fl5g_shared.flows import Flows


class Backlog:
    """A queue of messages' worth of flows, between two threads. Over its limit, the oldest flows go."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._batches: deque[Flows] = deque()
        self._filled = threading.Condition()

    def put(self, flows: Flows) -> int:
        """Return how many flows that pushed out."""
        with self._filled:
            self.size += len(flows)
            if self._batches and len(self._batches[-1]) + len(flows) <= MESSAGE_ROWS:
                flows = Flows.concat([self._batches.pop(), flows])
            starts = range(0, len(flows), MESSAGE_ROWS)
            self._batches.extend(flows.take(slice(start, start + MESSAGE_ROWS)) for start in starts)
            dropped = max(0, self.size - self._limit)
            while (excess := self.size - self._limit) > 0:
                oldest = self._pop()
                if len(oldest) > excess:
                    self._batches.appendleft(oldest.take(slice(excess, None)))
                    self.size = self._limit
            self._filled.notify()
            return dropped

    def take(self, seconds: float) -> Flows | None:
        with self._filled:
            return self._pop() if self._filled.wait_for(lambda: self._batches, seconds) else None

    def _pop(self) -> Flows:
        oldest = self._batches.popleft()
        self.size -= len(oldest)
        return oldest
