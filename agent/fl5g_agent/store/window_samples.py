"""Bounded samples of host windows, in a table beside the flows of the history, the buffer and the labels.

The table is made with its first window, so a file without it needs no migration.
"""

import logging
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_agent.store import samples
from fl5g_agent.store.sampling import fair_share
from fl5g_shared.database import Damaged, transaction
from fl5g_shared.errors import FormatError
from fl5g_shared.formats import Format
from fl5g_shared.model.host import HOST_FEATURES, SHARES, WINDOW

Windows = NDArray[Any]  # of STORED
STORED = np.dtype([*WINDOW.descr, ("arrived", "<f8")])
FORMAT: Format[pa.RecordBatch] = Format()  # each input is a column under its name; changing them needs a step
MAX_CHUNKS = 16  # of a stratum, before they are joined
MAX_QUEUED, MAX_QUEUED_PARTS = 20_000, 64

_TABLE = """CREATE TABLE IF NOT EXISTS windows (
    id INTEGER PRIMARY KEY, quota INTEGER, origin TEXT, label INTEGER, size INTEGER,
    latest REAL,  -- arrival or end
    packed BLOB)"""
_INDEX = "CREATE INDEX IF NOT EXISTS window_strata ON windows (quota, origin, label, size, latest)"
_IN_STRATUM = "quota = ? AND origin = ? AND label = ?"
_SCALARS = ("start", "end", "label", "arrived")
_ENDS = ("source_high", "source_low", "victim_high", "victim_low")
_IS_SHARE, _FLOWS = np.isin(HOST_FEATURES, SHARES), HOST_FEATURES.index("flows")
_MULTIPLIERS = np.random.default_rng(0).bit_generator.random_raw(len(HOST_FEATURES)) | 1
_PLACE_BITS = 24
# NumPy copies plain bytes several times faster than it copies fields.
_BYTES = np.dtype(f"V{STORED.itemsize}")
_WINDOW_BYTES = np.dtype([("window", f"V{WINDOW.itemsize}"), ("arrived", "<f8")])

log = logging.getLogger(__name__)


class Stratum(NamedTuple):
    quota: int  # a period in the history, and otherwise a class
    origin: str
    label: int = 0  # the id of an operator's label


def stamped(windows: NDArray[Any], now: float) -> Windows:
    stored = np.empty(len(windows), STORED)
    stored.view(_WINDOW_BYTES)["window"], stored["arrived"] = windows.view(_WINDOW_BYTES["window"]), now
    return stored


def concat(parts: Iterable[Windows]) -> Windows:
    return np.concatenate([np.empty(0, _BYTES), *(part.view(_BYTES) for part in parts)]).view(STORED)


def downsample(windows: Windows, capacity: int) -> Windows:
    """At most `capacity`, taken from each sort of traffic in turn, and within a sort from each host in turn.

    A flood makes many windows of a few sorts, so it only pushes out its own.
    """
    if len(windows) <= capacity:
        return windows
    x = windows["x"]
    order = np.argsort(-x[:, _FLOWS])  # the fullest say most
    sort = _hashes((x + _IS_SHARE / np.float32(2)).astype(np.uint8))[order]
    source, victim = (_hashes(windows["ends"][:, at : at + 2])[order] for at in (0, 2))
    by_host = np.argsort(_turns(sort + source) + _turns(sort + victim), kind="stable")
    return windows.take(np.sort(order[by_host[_turns(sort[by_host]).argsort(kind="stable")[:capacity]]]))


def _turns(groups: NDArray[np.uint64]) -> NDArray[np.intp]:
    """For each, how many of its group come before it."""
    places, turns = np.arange(len(groups)), np.empty(len(groups), np.intp)
    ordered = np.sort(groups >> _PLACE_BITS << _PLACE_BITS | places.astype(np.uint64))
    first = np.diff(ordered >> _PLACE_BITS, prepend=np.uint64(0)) != 0
    turns[ordered & (1 << _PLACE_BITS) - 1] = places - np.maximum.accumulate(places * first)
    return turns


def _hashes(rows: NDArray[Any]) -> NDArray[np.uint64]:
    hashes: NDArray[np.uint64] = rows.astype(np.uint64) @ _MULTIPLIERS[: rows.shape[1]]
    return hashes


