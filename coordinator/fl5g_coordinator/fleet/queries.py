"""Reading the stations' incidents: lists, attacks across stations, and counts over time."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fl5g_coordinator.fleet.incidents import INCIDENTS, SAME_ATTACK_SECONDS
from fl5g_shared.federation.sync import IncidentReport, Review
from fl5g_shared.rules.attacks import KINDS

_COLUMNS = "station, attack, opened, updated, is_open, report"


class Filter(NamedTuple):
    """What is empty or None allows anything."""

    station: str = ""
    kind: str = ""
    class_name: str = ""
    rule: str = ""
    is_open: bool | None = None
    judged: bool | None = None
    since: float | None = None  # it was open at this time or later
    attack: int | None = None

    def where(self) -> tuple[str, list[object]]:
        conditions = {
            "station = ?": self.station,
            "kind = ?": self.kind,
            "class = ?": self.class_name,
            "rule = ?": self.rule,
            "(is_open OR updated >= ?)": self.since,
            "(began, attack) = (SELECT began, number FROM attacks WHERE number = ?)": self.attack,
        }
        given = {text: value for text, value in conditions.items() if value not in ("", None)}
        flags = {"is_open": self.is_open, "judgement IS NOT NULL": self.judged}
        texts = [*given, *(text if on else f"NOT {text}" for text, on in flags.items() if on is not None)]
        return " AND ".join(texts) or "TRUE", list(given.values())


class Incident(NamedTuple):
    station: str
    attack: int
    report: IncidentReport


class Attack(NamedTuple):
    """The incidents of one attack that a filter lets through."""

    number: int
    first: Incident
    stations: list[str]
    incidents: int
    open: int
    judged: int
    updated: float


class ReviewState(NamedTuple):
    station: str
    asked: float
    review: Review
    error: str | None  # None while it waits for its station, and "" once it is done


class Queries:
    """Lists have the newest attack first."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def incidents(self, only: Filter, limit: int, offset: int = 0) -> list[Incident]:
        where, values = only.where()
        order = "began DESC, attack DESC, opened DESC"  # the index's, which holds every column of a filter
        page = f"SELECT rowid FROM incidents WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?"
        rows = f"SELECT {_COLUMNS} FROM incidents WHERE rowid IN ({page}) ORDER BY {order}"
        return [_incident(*row) for row in self._db.execute(rows, (*values, limit, offset))]

    def incident(self, station: str, incident_id: str) -> Incident | None:
        one = f"SELECT {_COLUMNS} FROM incidents WHERE station = ? AND id = ?"
        row = self._db.execute(one, (station, incident_id)).fetchone()
        return _incident(*row) if row else None

    def attacks(self, only: Filter, limit: int, offset: int = 0) -> list[Attack]:
        where, values = only.where()
        rows = self._db.execute(
            f"""SELECT attack, min(rowid), json_group_array(DISTINCT station), count(*), sum(is_open),
                count(judgement), max(updated)
            FROM incidents WHERE {where} GROUP BY began, attack ORDER BY began DESC, attack DESC
            LIMIT ? OFFSET ?""",
            (*values, limit, offset),
        )
        return [
            Attack(number, self._first(rowid), sorted(msgspec.json.decode(names)), *counts)
            for number, rowid, names, *counts in rows.fetchall()
        ]

    def count(self, only: Filter) -> int:
        where, values = only.where()
        return int(self._db.execute(f"SELECT count(*) FROM incidents WHERE {where}", values).fetchone()[0])

    def timeline(self, only: Filter, start: float, end: float, buckets: int) -> list[Counter[str]]:
        """How many incidents of each kind opened in each of so many equal spans. Grouping would sort them."""
        where, values = only.where()
        by_kind = ", ".join(f"total(kind = '{kind}')" for kind in KINDS)
        span = f"""SELECT count(*), {by_kind} FROM incidents INDEXED BY by_attack
            WHERE began BETWEEN ? AND ? AND opened > ? AND opened <= ? AND {where}"""
        counts = []
        for first, last in pairwise(start + (end - start) * at / buckets for at in range(buckets + 1)):
            near = first - SAME_ATTACK_SECONDS, last + SAME_ATTACK_SECONDS
            total, *known = map(int, self._db.execute(span, (*near, first, last, *values)).fetchone())
            counts.append(+Counter(dict(zip(KINDS, known, strict=True), other=total - sum(known))))
        return counts

    def open_by_station(self) -> dict[str, Counter[str]]:
        """Open incidents of each kind."""
        found = defaultdict[str, Counter[str]](Counter)
        rows = "SELECT station, kind, count(*) FROM incidents WHERE is_open GROUP BY 1, 2"
        for station, kind, count in self._db.execute(rows):
            found[station][kind] = count
        return dict(found)

    def reviews(self, station: str, incident_id: str) -> list[ReviewState]:
        return self._reviews("WHERE station = ? AND incident = ? ORDER BY number DESC", station, incident_id)

    def latest_reviews(self, limit: int) -> list[ReviewState]:
        return self._reviews("ORDER BY number DESC LIMIT ?", limit)

    def _reviews(self, clause: str, *values: object) -> list[ReviewState]:
        rows = self._db.execute(f"SELECT station, asked, review, error FROM reviews {clause}", values)
        return [
            ReviewState(station, asked, msgspec.msgpack.decode(review, type=Review), error)
            for station, asked, review, error in rows
        ]

    def _first(self, rowid: int) -> Incident:
        return _incident(
            *self._db.execute(f"SELECT {_COLUMNS} FROM incidents WHERE rowid = ?", (rowid,)).fetchone()
        )


@contextmanager
def reading(state_dir: Path) -> Iterator[Queries]:
    """One moment's view. It can take a tenth of a second to answer, so keep it off an event loop."""
    with INCIDENTS.reading(state_dir) as db:
        yield Queries(db)


def _incident(
    station: str, attack: int, opened: float, updated: float, is_open: int, packed: bytes
) -> Incident:
    report = msgspec.msgpack.decode(packed, type=IncidentReport)
    return Incident(station, attack, replace(report, opened=opened, updated=updated, is_open=bool(is_open)))
