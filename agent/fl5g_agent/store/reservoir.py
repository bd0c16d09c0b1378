"""From the pipeline to the disk: drop early what downsampling would drop, and queue the rest for a writer."""

import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.store import samples
from fl5g_agent.store.samples import Stratum
from fl5g_agent.store.sampling import Sample, Thresholds, downsample, vector_hashes
from fl5g_shared.database import transaction
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES

# Thresholds only save work, and go stale: a pause may hide a purge, and stored priorities grow with age.
PAUSE_SECONDS = 0.5
LIFE_SECONDS = 600
# Filtering has a fixed cost, so the pipeline leaves a few small batches for the writer to filter.
SMALL_BATCH = 128
MAX_UNFILTERED = 32
URGENT_ROWS = 8192
MAX_QUEUED_ROWS = 30_000
MAX_QUEUED_PARTS = 32  # of one stratum, before they are joined
MAX_QUEUED_STRATA = 1000
MAX_FILTERS = 256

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
    """Passes a flow whose own priority, or whose vector's, is under the threshold for its kind."""

    def __init__(self, seen: SeenVectors, now: float) -> None:
        self._made = self._used = now
        self._seen = seen
        self._salts = _random.bit_generator.random_raw(len(CLASSES))  # so that nothing counts as seen
        self._thresholds = np.ones((len(Thresholds._fields), len(CLASSES)))

    def is_stale(self, now: float) -> bool:
        return not (now - self._used < PAUSE_SECONDS and 0 <= now - self._made < LIFE_SECONDS)

    def set_thresholds(self, kind: int, threshold: Thresholds) -> None:
        self._thresholds[:, kind] = threshold

    def apply(self, flows: Flows, kinds: NDArray[np.int8], now: float) -> Iterator[tuple[int, Sample]]:
        """The flows that pass, by kind."""
        self._used = max(self._used, now)
        priorities = _random.random(len(flows))
        flow_thresholds, vector_thresholds = self._thresholds.take(kinds, axis=1)
        passed = priorities < flow_thresholds
        if not passed.all():
            hashes = vector_hashes(flows)
            candidates = np.flatnonzero(hashes < vector_thresholds * 2.0**64)
            passed[candidates[self._seen.add(hashes[candidates] ^ self._salts.take(kinds[candidates]))]] = (
                True
            )
        rows = np.flatnonzero(passed)
        if not len(rows):
            return
        rows = rows[kinds[rows].argsort(kind="stable")]
        sample, start = Sample(flows.take(rows), np.full(len(rows), now, np.float64), priorities[rows]), 0
        for kind, size in enumerate(np.bincount(kinds[rows]).tolist()):
            if size:
                yield kind, sample if size == len(sample) else sample.take(slice(start, start + size))
                start += size


class Reservoir:
    """`offer` is for the pipeline's thread and `write` for a writer's.

    `kinds` gives the kind of each flow, and `quota` the quota of a period and a kind.
    """

    def __init__(
        self, capacity: int, kinds: Callable[[Flows], NDArray[np.int8]], quota: Callable[[int, int], int]
    ) -> None:
        self._capacity, self._kinds, self._quota = capacity, kinds, quota
        self._lock = threading.Lock()
        self._seen = SeenVectors()
        self._filters: dict[tuple[str, int], SampleFilter] = {}
        self._unfiltered: deque[tuple[Flows, str, int, float]] = deque()
        self._queues: dict[Stratum, list[Sample]] = {}
        self._queued = 0
        self._data_version = 0
        self.offered = 0
        self.dropped = 0  # flows dropped from the queue because the disk lagged

    def offer(self, flows: Flows, origin: str, period: int, now: float) -> bool:
        """Returns whether so much is queued that the writer should run at once."""
        self.offered += len(flows)
        if len(flows) <= SMALL_BATCH and len(self._unfiltered) < MAX_UNFILTERED:
            self._unfiltered.append((flows, origin, period, now))
        else:
            self._filter(flows, origin, period, now)
        return self._queued >= URGENT_ROWS or len(self._queues) > MAX_QUEUED_STRATA // 2

    def write(self, db: sqlite3.Connection, now: float) -> None:
        """Store all that is queued. Whatever cannot be stored stays queued."""
        (version,) = db.execute("PRAGMA data_version").fetchone()
        if version != self._data_version:  # a purge may have made room
            self._data_version, self._filters = version, {}
        for _ in range(len(self._unfiltered)):
            self._filter(*self._unfiltered.popleft())
        for stratum in list(self._queues):
            self._write_stratum(db, stratum, now)

    def _filter(self, flows: Flows, origin: str, period: int, now: float) -> None:
        passed = list(self._filter_for(origin, period, now).apply(flows, self._kinds(flows), now))
        with self._lock:
            for kind, sample in passed:
                self._enqueue(Stratum(self._quota(period, kind), origin, period, kind), sample, now)

    def _filter_for(self, origin: str, period: int, now: float) -> SampleFilter:
        sample_filter = self._filters.get((origin, period))
        if sample_filter is None or sample_filter.is_stale(now):
            if len(self._filters) >= MAX_FILTERS:
                self._filters = {}
            sample_filter = self._filters[origin, period] = SampleFilter(self._seen, now)
        return sample_filter

    def _enqueue(self, stratum: Stratum, sample: Sample, now: float) -> None:
        if stratum not in self._queues and len(self._queues) >= MAX_QUEUED_STRATA:
            self.dropped += len(sample)
            return
        queue = self._queues.setdefault(stratum, [])
        queue.append(sample)
        self._queued += len(sample)
        if len(queue) >= MAX_QUEUED_PARTS:
            queue[:] = [Sample.concat(queue)]
        while self._queued > MAX_QUEUED_ROWS:
            self._halve_the_longest_queue(now)

    def _dequeue(self, stratum: Stratum) -> Sample:
        sample = Sample.concat(self._queues.pop(stratum, []))
        self._queued -= len(sample)
        return sample

    def _halve_the_longest_queue(self, now: float) -> None:
        """Make room while the disk is slow or full, at no cost to rare kinds."""
        stratum = max(self._queues, key=lambda stratum: sum(map(len, self._queues[stratum])))
        whole = self._dequeue(stratum)
        half, _ = downsample(whole, len(whole) // 2, now)
        self.dropped += len(whole) - len(half)
        if len(half):
            self._queues[stratum] = [half]
            self._queued += len(half)

    def _write_stratum(self, db: sqlite3.Connection, stratum: Stratum, now: float) -> None:
        with self._lock:
            sample = self._dequeue(stratum)
        if not len(sample):
            return
        try:
            with transaction(db):
                thresholds = samples.put(db, stratum, sample, self._capacity, now)
        except BaseException:
            with self._lock:
                self._enqueue(stratum, sample, now)
            raise
        for downsampled, threshold in thresholds.items():
            if sample_filter := self._filters.get((downsampled.origin, downsampled.period)):
                sample_filter.set_thresholds(downsampled.kind, threshold)
