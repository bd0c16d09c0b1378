"""Stored incidents: the latest EVE record of each, and its sample flows."""

import json
import sqlite3
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fl5g_agent.settings import HistorySettings
from fl5g_agent.store.samples import pack, unpack
from fl5g_agent.store.sampling import Sample
from fl5g_shared.database import Damaged, Database, transaction
from fl5g_shared.errors import StateError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.formats import Format

Record = dict[str, Any]

INCIDENTS = Database(
    "incidents.db",
    """CREATE TABLE IF NOT EXISTS incidents (
        id TEXT PRIMARY KEY, opened REAL, updated REAL, is_open INTEGER, record TEXT, samples BLOB);
    CREATE INDEX IF NOT EXISTS by_age ON incidents (updated)""",
)
JOURNAL, JOURNAL_FORMAT = "incidents.journal", Format[list[Any]]()
# While the disk lags, incidents wait with their samples, then without, and then are dropped.
MAX_QUEUED_SAMPLES = 200
MAX_QUEUED = 2000
OPEN_SINCE = "(is_open OR updated >= ?)"  # updates are rare, so the last may be long ago

_UPSERT = """INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    updated = excluded.updated, is_open = excluded.is_open, record = excluded.record,
    samples = coalesce(excluded.samples, samples)"""


class StoredIncident(NamedTuple):
    opened: float  # wall-clock times of its first and latest alerts
    updated: float
    record: Record

    @property
    def id(self) -> str:
        return self.metadata("incident_id")

    def metadata(self, key: str) -> str:
        """A value in the alert's metadata, or "" if there is none."""
        return str(self.record["alert"]["metadata"].get(key, [""])[0])


class IncidentLog:
    """`record` is for the pipeline's thread and `write` for a writer's.

    An `open` is appended to a journal before it is sent, and so is known after a crash that comes before the
    writer runs. An append waits for no lock and no flush.
    """

    def __init__(self, state_dir: Path, settings: HistorySettings) -> None:
        self._journal, self._settings = state_dir / JOURNAL, settings
        self._lock = threading.Lock()
        self._queue: dict[str, tuple[StoredIncident, Flows | None]] = {}
        self.dropped = 0

    def record(self, record: Record, samples: Flows | None, now: float) -> None:
        incident = StoredIncident(now, now, record)
        with self._lock:
            if incident.id in self._queue:
                earlier, earlier_samples = self._queue[incident.id]
                incident = incident._replace(opened=earlier.opened)
                self._queue[incident.id] = incident, samples or earlier_samples
            elif len(self._queue) < MAX_QUEUED:
                self._queue[incident.id] = (
                    incident,
                    samples if len(self._queue) < MAX_QUEUED_SAMPLES else None,
                )
                if incident.metadata("phase") == "open":
                    self._append_to_journal(incident)
            else:
                self.dropped += 1

    def recover(self, db: sqlite3.Connection) -> list[Record]:
        """The last record of each incident that the previous run left open. Call it before `write`."""
        lines = self._journal.read_bytes().splitlines() if self._journal.exists() else []
        with transaction(db):
            for line in lines:
                with suppress(ValueError):  # it was cut short
                    version, fields = json.loads(line)
                    incident = StoredIncident(*JOURNAL_FORMAT.upgrade(fields, version, self._journal))
                    row = incident.id, incident.opened, incident.updated, json.dumps(incident.record)
                    db.execute("INSERT OR IGNORE INTO incidents VALUES (?, ?, ?, TRUE, ?, NULL)", row)
        return [incident.record for incident in read(db, "is_open")]

    def write(self, db: sqlite3.Connection, now: float) -> None:
        with self._lock:
            queue = dict(self._queue)
        with transaction(db):
            for incident, samples in queue.values():
                opened, updated, record = incident
                packed = pack(Sample.of(samples, updated)) if samples else None
                is_open = incident.metadata("phase") != "close"
                db.execute(_UPSERT, (incident.id, opened, updated, is_open, json.dumps(record), packed))
            db.execute("DELETE FROM incidents WHERE updated < ?", (now - self._settings.keep_incidents,))
            beyond = "SELECT rowid FROM incidents ORDER BY updated DESC LIMIT -1 OFFSET ?"
            db.execute(f"DELETE FROM incidents WHERE rowid IN ({beyond})", (self._settings.max_incidents,))
        with self._lock:
            self._queue = {key: entry for key, entry in self._queue.items() if entry is not queue.get(key)}
            if not self._queue:
                self._journal.unlink(missing_ok=True)

    def _append_to_journal(self, incident: StoredIncident) -> None:
        with suppress(OSError), self._journal.open("a") as journal:  # the writer reports a failing disk
            journal.write("\n" + json.dumps([JOURNAL_FORMAT.version, incident]))


def read(db: sqlite3.Connection, where: str, *values: object) -> list[StoredIncident]:
    """The incidents that meet an SQL condition, oldest first."""
    rows = db.execute(f"SELECT opened, updated, record FROM incidents WHERE {where} ORDER BY opened", values)
    try:
        return [StoredIncident(opened, updated, json.loads(record)) for opened, updated, record in rows]
    except ValueError as error:
        raise Damaged(f"a stored incident is not JSON: {error}") from error


def updates(db: sqlite3.Connection, newest: int) -> dict[str, float]:
    """When each was last updated, newest first. It is read as one row, since every row waits for the GIL."""
    latest = "SELECT id, updated FROM incidents ORDER BY updated DESC LIMIT ?"
    return dict(
        json.loads(
            db.execute(f"SELECT json_group_object(id, updated) FROM ({latest})", (newest,)).fetchone()[0]
        )
    )


def find(db: sqlite3.Connection, id_prefix: str) -> tuple[StoredIncident, Sample]:
    found = read(db, "id = ?", id_prefix) or read(db, "instr(id, ?) = 1", id_prefix)
    if len(found) != 1:
        problem = f"{len(found)} incidents begin with" if found else "there is no incident"
        raise StateError(f"{problem} {id_prefix!r}; see `fl5g-agent incidents list`")
    (packed,) = db.execute("SELECT samples FROM incidents WHERE id = ?", (found[0].id,)).fetchone()
    return found[0], unpack(packed) if packed else Sample.concat([])
