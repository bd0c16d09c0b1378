"""The flows that wait for the agent, and which of them go when there are too many."""

import threading
from collections import deque
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from fl5g_replay.sender import MESSAGE_ROWS
from fl5g_shared.flows.batch import Flows
from fl5g_shared.sessions.events import Event

SHED_TO = 0.75  # of the limit, since choosing takes a pass over all that waits
BUSY_SHARE = 1 / 64  # of the limit; a host with fewer flows waiting is no busier than any other
EARLY_MESSAGES = 16
EARLY_SECONDS = 1  # an early report that waited longer would only hold up the final records
MAX_EVENTS = 50_000
EVENT_BYTES = 2000  # in one message, whose metadata also holds the sensor's name and health


class Message(NamedTuple):
    flows: Flows
    early: bool


class Backlog:
    """A queue of messages' worth of flows, between two threads. Early reports go first."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._batches: deque[Flows] = deque()
        self._early: deque[tuple[float, Flows]] = deque(maxlen=EARLY_MESSAGES)
        self.sessions: deque[Event] = deque()
        self._filled = threading.Condition()

    def put(self, flows: Flows) -> int:
        """Return how many flows were shed to make room."""
        if not len(flows):
            return 0
        with self._filled:
            offered = self.size = self.size + len(flows)
            if self.size > self._limit:
                flows = Flows.concat([*self._batches, flows])
                self._batches.clear()
                self.size = max(1, int(SHED_TO * self._limit))
                flows = flows.take(_kept(flows, self.size, int(BUSY_SHARE * self._limit)))
            elif self._batches and len(self._batches[-1]) + len(flows) <= MESSAGE_ROWS:
                flows = Flows.concat([self._batches.pop(), flows])
            self._batches.extend(flows.pieces(MESSAGE_ROWS))
            self._filled.notify()
            return offered - self.size

    def put_early(self, flows: Flows, now: float) -> None:
        if len(flows):
            with self._filled:
                self._early.extend((now, piece) for piece in flows.pieces(MESSAGE_ROWS))
                self._filled.notify()

    def put_sessions(self, events: list[Event]) -> None:
        """When too many wait, they give way to a gap."""
        with self._filled:
            self.sessions.extend(events)
            if len(self.sessions) > MAX_EVENTS:
                self.sessions = deque([Event("gap", self.sessions[0].time)])

    def take_sessions(self) -> tuple[Event, ...]:
        """One message's worth."""
        events: list[Event] = []
        size = 0
        with self._filled:
            while self.sessions:
                size += len(msgspec.json.encode(self.sessions[0])) + 1
                if events and size > EVENT_BYTES:
                    break
                events.append(self.sessions.popleft())
        return tuple(events)

    def take(self, seconds: float, now: float) -> Message | None:
        with self._filled:
            while self._early and now - self._early[0][0] > EARLY_SECONDS:
                self._early.popleft()
            if not self._filled.wait_for(lambda: self._early or self._batches, seconds):
                return None
            if self._early:
                return Message(self._early.popleft()[1], early=True)
            self.size -= len(self._batches[0])
            return Message(self._batches.popleft(), early=False)


def _kept(flows: Flows, room: int, busy: int) -> NDArray[np.intp]:
    """The rows that stay. The busiest destinations lose their oldest flows first, and then all do."""
    hosts = flows.dst.dictionary_encode().indices.to_numpy()
    counts = np.bincount(hosts)
    newer = np.empty(len(hosts), np.int64)  # flows to the same host
    newer[np.argsort(hosts, kind="stable")] = np.repeat(np.cumsum(counts), counts) - np.arange(len(hosts)) - 1
    rank = np.maximum(newer, busy - 1) * len(hosts) - np.arange(len(hosts))
    return np.sort(np.argpartition(rank, room - 1)[:room])
