"""From the stream to the shelves: sift each batch, and queue what passes for a writer."""

import sqlite3
import threading
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.store import shelves
from fl5g_agent.store.database import transaction
from fl5g_agent.store.sampling import Sample, thin
from fl5g_agent.store.shelves import Shelf
from fl5g_agent.store.sieve import SeenVectors, Sieve
from fl5g_shared.flows import Flows

# Sifting has a fixed cost, so the stream leaves a few small batches for the writer to sift.
SMALL_BATCH = 128
MAX_UNSIFTED = 32
HURRY_ROWS = 8192
MAX_QUEUED_ROWS = 30_000
MAX_QUEUED_PARTS = 32  # of one shelf, before they are joined
MAX_QUEUED_SHELVES = 1000
MAX_SIEVES = 256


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
        self._sieves: dict[tuple[str, int], Sieve] = {}
        self._unsifted: deque[tuple[Flows, str, int, float]] = deque()
        self._queues: dict[Shelf, list[Sample]] = {}
        self._queued = 0
        self._data_version = 0
        self.offered = 0
        self.shed = 0  # flows sampled away before their turn, because the disk lagged

    def offer(self, flows: Flows, origin: str, slot: int, now: float) -> bool:
        """Returns whether so much is queued that the writer should hurry."""
        self.offered += len(flows)
        if len(flows) <= SMALL_BATCH and len(self._unsifted) < MAX_UNSIFTED:
            self._unsifted.append((flows, origin, slot, now))
        else:
            self._sift(flows, origin, slot, now)
        return self._queued >= HURRY_ROWS or len(self._queues) > MAX_QUEUED_SHELVES // 2

    def write(self, db: sqlite3.Connection, now: float) -> None:
        """Store all that is queued. Whatever cannot be stored stays queued."""
        (version,) = db.execute("PRAGMA data_version").fetchone()
        if version != self._data_version:  # a purge may have made room
            self._data_version, self._sieves = version, {}
        for _ in range(len(self._unsifted)):
            self._sift(*self._unsifted.popleft())
        for shelf in list(self._queues):
            self._write_shelf(db, shelf, now)

    def _sift(self, flows: Flows, origin: str, slot: int, now: float) -> None:
        passed = list(self._sieve(origin, slot, now).sift(flows, self._kinds(flows), now))
        with self._lock:
            for kind, sample in passed:
                self._enqueue(Shelf(self._pool(slot, kind), origin, slot, kind), sample, now)

    def _sieve(self, origin: str, slot: int, now: float) -> Sieve:
        sieve = self._sieves.get((origin, slot))
        if sieve is None or sieve.is_stale(now):
            if len(self._sieves) >= MAX_SIEVES:
                self._sieves = {}
            sieve = self._sieves[origin, slot] = Sieve(self._seen, now)
        return sieve

    def _enqueue(self, shelf: Shelf, sample: Sample, now: float) -> None:
        if shelf not in self._queues and len(self._queues) >= MAX_QUEUED_SHELVES:
            self.shed += len(sample)
            return
        queue = self._queues.setdefault(shelf, [])
        queue.append(sample)
        self._queued += len(sample)
        if len(queue) >= MAX_QUEUED_PARTS:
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
            if sieve := self._sieves.get((thinned.origin, thinned.slot)):
                sieve.tighten(thinned.kind, cutoff)
