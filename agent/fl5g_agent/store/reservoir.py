"""From the stream to the shelves: gather small batches, sift them, and queue the rest for a writer."""

import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.store import shelves
from fl5g_agent.store.database import transaction
from fl5g_agent.store.sampling import Sample, thin
from fl5g_agent.store.shelves import Shelf
from fl5g_agent.store.sieve import SeenVectors, Sieve
from fl5g_shared.flows import Flows

# Sifting has a fixed cost, so small batches are gathered first.
GATHER_BATCHES = 48
GATHER_ROWS = 4096
HURRY_ROWS = 8192
MAX_QUEUED_ROWS = 30_000
MAX_FEEDS = 256
# Cutoffs only save work, and go stale: a pause may hide a purge, and stored tickets grow with age.
PAUSE_SECONDS = 0.5
SIEVE_SECONDS = 600


@dataclass
class _Feed:
    """The flows of one origin in one slot."""

    sieve: Sieve
    sieve_made: float
    last_offer: float
    gathered: list[Flows] = field(default_factory=list)
    gathered_rows: int = 0


class Reservoir:
    """`offer` is for the stream's thread and `write` for a writer's.

    `kinds` sorts flows onto shelves, and `pool` gives the pool of a slot and a kind.
    """

    def __init__(
        self, room: int, kinds: Callable[[Flows], NDArray[np.int8]], pool: Callable[[int, int], int]
    ) -> None:
        self._room, self._kinds, self._pool = room, kinds, pool
        self._lock = threading.Lock()
        self._seen = SeenVectors()
        self._feeds: dict[tuple[str, int], _Feed] = {}
        self._queues: dict[Shelf, list[Sample]] = {}
        self._queued = 0
        self._data_version = 0
        self.offered = 0
        self.shed = 0  # flows sampled away before their turn, because the disk lagged

    def offer(self, flows: Flows, origin: str, slot: int, now: float) -> bool:
        """Returns whether so much is queued that the writer should hurry."""
        with self._lock:
            self.offered += len(flows)
            feed = self._feed(origin, slot, now)
            if feed is None:
                self.shed += len(flows)
                return True
            feed.gathered.append(flows)
            feed.gathered_rows += len(flows)
            if feed.gathered_rows >= GATHER_ROWS or len(feed.gathered) >= GATHER_BATCHES:
                self._sift(origin, slot)
            return self._queued >= HURRY_ROWS or len(self._feeds) > MAX_FEEDS // 2

    def write(self, db: sqlite3.Connection, now: float) -> None:
        """Store all that was offered. Whatever cannot be stored stays queued."""
        (version,) = db.execute("PRAGMA data_version").fetchone()
        changed_by_another, self._data_version = version != self._data_version, version
        for key, feed in list(self._feeds.items()):
            with self._lock:
                if changed_by_another:
                    feed.sieve = Sieve(self._seen)
                self._sift(*key)
                if abs(now - feed.last_offer) > PAUSE_SECONDS or len(self._feeds) > MAX_FEEDS // 2:
                    del self._feeds[key]
        for shelf in list(self._queues):
            self._write_shelf(db, shelf, now)

    def _feed(self, origin: str, slot: int, now: float) -> _Feed | None:
        feed = self._feeds.get((origin, slot))
        if feed is None:
            if len(self._feeds) >= MAX_FEEDS:
                return None
            feed = self._feeds[origin, slot] = _Feed(Sieve(self._seen), now, now)
        elif not (now - feed.last_offer < PAUSE_SECONDS and 0 <= now - feed.sieve_made < SIEVE_SECONDS):
            self._sift(origin, slot)
            feed.sieve, feed.sieve_made = Sieve(self._seen), now
        feed.last_offer = now
        return feed

    def _sift(self, origin: str, slot: int) -> None:
        feed = self._feeds[origin, slot]
        if feed.gathered:
            flows, feed.gathered, feed.gathered_rows = Flows.concat(feed.gathered), [], 0
            for kind, sample in feed.sieve.sift(flows, self._kinds(flows), feed.last_offer):
                self._enqueue(Shelf(self._pool(slot, kind), origin, slot, kind), sample, feed.last_offer)

    def _enqueue(self, shelf: Shelf, sample: Sample, now: float) -> None:
        queue = self._queues.setdefault(shelf, [])
        queue.append(sample)
        self._queued += len(sample)
        if len(queue) >= GATHER_BATCHES:
            queue[:] = [Sample.concat(queue)]
        while self._queued > MAX_QUEUED_ROWS:
            self._halve_the_longest_queue(now)

    def _dequeue(self, shelf: Shelf) -> Sample:
        sample = Sample.concat(self._queues.pop(shelf, []))
        self._queued -= len(sample)
        return sample

    def _halve_the_longest_queue(self, now: float) -> None:
        """Make room while the disk is slow or full, at no cost to rare kinds."""
        shelf = max(self._queues, key=lambda shelf: sum(map(len, self._queues[shelf])))
        whole = self._dequeue(shelf)
        half, _ = thin(whole, len(whole) // 2, now)
        self.shed += len(whole) - len(half)
        if len(half):
            self._queues[shelf] = [half]
            self._queued += len(half)

    def _write_shelf(self, db: sqlite3.Connection, shelf: Shelf, now: float) -> None:
        with self._lock:
            sample = self._dequeue(shelf)
        if not len(sample):
            return
        try:
            with transaction(db):
                cutoffs = shelves.put(db, shelf, sample, self._room, now)
        except BaseException:
            with self._lock:
                self._enqueue(shelf, sample, now)
            raise
        for thinned, cutoff in cutoffs.items():
            if feed := self._feeds.get((thinned.origin, thinned.slot)):
                feed.sieve.tighten(thinned.kind, cutoff)
