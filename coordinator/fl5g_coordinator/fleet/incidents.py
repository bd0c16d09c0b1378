"""The incidents that stations have reported, and the reviews that operators have asked for.

Stations name no host by default, so incidents count as one attack if they have the same signature and
class, and began within SAME_ATTACK_SECONDS of the first. Where stations do name victims, those must agree.
"""

import logging
import secrets
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from fl5g_coordinator import audit
from fl5g_shared.database import Damaged, Database
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.federation import sync
from fl5g_shared.federation.sync import Action, IncidentReport, Review, ReviewResult

INCIDENTS = Database(
    "incidents.db",
    """CREATE TABLE IF NOT EXISTS store (identity TEXT);
    CREATE TABLE IF NOT EXISTS attacks (number INTEGER PRIMARY KEY AUTOINCREMENT, signature TEXT, began REAL);
    CREATE INDEX IF NOT EXISTS by_signature ON attacks (signature, began);
    CREATE TABLE IF NOT EXISTS incidents (
        station TEXT, id TEXT, began REAL, attack INTEGER, kind TEXT, class TEXT, rule TEXT,
        opened REAL, updated REAL, is_open INTEGER, judgement TEXT, report BLOB, PRIMARY KEY (station, id));
    CREATE INDEX IF NOT EXISTS by_attack ON incidents (
        began, attack, opened, station, kind, class, rule, updated, is_open, judgement);
    CREATE INDEX IF NOT EXISTS by_station ON incidents (station, opened);
    CREATE INDEX IF NOT EXISTS still_open ON incidents (station, kind) WHERE is_open;
    CREATE TABLE IF NOT EXISTS reviews (
        number INTEGER PRIMARY KEY, station TEXT, incident TEXT, asked REAL, review BLOB, error TEXT);
    CREATE INDEX IF NOT EXISTS by_incident ON reviews (station, incident)""",
)
MAX_INCIDENTS, MAX_BYTES = 200_000, 2**28
KEEP_SECONDS = 90 * 86400
MAX_WAITING_REVIEWS, KEPT_REVIEWS = 200, 10_000  # for one station, and finished ones in all
SAME_ATTACK_SECONDS = 120

_NAME_STORE = "INSERT INTO store SELECT ? WHERE NOT EXISTS (SELECT 1 FROM store)"
_UPDATE = """UPDATE incidents SET updated = ?, is_open = ?, judgement = ?, report = ?
    WHERE station = ? AND id = ?"""
_SIZE = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
_OLDEST = "SELECT rowid FROM incidents WHERE station = ? ORDER BY opened LIMIT ?"

log = logging.getLogger(__name__)


