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

GATHER_BATCHES = 48
GATHER_ROWS = 4096
HURRY_ROWS = 8192
MAX_QUEUED_ROWS = 40_000
MAX_FEEDS = 256
# Cutoffs only save work, and go stale: a pause may hide a purge, and stored tickets grow with age.
PAUSE_SECONDS = 0.5
SIEVE_SECONDS = 600


@dataclass
class _Feed:
    """What one origin has offered for one slot since the last write."""

    sieve: Sieve
    sieve_made: float
    last_offer: float
    gathered: list[Flows] = field(default_factory=list)
    gathered_rows: int = 0
    sifted: list[Sample] = field(default_factory=list)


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
        self._data_version = 0
        self.queued = self.offered = self.dropped = 0

    def offer(self, flows: Flows, origin: str, slot: int, now: float) -> bool:
        """Returns whether so much is queued that the writer should hurry."""
        with self._lock:
            self.offered += len(flows)
            feed = self._feed(origin, slot, now)
            if feed is None:
                self.dropped += len(flows)
                return True
            feed.gathered.append(flows)
            feed.gathered_rows += len(flows)
            if feed.gathered_rows >= GATHER_ROWS or len(feed.gathered) >= GATHER_BATCHES:
                self._queue(feed, self._sift(feed, feed.gathered))
                feed.gathered, feed.gathered_rows = [], 0
            return self.queued >= HURRY_ROWS or len(self._feeds) > MAX_FEEDS // 2

    def write(self, db: sqlite3.Connection, now: float) -> None:
        """Store all that was offered. Whatever cannot be stored stays queued."""
        (version,) = db.execute("PRAGMA data_version").fetchone()
        with self._lock:
            changed_by_another, self._data_version = version != self._data_version, version
            feeds = list(self._feeds.items())
        for (origin, slot), feed in feeds:
            if changed_by_another:
                feed.sieve = Sieve(self._seen)
            self._write_feed(db, feed, origin, slot, now)
        with self._lock:
            self._feeds = {
                key: feed
                for key, feed in self._feeds.items()
                if feed.gathered or feed.sifted or abs(now - feed.last_offer) < PAUSE_SECONDS
            }

    def _feed(self, origin: str, slot: int, now: float) -> _Feed | None:
        feed = self._feeds.get((origin, slot))
        if feed is None:
            if len(self._feeds) >= MAX_FEEDS:
                return None
            feed = self._feeds[origin, slot] = _Feed(Sieve(self._seen), now, now)
        elif not (now - feed.last_offer < PAUSE_SECONDS and 0 <= now - feed.sieve_made < SIEVE_SECONDS):
            feed.sieve, feed.sieve_made = Sieve(self._seen), now
        feed.last_offer = now
        return feed

    def _sift(self, feed: _Feed, batches: list[Flows]) -> Sample:
        flows = Flows.concat(batches)
        return feed.sieve.sift(flows, self._kinds(flows), feed.last_offer)

    def _queue(self, feed: _Feed, sample: Sample) -> None:
        if len(sample):
            feed.sifted.append(sample)
            self.queued += len(sample)
        if len(feed.sifted) >= GATHER_BATCHES:
            feed.sifted = [Sample.concat(feed.sifted)]
        while self.queued > MAX_QUEUED_ROWS:
            self._halve_the_commonest()

    def _halve_the_commonest(self) -> None:
        """Make room while the disk is slow or full, at no cost to rare kinds."""
        feed = max(self._feeds.values(), key=lambda feed: sum(map(len, feed.sifted)))
        whole = Sample.concat(feed.sifted)
        kinds = self._kinds(whole.flows)
        commonest = kinds == np.bincount(kinds).argmax()
        many = whole.take(commonest)
        fewer, _ = thin(many, len(many) // 2, feed.last_offer)
        feed.sifted = [whole.take(~commonest), fewer]
        self.queued -= len(many) - len(fewer)
        self.dropped += max(0, min(len(many), self._room) - len(fewer))

    def _write_feed(self, db: sqlite3.Connection, feed: _Feed, origin: str, slot: int, now: float) -> None:
        with self._lock:
            gathered, parts = feed.gathered, feed.sifted
            feed.gathered, feed.gathered_rows, feed.sifted = [], 0, []
            self.queued -= sum(map(len, parts))
        sample = Sample.concat([*parts, self._sift(feed, gathered)] if gathered else parts)
        del gathered, parts
        if not len(sample):
            return
        kinds, cutoffs = self._kinds(sample.flows), {}
        try:
            with transaction(db):
                for kind in np.flatnonzero(np.bincount(kinds)).tolist():
                    shelf = Shelf(self._pool(slot, kind), origin, slot, kind)
                    cutoffs |= shelves.put(db, shelf, sample.take(kinds == kind), self._room, now)
        except BaseException:
            with self._lock:
                self._queue(feed, sample)
            raise
        for shelf, cutoff in cutoffs.items():
            if thinned := self._feeds.get((shelf.origin, shelf.slot)):
                thinned.sieve.tighten(shelf.kind, cutoff)
