"""The alerts that wait for one output.

They wait in memory, so that a full disk delays nothing. A writer copies those that still wait to the disk,
and the next run restores them.
"""

import sqlite3
import threading
import time
from collections import OrderedDict

from fl5g_shared.database import Database, transaction

SPOOL = Database(
    "spool.db",
    "CREATE TABLE IF NOT EXISTS waiting (output TEXT, number INTEGER, line BLOB, UNIQUE (output, number))",
)


class Spool:
    """A queue, bounded in bytes, that drops its oldest alerts. An alert leaves it once delivered.

    One that was refused is set aside, so that the others pass it, until it is put back at the front.
    """

    def __init__(self, output: str, max_bytes: int) -> None:
        self._output = output
        self.max_bytes = max_bytes
        self.changed = threading.Condition()
        self._lines: OrderedDict[int, bytes] = OrderedDict()
        self._aside: OrderedDict[int, bytes] = OrderedDict()
        self._bytes = 0
        self._last_number = time.time_ns()
        self._restored = False
        self.sent = self.dropped = 0

    def __len__(self) -> int:
        return len(self._lines) + len(self._aside)

    @property
    def queued(self) -> int:
        return len(self._lines)

    @property
    def refused(self) -> int:
        return len(self._aside)

    def put(self, line: bytes) -> None:
        with self.changed:
            self._last_number += 1
            self._lines[self._last_number] = line
            self._bytes += len(line)
            self._drop_excess()
            self.changed.notify_all()

    def first(self) -> tuple[int, bytes]:
        with self.changed:
            return next(iter(self._lines.items()))

    def set_aside(self, number: int) -> None:
        with self.changed:
            if number in self._lines:
                self._aside[number] = self._lines.pop(number)
            self.changed.notify_all()

    def put_back(self) -> set[int]:
        """Queue the refused alerts again, in their order, and give their numbers."""
        with self.changed:
            numbers = set(self._aside)
            self._lines, self._aside = self._aside | self._lines, OrderedDict()
            return numbers

    def remove(self, number: int, delivered: bool) -> None:
        """Take an alert out, and count it."""
        with self.changed:
            line = self._lines.pop(number, None)
            if line is not None:
                self._bytes -= len(line)
                self.sent += delivered
                self.dropped += not delivered
            self.changed.notify_all()

    def save(self, db: sqlite3.Connection) -> None:
        """Make the disk hold what waits now. The first call restores what the last run left there."""
        if not self._restored:
            self._restore(db)
        saved = {row[0] for row in db.execute("SELECT number FROM waiting WHERE output = ?", (self._output,))}
        with self.changed:
            waiting = dict([*self._aside.items(), *self._lines.items()])
        if saved != waiting.keys():
            gone = ((self._output, number) for number in saved - waiting.keys())
            new = ((self._output, number, line) for number, line in waiting.items() if number not in saved)
            with transaction(db):
                db.executemany("DELETE FROM waiting WHERE output = ? AND number = ?", gone)
                db.executemany("INSERT INTO waiting VALUES (?, ?, ?)", new)

    def _restore(self, db: sqlite3.Connection) -> None:
        query = "SELECT number, line FROM waiting WHERE output = ? ORDER BY rowid"
        earlier = OrderedDict(db.execute(query, (self._output,)))
        with self.changed:
            self._bytes += sum(map(len, earlier.values()))
            self._lines = earlier | self._lines
            self._restored = True
            self._drop_excess()
            self.changed.notify_all()

    def _drop_excess(self) -> None:
        """Refused alerts go first. The first in the queue stays, as it may be on its way."""
        while self._bytes > self.max_bytes and self._aside:
            self._bytes -= len(self._aside.popitem(last=False)[1])
            self.dropped += 1
        while self._bytes > self.max_bytes and len(self._lines) > 1:
            numbers = iter(self._lines)
            next(numbers)
            self._bytes -= len(self._lines.pop(next(numbers)))
            self.dropped += 1