class IncidentStore:
    """The writing side, for any thread of a running coordinator. `fleet/queries.py` reads."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir, self._lock = state_dir, threading.Lock()
        self._waiting: dict[str, tuple[Review, ...]] = {}
        self.identity = ""  # changes if the file is lost, so that stations send everything again
        try:
            self._load()
        except Damaged as error:
            log.error("%s", error)
            self._load()

    def add(self, station: str, reports: Sequence[IncidentReport], now: float) -> None:
        """A report replaces the last one about its incident. No clock can put it in the future."""
        with self._writing() as db:
            for report in reports:
                opened, updated = min(report.opened, now), min(report.updated, now)
                latest = updated, report.is_open, report.judgement, msgspec.msgpack.encode(report)
                if not db.execute(_UPDATE, (*latest, station, report.id)).rowcount:
                    fixed = *_attack_of(db, report, opened), report.kind, report.class_name, report.rule
                    row = station, report.id, *fixed, opened, *latest
                    db.execute(f"INSERT INTO incidents VALUES ({', '.join('?' * len(row))})", row)
            _make_room(db)

    def restarted(self, station: str, started: float) -> None:
        """An agent keeps no incident open across a start, even one that it has lost the record of."""
        with self._writing() as db:
            stale = "is_open AND station = ? AND updated < ?"
            db.execute(f"UPDATE incidents SET is_open = FALSE WHERE {stale}", (station, started))

    def prune(self, enrolled: Collection[str], now: float) -> None:
        """Drop what is old. A station that was revoked has no open incident, and no review waits for it."""
        gone = "station NOT IN (SELECT value FROM json_each(?))"
        names = [msgspec.json.encode(list(enrolled)).decode()]
        with self._writing() as db:
            db.execute("DELETE FROM incidents WHERE opened < ?1 AND updated < ?1", (now - KEEP_SECONDS,))
            db.execute(f"UPDATE incidents SET is_open = FALSE WHERE is_open AND {gone}", names)
            db.execute(
                f"UPDATE reviews SET error = 'the station was revoked' WHERE error IS NULL AND {gone}", names
            )
            finished = "SELECT number FROM reviews WHERE error IS NOT NULL ORDER BY 1 DESC LIMIT -1 OFFSET ?"
            db.execute(f"DELETE FROM reviews WHERE number IN ({finished})", (KEPT_REVIEWS,))
            db.execute(
                "DELETE FROM attacks WHERE NOT EXISTS"
                " (SELECT 1 FROM incidents WHERE began = attacks.began AND attack = number)"
            )
            self._read_waiting(db)

    def request_review(
        self, station: str, incident: str, action: Action, who: str, note: str, class_name: str, now: float
    ) -> Review:
        """Queue a review for its station, and write it to the audit log. Raises ConfigError or StateError."""
        number = round(now * 1e6)  # not a count: a store that starts afresh must not reuse a number
        try:
            unchecked = Review(number, incident, action, who, note, class_name)
            review = msgspec.convert(msgspec.structs.asdict(unchecked), Review)
        except msgspec.ValidationError as error:
            raise ConfigError(str(error).replace("`$.", "`")) from error
        with self._writing() as db:
            known = "SELECT judgement FROM incidents WHERE station = ? AND id = ?"
            if (found := db.execute(known, (station, incident)).fetchone()) is None:
                raise StateError(f"{station} has reported no incident {incident}")
            if found[0]:
                raise StateError(
                    f"the incident is already {found[0]}ed; withdraw that label at {station} first"
                )
            waiting = self._waiting.get(station, ())
            if any(each.incident == incident for each in waiting):
                raise StateError(f"a review of this incident is already waiting for {station}")
            if len(waiting) >= MAX_WAITING_REVIEWS:
                raise StateError(f"{len(waiting)} reviews are already waiting for {station}")
            row = number, station, incident, now, msgspec.msgpack.encode(review)
            db.execute("INSERT INTO reviews VALUES (?, ?, ?, ?, ?, NULL)", row)
            detail = " ".join(filter(None, (station, incident, class_name and f"as {class_name}", note)))
            audit.record(self._state_dir, who, f"incidents {action}", detail)
            self._read_waiting(db)
        return review

    def waiting_reviews(self, station: str) -> tuple[Review, ...]:
        return self._waiting.get(station, ())[: sync.MAX_REVIEWS]

    def finish_reviews(self, station: str, results: Sequence[ReviewResult]) -> None:
        with self._writing() as db:
            db.executemany(
                "UPDATE reviews SET error = ? WHERE number = ? AND station = ? AND error IS NULL",
                [(result.error, result.number, station) for result in results],
            )
            self._read_waiting(db)

    def _load(self) -> None:
        with self._writing() as db:
            INCIDENTS.check(db, self._state_dir)
            self._read_waiting(db)

    def _read_waiting(self, db: sqlite3.Connection) -> None:
        waiting = defaultdict[str, tuple[Review, ...]](tuple)
        for station, review in db.execute(
            "SELECT station, review FROM reviews WHERE error IS NULL ORDER BY number"
        ):
            waiting[station] += (msgspec.msgpack.decode(review, type=Review),)
        self._waiting = dict(waiting)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """A damaged file is set aside, so that the next write succeeds."""
        with self._lock:
            try:
                with INCIDENTS.writing(self._state_dir) as db:
                    db.execute(_NAME_STORE, (secrets.token_hex(8),))
                    (self.identity,) = db.execute("SELECT identity FROM store").fetchone()
                    yield db
            except Damaged as error:
                self._waiting = {}
                raise Damaged(INCIDENTS.set_aside(self._state_dir)) from error


def _attack_of(db: sqlite3.Connection, report: IncidentReport, opened: float) -> tuple[float, int]:
    """When the attack that a new incident belongs to began, and its number."""
    signature = repr((report.attack, report.class_name, report.victim))
    near = signature, opened - SAME_ATTACK_SECONDS, opened + SAME_ATTACK_SECONDS
    found = db.execute(
        "SELECT began, number FROM attacks WHERE signature = ? AND began BETWEEN ? AND ?", near
    )
    made = "INSERT INTO attacks VALUES (NULL, ?, ?) RETURNING began, number"
    began, number = found.fetchone() or db.execute(made, (signature, opened)).fetchone()
    return began, number


def _make_room(db: sqlite3.Connection) -> None:
    """The station with the most loses its oldest, so that one cannot push out the others' incidents."""
    (count,) = db.execute("SELECT count(*) FROM incidents").fetchone()
    while count and (count > MAX_INCIDENTS or db.execute(_SIZE).fetchone()[0] > MAX_BYTES):
        most = "SELECT station, count(*) FROM incidents GROUP BY 1 ORDER BY 2 DESC"
        station, held = db.execute(most).fetchone()
        count -= db.execute(
            f"DELETE FROM incidents WHERE rowid IN ({_OLDEST})", (station, 1 + held // 10)
        ).rowcount
