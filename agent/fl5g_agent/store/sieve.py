"""Discarding, in the stream and at little cost, the flows that thinning would discard anyway."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.store.sampling import Cutoff, Sample, vector_hashes
from fl5g_shared.flows import Flows
from fl5g_shared.vocabulary import CLASSES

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


class Sieve:
    """Passes a flow whose own ticket, or whose vector's, is under the cutoff for its kind."""

    def __init__(self, seen: SeenVectors, now: float) -> None:
        self._made = self._used = now
        self._seen = seen
        self._salts = _random.bit_generator.random_raw(len(CLASSES))  # so that nothing counts as seen
        self._cutoffs = np.ones((len(Cutoff._fields), len(CLASSES)))

    def is_stale(self, now: float) -> bool:
        return not (now - self._used < PAUSE_SECONDS and 0 <= now - self._made < LIFE_SECONDS)

    def tighten(self, kind: int, cutoff: Cutoff) -> None:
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
