"""Bounded samples of flows in SQLite.

Flows are appended in lots to a shelf, and shelves share the room of their pool. When a pool overflows, only
its fullest shelves are thinned, so a flood takes nothing from another pool, nor from a shelf below its share.
"""

import logging
import secrets
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fl5g_agent.store.database import Damaged
from fl5g_agent.store.sampling import Sample, Thresholds, downsample, fair_share
from fl5g_shared.errors import FormatError
from fl5g_shared.flows.batch import ADDRESSES, CODES, NUMBERS, Flows
from fl5g_shared.flows.schema import cause_code, class_code, proto_code, state_code
from fl5g_shared.formats import Format
from fl5g_shared.wire import to_ipc

SCHEMA = """
    CREATE TABLE IF NOT EXISTS lots (
        id INTEGER PRIMARY KEY, pool INTEGER, origin TEXT, slot INTEGER, kind INTEGER, size INTEGER,
        newest REAL,  -- arrival
        latest REAL,  -- arrival or start
        packed BLOB);
    CREATE INDEX IF NOT EXISTS shelves ON lots (pool, origin, slot, kind, size, newest, latest);
    CREATE TABLE IF NOT EXISTS revision (id INTEGER PRIMARY KEY, token INTEGER)
"""
MAX_STRATA = 1000  # in a pool; past this, those that were fed longest ago go
THINNED_TO = 0.75  # of the room, so that thinning is rare
SMALL_LOT = 256
MAX_SMALL_LOTS = 8

_ON_SHELF = "pool = ? AND origin = ? AND slot = ? AND kind = ?"

log = logging.getLogger(__name__)


class Stratum(NamedTuple):
    pool: int
    origin: str
    slot: int
    kind: int


def put(
    db: sqlite3.Connection, shelf: Stratum, sample: Sample, room: int, now: float
) -> dict[Stratum, Thresholds]:
    """Add flows and keep the pool within its room. Returns the cutoff of each shelf that was thinned."""
    sizes = _sizes(db, shelf.pool)
    sizes[shelf] = sizes.pop(shelf, 0) + len(sample)
    target = int(room * THINNED_TO)
    while len(sizes) > min(MAX_STRATA, target):
        stalest = next(iter(sizes))
        db.execute(f"DELETE FROM lots WHERE {_ON_SHELF}", stalest)
        del sizes[stalest]
    share = fair_share(list(sizes.values()), target) if sum(sizes.values()) > room else room
    cutoffs = {}
    for full in (each for each, size in sizes.items() if size > share):
        whole = Sample.concat(_take_out(db, full) + ([sample] if full == shelf else []))
        kept, cutoffs[full] = downsample(whole, share, now)
        _insert(db, full, kept)
    if shelf not in cutoffs:
        _append(db, shelf, sample)
    revise(db)
    return cutoffs


def read(db: sqlite3.Connection, where: str = "TRUE", *values: object) -> Iterator[tuple[Stratum, Sample]]:
    """Each lot that meets an SQL condition. A damaged lot does not cost the others."""
    query = f"SELECT pool, origin, slot, kind, packed FROM lots WHERE {where} ORDER BY pool, id"
    for *shelf, packed in db.execute(query, values):
        try:
            yield Stratum(*shelf), unpack(packed)
        except Damaged as error:
            log.warning("%s, and are left out (origin %r)", error, Stratum(*shelf).origin)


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


def _sizes(db: sqlite3.Connection, pool: int) -> dict[Stratum, int]:
    query = """SELECT origin, slot, kind, sum(size) FROM lots WHERE pool = ?
        GROUP BY origin, slot, kind ORDER BY max(newest)"""
    return {Stratum(pool, *names): size for *names, size in db.execute(query, (pool,))}


def _append(db: sqlite3.Connection, shelf: Stratum, sample: Sample) -> None:
    small = f"{_ON_SHELF} AND size < {SMALL_LOT}"
    if db.execute(f"SELECT count(*) FROM lots WHERE {small}", shelf).fetchone()[0] >= MAX_SMALL_LOTS:
        sample = Sample.concat([*_take_out(db, shelf, small), sample])
    _insert(db, shelf, sample)


def _take_out(db: sqlite3.Connection, shelf: Stratum, where: str = _ON_SHELF) -> list[Sample]:
    lots = [unpack(packed) for (packed,) in db.execute(f"SELECT packed FROM lots WHERE {where}", shelf)]
    db.execute(f"DELETE FROM lots WHERE {where}", shelf)
    return lots


def _insert(db: sqlite3.Connection, shelf: Stratum, sample: Sample) -> None:
    newest = sample.arrived.max()
    latest = np.fmax.reduce(sample.flows["StartTime"], initial=newest)
    lot = (*shelf, len(sample), newest, latest, pack(sample))
    db.execute("INSERT INTO lots VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", lot)


# MERGED fl5g_agent.store.packing:
# A sample as bytes: a checksum, a length, and an Arrow IPC stream compressed with Zstandard.
#
# The format's version is in the stream's metadata; a stream without one is of version 1. Stored flows were
# checked when they arrived, and are not checked again: a stricter release must not lose them.
#


FORMAT: Format[pa.RecordBatch] = Format()

_VERSION_KEY = b"fl5g.format"
_CHECKSUM, _LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_EXTRA = ("Arrived", "Ticket")


def pack(sample: Sample) -> bytes:
    batch = sample.flows.to_arrow()
    for name, values in zip(_EXTRA, (sample.arrived, sample.ticket), strict=True):
        batch = batch.append_column(name, pa.array(values))
    plain = to_ipc(batch.replace_schema_metadata({_VERSION_KEY: str(FORMAT.version)}))
    body: bytes = _LENGTH.pack(plain.size) + pa.compress(plain, "zstd", asbytes=True)
    return _CHECKSUM.pack(zlib.crc32(body)) + body


def unpack(packed: bytes) -> Sample:
    body = memoryview(packed)[_CHECKSUM.size :]
    if not body or _CHECKSUM.pack(zlib.crc32(body)) != packed[: _CHECKSUM.size]:
        raise Damaged("stored flows fail their checksum")
    try:
        plain = pa.decompress(body[_LENGTH.size :], _LENGTH.unpack_from(body)[0], "zstd")
        batch = pa.ipc.open_stream(plain).read_next_batch()
        version = int((batch.schema.metadata or {}).get(_VERSION_KEY, 1))
        return _sample(FORMAT.upgrade(batch, version, "a batch of stored flows"))
    except (pa.ArrowException, OSError, KeyError, ValueError, struct.error) as error:
        raise FormatError(f"this release cannot read some stored flows: {error}") from error


def _sample(batch: pa.RecordBatch) -> Sample:
    numbers = np.array([batch[name].to_numpy() for name in NUMBERS])
    codes = np.empty((len(CODES), batch.num_rows), np.int8)
    for row, code in enumerate((proto_code, state_code, cause_code, class_code)):
        words = batch[CODES[row]]
        codes[row] = np.take(list(map(code, words.dictionary.to_pylist())), words.indices.to_numpy())
    flows = Flows(numbers, codes, *(batch[name] for name in ADDRESSES))
    return Sample(flows, *(batch[name].to_numpy() for name in _EXTRA))
