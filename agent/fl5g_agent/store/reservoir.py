"""Discarding, in the stream and at little cost, the flows that thinning would discard anyway."""

import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.store import samples
from fl5g_agent.store.database import transaction
from fl5g_agent.store.samples import Stratum
from fl5g_agent.store.sampling import Sample, Thresholds, downsample, vector_hashes
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES

# Cutoffs only save work, and go stale: a pause may hide a purge, and stored tickets grow with age.
PAUSE_SECONDS = 0.5
LIFE_SECONDS = 600

_SLOT_BITS = 17
_random = np.random.default_rng()


class SeenVectors:
    """A table of fixed size that remembers most of the hashes put into it."""

    def __init__(self) -> None:
        self._slots = np.zeros(2**_SLOT_BITS, np.uint64)

    def add(self, hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Remember the hashes, and return the index of one of each that was new."""
        slots = (hashes >> 16).view(np.int64) & (2**_SLOT_BITS - 1)
        new = np.flatnonzero(self._slots[slots] != hashes)
        new = new[np.unique(hashes[new], return_index=True)[1]]
        self._slots[slots[new]] = hashes[new]
        return new


class SampleFilter:
    """Passes a flow whose own ticket, or whose vector's, is under the cutoff for its kind."""

    def __init__(self, seen: SeenVectors, now: float) -> None:
        self._made = self._used = now
        self._seen = seen
        self._salts = _random.bit_generator.random_raw(len(CLASSES))  # so that nothing counts as seen
        self._cutoffs = np.ones((len(Thresholds._fields), len(CLASSES)))

    def is_stale(self, now: float) -> bool:
        return not (now - self._used < PAUSE_SECONDS and 0 <= now - self._made < LIFE_SECONDS)

    def tighten(self, kind: int, cutoff: Thresholds) -> None:
        self._cutoffs[:, kind] = cutoff

    def sift(self, flows: Flows, kinds: NDArray[np.int8], now: float) -> Iterator[tuple[int, Sample]]:
        """The flows that pass, by kind."""
        self._used = max(self._used, now)
        tickets = _random.random(len(flows))
        flow_cutoffs, vector_cutoffs = self._cutoffs.take(kinds, axis=1)
        passed = tickets < flow_cutoffs
        if not passed.all():
            hashes = vector_hashes(flows)
            hopeful = np.flatnonzero(hashes < vector_cutoffs * 2.0**64)
            passed[hopeful[self._seen.add(hashes[hopeful] ^ self._salts.take(kinds[hopeful]))]] = True
        rows = np.flatnonzero(passed)
        if not len(rows):
            return
        rows = rows[kinds[rows].argsort(kind="stable")]
        sample, start = Sample(flows.take(rows), np.full(len(rows), now, np.float64), tickets[rows]), 0
        for kind, size in enumerate(np.bincount(kinds[rows]).tolist()):
            if size:
                yield kind, sample if size == len(sample) else sample.take(slice(start, start + size))
                start += size


# MERGED fl5g_agent.store.reservoir:
# From the stream to the shelves: sift each batch, and queue what passes for a writer.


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
        self._sieves: dict[tuple[str, int], SampleFilter] = {}
        self._unsifted: deque[tuple[Flows, str, int, float]] = deque()
        self._queues: dict[Stratum, list[Sample]] = {}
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
                self._enqueue(Stratum(self._pool(slot, kind), origin, slot, kind), sample, now)

    def _sieve(self, origin: str, slot: int, now: float) -> SampleFilter:
        sieve = self._sieves.get((origin, slot))
        if sieve is None or sieve.is_stale(now):
            if len(self._sieves) >= MAX_SIEVES:
                self._sieves = {}
            sieve = self._sieves[origin, slot] = SampleFilter(self._seen, now)
        return sieve

    def _enqueue(self, shelf: Stratum, sample: Sample, now: float) -> None:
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

    def _dequeue(self, shelf: Stratum) -> Sample:
        sample = Sample.concat(self._queues.pop(shelf, []))
        self._queued -= len(sample)
        return sample

    def _halve_the_longest_queue(self, now: float) -> None:
        """Make room while the disk is slow or full, at no cost to rare kinds."""
        shelf = max(self._queues, key=lambda shelf: sum(map(len, self._queues[shelf])))
        whole = self._dequeue(shelf)
        half, _ = downsample(whole, len(whole) // 2, now)
        self.shed += len(whole) - len(half)
        if len(half):
            self._queues[shelf] = [half]
            self._queued += len(half)

    def _write_shelf(self, db: sqlite3.Connection, shelf: Stratum, now: float) -> None:
        with self._lock:
            sample = self._dequeue(shelf)
        if not len(sample):
            return
        try:
            with transaction(db):
                cutoffs = samples.put(db, shelf, sample, self._room, now)
        except BaseException:
            with self._lock:
                self._enqueue(shelf, sample, now)
            raise
        for thinned, cutoff in cutoffs.items():
            if sieve := self._sieves.get((thinned.origin, thinned.slot)):
                sieve.tighten(thinned.kind, cutoff)