def put(db: sqlite3.Connection, stratum: Stratum, windows: Windows, capacity: int) -> None:
    """Add windows and keep within the quota, which its strata share evenly."""
    db.execute(_TABLE)
    db.execute(_INDEX)
    _insert(db, stratum, windows)
    query = "SELECT origin, label, sum(size), count(*) FROM windows WHERE quota = ? GROUP BY 1, 2"
    strata = db.execute(f"{query} ORDER BY max(id) DESC", (stratum.quota,)).fetchall()
    sizes, target = [size for _, _, size, _ in strata], int(capacity * samples.DOWNSAMPLED_TO)
    share = fair_share(sizes[:target], target) if sum(sizes) > capacity else capacity
    for age, (origin, label, size, chunks) in enumerate(strata):
        each = Stratum(stratum.quota, origin, label)
        if size > share or chunks > MAX_CHUNKS or age >= target:
            whole = concat(some for _, some in read(db, _IN_STRATUM, *each))
            db.execute(f"DELETE FROM windows WHERE {_IN_STRATUM}", each)
            _insert(db, each, downsample(whole, share if age < target else 0))
    samples.revise(db)


def read(db: sqlite3.Connection, where: str = "TRUE", *values: object) -> Iterator[tuple[Stratum, Windows]]:
    """Each chunk that meets an SQL condition. A damaged chunk does not cost the others."""
    query = f"SELECT quota, origin, label, packed FROM windows WHERE {where} ORDER BY id"
    for *stratum, packed in db.execute(query, values) if _has_table(db) else ():
        try:
            yield Stratum(*stratum), _unpack(packed)
        except Damaged:
            log.warning("damaged windows are left out (origin %r)", Stratum(*stratum).origin)


def count(db: sqlite3.Connection, where: str = "TRUE", *values: object) -> int:
    query = f"SELECT total(size) FROM windows WHERE {where}"
    return int(db.execute(query, values).fetchone()[0]) if _has_table(db) else 0


def remove(db: sqlite3.Connection, where: str, *values: object) -> int:
    if removed := count(db, where, *values):
        db.execute(f"DELETE FROM windows WHERE {where}", values)
        samples.revise(db)
    return removed


class WindowQueue:
    """`offer` is for the pipeline's thread and `write` for a writer's."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._queues: dict[Stratum, list[Windows]] = {}
        self._queued = 0

    def offer(self, stratum: Stratum, windows: Windows) -> bool:
        """Returns whether so much is queued that the writer should run at once."""
        with self._lock:
            queue = self._queues.setdefault(stratum, [])
            queue.append(windows)
            self._queued += len(windows)
            if len(queue) >= MAX_QUEUED_PARTS:
                queue[:] = [concat(queue)]
            while self._queued > MAX_QUEUED:  # the disk lags
                longest = max(self._queues, key=lambda each: sum(map(len, self._queues[each])))
                whole = self._take(longest)
                if len(half := downsample(whole, len(whole) // 2)):
                    self._queues[longest] = [half]
                    self._queued += len(half)
            return self._queued > MAX_QUEUED // 2

    def write(self, db: sqlite3.Connection) -> None:
        """Store all that is queued. Whatever cannot be stored stays queued."""
        for stratum in list(self._queues):
            with self._lock:
                windows = self._take(stratum)
            try:
                with transaction(db):
                    put(db, stratum, downsample(windows, self._capacity), self._capacity)
            except BaseException:
                self.offer(stratum, windows)
                raise

    def _take(self, stratum: Stratum) -> Windows:
        windows = concat(self._queues.pop(stratum, []))
        self._queued -= len(windows)
        return windows


def _has_table(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'windows'").fetchone())


def _insert(db: sqlite3.Connection, stratum: Stratum, windows: Windows) -> None:
    if len(windows):
        columns = [*(windows[name] for name in _SCALARS), *windows["ends"].T, *windows["x"].T]
        batch = pa.record_batch([each.copy() for each in columns], [*_SCALARS, *_ENDS, *HOST_FEATURES])
        latest = np.fmax(windows["arrived"], windows["end"]).max()
        chunk = (*stratum, len(windows), latest, samples.pack_batch(batch, FORMAT))
        db.execute("INSERT INTO windows VALUES (NULL, ?, ?, ?, ?, ?, ?)", chunk)


def _unpack(packed: bytes) -> Windows:
    batch = samples.unpack_batch(packed, FORMAT, "windows")
    if missing := {*_SCALARS, *_ENDS, *HOST_FEATURES}.difference(batch.schema.names):
        raise FormatError(f"some stored windows lack {', '.join(sorted(missing))}, which this release needs")
    windows = np.empty(batch.num_rows, STORED)
    for name in _SCALARS:
        windows[name] = batch[name].to_numpy()
    for field, names in ("ends", _ENDS), ("x", HOST_FEATURES):
        windows[field] = np.column_stack([batch[name].to_numpy() for name in names])
    return windows
