"""What the response command did about each incident."""

import sqlite3
from typing import NamedTuple

from fl5g_agent.settings import HistorySettings
from fl5g_shared.database import Database, transaction

RESPONSES = Database(
    "responses.db",
    """CREATE TABLE IF NOT EXISTS responses (
        incident TEXT, phase TEXT, result TEXT, output TEXT, first REAL, last REAL, times INTEGER DEFAULT 1,
        UNIQUE (incident, phase, result, output))""",
)
ROWS_AN_INCIDENT = 4  # on average

_UPSERT = """INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET last = excluded.last, times = times + 1"""


class Response(NamedTuple):
    """Runs of the command that had the same outcome."""

    incident: str
    phase: str
    result: str
    output: str
    first: float
    last: float
    times: int = 1


def write(db: sqlite3.Connection, new: list[Response], settings: HistorySettings, now: float) -> None:
    with transaction(db):
        db.executemany(_UPSERT, new)
        db.execute("DELETE FROM responses WHERE last < ?", (now - settings.keep_incidents,))
        beyond = "SELECT rowid FROM responses ORDER BY last DESC LIMIT -1 OFFSET ?"
        most = ROWS_AN_INCIDENT * settings.max_incidents
        db.execute(f"DELETE FROM responses WHERE rowid IN ({beyond})", (most,))


def read(db: sqlite3.Connection, incident: str) -> list[Response]:
    rows = db.execute("SELECT * FROM responses WHERE incident = ? ORDER BY first", (incident,))
    return [Response(*row) for row in rows]
