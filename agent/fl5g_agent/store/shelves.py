"""Bounded samples of flows in SQLite.

Flows are appended in lots to a shelf, and shelves share the room of their pool. When a pool overflows, only
its fullest shelves are thinned, so a flood takes nothing from another pool, nor from a shelf below its share.
"""

import logging
import secrets
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fl5g_agent.store.database import Damaged
from fl5g_agent.store.packing import pack, unpack
from fl5g_agent.store.sampling import Cutoff, Sample, fair_share, thin

SCHEMA = """
    CREATE TABLE IF NOT EXISTS lots (
        id INTEGER PRIMARY KEY, pool INTEGER, origin TEXT, slot INTEGER, kind INTEGER, size INTEGER,
        newest REAL,  -- arrival
        latest REAL,  -- arrival or start
        packed BLOB);
    CREATE INDEX IF NOT EXISTS shelves ON lots (pool, origin, slot, kind, size, newest, latest);
    CREATE TABLE IF NOT EXISTS revision (id INTEGER PRIMARY KEY, token INTEGER)
"""
MAX_SHELVES = 1000  # in a pool; past this, those that were fed longest ago go
THINNED_TO = 0.75  # of the room, so that thinning is rare
SMALL_LOT = 256
MAX_SMALL_LOTS = 8

_ON_SHELF = "pool = ? AND origin = ? AND slot = ? AND kind = ?"

log = logging.getLogger(__name__)


class Shelf(NamedTuple):
    pool: int
    origin: str
    slot: int
    kind: int


def put(db: sqlite3.Connection, shelf: Shelf, sample: Sample, room: int, now: float) -> dict[Shelf, Cutoff]:
    """Add flows and keep the pool within its room. Returns the cutoff of each shelf that was thinned."""
    sizes = _sizes(db, shelf.pool)
    sizes[shelf] = sizes.pop(shelf, 0) + len(sample)
    target = int(room * THINNED_TO)
    while len(sizes) > min(MAX_SHELVES, target):
        stalest = next(iter(sizes))
        db.execute(f"DELETE FROM lots WHERE {_ON_SHELF}", stalest)
        del sizes[stalest]
    share = fair_share(list(sizes.values()), target) if sum(sizes.values()) > room else room
    cutoffs = {}
    for full in (each for each, size in sizes.items() if size > share):
        whole = Sample.concat(_take_out(db, full) + ([sample] if full == shelf else []))
        kept, cutoffs[full] = thin(whole, share, now)
        _insert(db, full, kept)
    if shelf not in cutoffs:
        _append(db, shelf, sample)
    revise(db)
    return cutoffs


def read(db: sqlite3.Connection, where: str = "TRUE", *values: object) -> Iterator[tuple[Shelf, Sample]]:
    """Each lot that meets an SQL condition. A damaged lot does not cost the others."""
    query = f"SELECT pool, origin, slot, kind, packed FROM lots WHERE {where} ORDER BY pool, id"
    for *shelf, packed in db.execute(query, values):
        try:
            yield Shelf(*shelf), unpack(packed)
        except Damaged as error:
            log.warning("%s, and are left out (origin %r)", error, Shelf(*shelf).origin)


def remove(db: sqlite3.Connection, where: str, *values: object) -> int:
    """Delete the lots that meet an SQL condition, and say how many flows they held."""
    removed = count(db, where, *values)
    if removed:
        db.execute(f"DELETE FROM lots WHERE {where}", values)
        revise(db)
    return removed


def count(db: sqlite3.Connection, where: str = "TRUE", *values: object) -> int:
    return int(db.execute(f"SELECT total(size) FROM lots WHERE {where}", values).fetchone()[0])


def revision(db: sqlite3.Connection) -> int:
    """0 at first, and then a new random number after each change, so that a replaced file repeats none."""
    return int(db.execute("SELECT coalesce(max(token), 0) FROM revision").fetchone()[0])


def revise(db: sqlite3.Connection) -> None:
    db.execute("REPLACE INTO revision VALUES (0, ?)", (secrets.randbits(52),))


def _sizes(db: sqlite3.Connection, pool: int) -> dict[Shelf, int]:
    query = """SELECT origin, slot, kind, sum(size) FROM lots WHERE pool = ?
        GROUP BY origin, slot, kind ORDER BY max(newest)"""
    return {Shelf(pool, *names): size for *names, size in db.execute(query, (pool,))}


def _append(db: sqlite3.Connection, shelf: Shelf, sample: Sample) -> None:
    small = f"{_ON_SHELF} AND size < {SMALL_LOT}"
    if db.execute(f"SELECT count(*) FROM lots WHERE {small}", shelf).fetchone()[0] >= MAX_SMALL_LOTS:
        sample = Sample.concat([*_take_out(db, shelf, small), sample])
    _insert(db, shelf, sample)


def _take_out(db: sqlite3.Connection, shelf: Shelf, where: str = _ON_SHELF) -> list[Sample]:
    lots = [unpack(packed) for (packed,) in db.execute(f"SELECT packed FROM lots WHERE {where}", shelf)]
    db.execute(f"DELETE FROM lots WHERE {where}", shelf)
    return lots


def _insert(db: sqlite3.Connection, shelf: Shelf, sample: Sample) -> None:
    newest = sample.arrived.max()
    latest = np.fmax.reduce(sample.flows["StartTime"], initial=newest)
    lot = (*shelf, len(sample), newest, latest, pack(sample))
    db.execute("INSERT INTO lots VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", lot)
