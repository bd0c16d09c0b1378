"""Bounded, stratified samples of flows in SQLite.

Flows are appended in chunks to a stratum, and strata share a quota. When a quota overflows, only its largest
strata are downsampled, so a flood takes nothing from another quota, nor from a stratum below its share.
In SQL, a chunk is a row of `lots`, its quota is `pool`, and its period is `slot`.
"""

import logging
import secrets
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fl5g_agent.store.sampling import Sample, Thresholds, downsample, fair_share
from fl5g_shared.database import Damaged
from fl5g_shared.errors import FormatError
from fl5g_shared.flows.batch import ADDRESSES, CODES, NUMBERS, OPTIONAL_CODES, Flows
from fl5g_shared.flows.schema import (
    cause_code,
    class_code,
    handshake_code,
    missing_code,
    proto_code,
    state_code,
)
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
MAX_STRATA = 1000  # in a quota; past this, those that were added to longest ago are deleted
DOWNSAMPLED_TO = 0.75  # of the capacity, so that downsampling is rare
SMALL_CHUNK = 256
MAX_SMALL_CHUNKS = 8

_IN_STRATUM = "pool = ? AND origin = ? AND slot = ? AND kind = ?"
FORMAT: Format[pa.RecordBatch] = Format([lambda batch: batch])  # 2 may have OPTIONAL_CODES
_VERSION_KEY = b"fl5g.format"
_CHECKSUM, _LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_EXTRA = ("Arrived", "Ticket")

log = logging.getLogger(__name__)


class Stratum(NamedTuple):
    quota: int
    origin: str
    period: int  # or a label's id
    kind: int  # a class in the buffer and labels; in the history, 1 if the verdict is an attack


def put(
    db: sqlite3.Connection, stratum: Stratum, sample: Sample, capacity: int, now: float
) -> dict[Stratum, Thresholds]:
    """Add flows and keep within the quota. Returns the thresholds of each stratum that was downsampled."""
    sizes = _sizes(db, stratum.quota)
    sizes[stratum] = sizes.pop(stratum, 0) + len(sample)
    target = int(capacity * DOWNSAMPLED_TO)
    while len(sizes) > min(MAX_STRATA, target):
        oldest = next(iter(sizes))
        db.execute(f"DELETE FROM lots WHERE {_IN_STRATUM}", oldest)
        del sizes[oldest]
    share = fair_share(list(sizes.values()), target) if sum(sizes.values()) > capacity else capacity
    thresholds = {}
    for full in (each for each, size in sizes.items() if size > share):
        whole = Sample.concat(_take_out(db, full) + ([sample] if full == stratum else []))
        kept, thresholds[full] = downsample(whole, share, now)
        _insert(db, full, kept)
    if stratum not in thresholds:
        _append(db, stratum, sample)
    revise(db)
    return thresholds


def read(db: sqlite3.Connection, where: str = "TRUE", *values: object) -> Iterator[tuple[Stratum, Sample]]:
    """Each chunk that meets an SQL condition. A damaged chunk does not cost the others."""
    query = f"SELECT pool, origin, slot, kind, packed FROM lots WHERE {where} ORDER BY pool, id"
    for *stratum, packed in db.execute(query, values):
        try:
            yield Stratum(*stratum), unpack(packed)
        except Damaged as error:
            log.warning("%s, and are left out (origin %r)", error, Stratum(*stratum).origin)


def remove(db: sqlite3.Connection, where: str, *values: object) -> int:
    """Delete the chunks that meet an SQL condition, and say how many flows they held."""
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


def _sizes(db: sqlite3.Connection, quota: int) -> dict[Stratum, int]:
    query = """SELECT origin, slot, kind, sum(size) FROM lots WHERE pool = ?
        GROUP BY origin, slot, kind ORDER BY max(newest)"""
    return {Stratum(quota, *names): size for *names, size in db.execute(query, (quota,))}


def _append(db: sqlite3.Connection, stratum: Stratum, sample: Sample) -> None:
    small = f"{_IN_STRATUM} AND size < {SMALL_CHUNK}"
    if db.execute(f"SELECT count(*) FROM lots WHERE {small}", stratum).fetchone()[0] >= MAX_SMALL_CHUNKS:
        sample = Sample.concat([*_take_out(db, stratum, small), sample])
    _insert(db, stratum, sample)


def _take_out(db: sqlite3.Connection, stratum: Stratum, where: str = _IN_STRATUM) -> list[Sample]:
    chunks = [unpack(packed) for (packed,) in db.execute(f"SELECT packed FROM lots WHERE {where}", stratum)]
    db.execute(f"DELETE FROM lots WHERE {where}", stratum)
    return chunks


def _insert(db: sqlite3.Connection, stratum: Stratum, sample: Sample) -> None:
    newest = sample.arrived.max()
    latest = np.fmax.reduce(sample.flows["StartTime"], initial=newest)
    chunk = (*stratum, len(sample), newest, latest, pack(sample))
    db.execute("INSERT INTO lots VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", chunk)


def pack(sample: Sample) -> bytes:
    batch = replace(sample.flows, tunnels=None).to_arrow()
    for name, values in zip(_EXTRA, (sample.arrived, sample.priority), strict=True):
        batch = batch.append_column(name, pa.array(values))
    return pack_batch(batch, FORMAT)


def pack_batch(batch: pa.RecordBatch, form: Format[pa.RecordBatch]) -> bytes:
    """A checksum, a length, and an Arrow IPC stream compressed with Zstandard. No version in it means 1."""
    plain = to_ipc(batch.replace_schema_metadata({_VERSION_KEY: str(form.version)}))
    body: bytes = _LENGTH.pack(plain.size) + pa.compress(plain, "zstd", asbytes=True)
    return _CHECKSUM.pack(zlib.crc32(body)) + body


def unpack(packed: bytes) -> Sample:
    try:
        return _sample(unpack_batch(packed, FORMAT, "flows"))
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise FormatError(f"this release cannot read some stored flows: {error}") from error


def unpack_batch(packed: bytes, form: Format[pa.RecordBatch], what: str) -> pa.RecordBatch:
    body = memoryview(packed)[_CHECKSUM.size :]
    if not body or _CHECKSUM.pack(zlib.crc32(body)) != packed[: _CHECKSUM.size]:
        raise Damaged(f"stored {what} fail their checksum")
    try:
        plain = pa.decompress(body[_LENGTH.size :], _LENGTH.unpack_from(body)[0], "zstd")
        batch = pa.ipc.open_stream(plain).read_next_batch()
        version = int((batch.schema.metadata or {}).get(_VERSION_KEY, 1))
        return form.upgrade(batch, version, f"a batch of stored {what}")
    except (pa.ArrowException, OSError, KeyError, ValueError, struct.error) as error:
        raise FormatError(f"this release cannot read some stored {what}: {error}") from error


def _sample(batch: pa.RecordBatch) -> Sample:
    """Flows were checked when they arrived, and are not checked again: a stricter release must keep them."""
    numbers = np.array([batch[name].to_numpy() for name in NUMBERS])
    codes = np.zeros((len(CODES), batch.num_rows), np.int8)
    for row, code in enumerate(
        (proto_code, state_code, cause_code, class_code, missing_code, handshake_code)
    ):
        if CODES[row] in OPTIONAL_CODES and CODES[row] not in batch.schema.names:
            continue
        words = batch[CODES[row]]
        codes[row] = np.take(list(map(code, words.dictionary.to_pylist())), words.indices.to_numpy())
    flows = Flows(numbers, codes, *(batch[name] for name in ADDRESSES))
    return Sample(flows, *(batch[name].to_numpy() for name in _EXTRA))
