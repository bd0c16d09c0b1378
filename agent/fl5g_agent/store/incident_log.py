"""Incidents as a station remembers them: the latest EVE record of each, and sample flows."""

import json
import sqlite3
import threading
from typing import Any

import numpy as np

from fl5g_agent.store.database import Database, transaction
from fl5g_agent.store.packing import pack, unpack
from fl5g_agent.store.sampling import Sample, flow_hashes, thin
from fl5g_agent.store.settings import HistorySettings
from fl5g_shared.flows import Flows

Record = dict[str, Any]

INCIDENTS = Database(
    "incidents.db",
    """CREATE TABLE IF NOT EXISTS incidents (
        id TEXT PRIMARY KEY, opened REAL, updated REAL, is_open INTEGER, record TEXT, samples BLOB);
    CREATE INDEX IF NOT EXISTS by_age ON incidents (updated);
    CREATE INDEX IF NOT EXISTS still_open ON incidents (is_open) WHERE is_open""",
)
MAX_SAMPLES = 200  # of one incident
MAX_QUEUED = 500  # incidents


def metadata(record: Record, key: str) -> str:
    return str(record["alert"]["metadata"][key][0])


class IncidentLog:
    """`record` is for the stream's thread and `write` for a writer's."""

    def __init__(self, settings: HistorySettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._queue: dict[str, tuple[float, Record, list[Flows]]] = {}
        self.dropped = 0

    def record(self, record: Record, samples: Flows | None, now: float) -> None:
        incident = metadata(record, "incident_id")
        with self._lock:
            if incident not in self._queue and len(self._queue) >= MAX_QUEUED:
                self.dropped += 1
                return
            opened, _, earlier = self._queue.get(incident, (now, record, []))
            self._queue[incident] = opened, record, earlier[:1] + ([samples] if samples else earlier[1:])

    def write(self, db: sqlite3.Connection, now: float) -> None:
        with self._lock:
            queue = dict(self._queue)
        with transaction(db):
            for incident, (opened, record, samples) in queue.items():
                _store(db, incident, opened, record, Sample.of(Flows.concat(samples), now), now)
            db.execute("DELETE FROM incidents WHERE updated < ?", (now - self._settings.keep_incidents,))
            beyond = "SELECT rowid FROM incidents ORDER BY updated DESC LIMIT -1 OFFSET ?"
            db.execute(f"DELETE FROM incidents WHERE rowid IN ({beyond})", (self._settings.max_incidents,))
        with self._lock:
            self._queue = {key: entry for key, entry in self._queue.items() if entry is not queue.get(key)}


def still_open(db: sqlite3.Connection) -> list[Record]:
    return [json.loads(record) for (record,) in db.execute("SELECT record FROM incidents WHERE is_open")]


def distinct(sample: Sample) -> Sample:
    return sample.take(np.sort(np.unique(flow_hashes(sample.flows), return_index=True)[1]))


def _store(
    db: sqlite3.Connection, incident: str, opened: float, record: Record, new: Sample, now: float
) -> None:
    before = db.execute("SELECT opened, samples FROM incidents WHERE id = ?", (incident,)).fetchone()
    if before:
        opened, new = before[0], distinct(Sample.concat([unpack(before[1]), new]))
    samples, _ = thin(new, MAX_SAMPLES, now)
    row = (incident, opened, now, metadata(record, "phase") != "close", json.dumps(record), pack(samples))
    db.execute("REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?)", row)
