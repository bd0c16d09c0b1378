"""Owner-only, versioned SQLite files, shared by a service and commands, and the thread that writes to one."""

import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fl5g_shared.errors import StateError
from fl5g_shared.formats import Format
from fl5g_shared.service.backoff import Backoff

BUSY_SECONDS = 20
FULL_BYTES = 65536  # with less than this free, SQLite reports mere I/O errors
RETRY_SECONDS = 2
MAINTENANCE_SECONDS = 600
STOP_SECONDS = 10

_PRAGMAS = """
    PRAGMA cache_size = -256;
    PRAGMA secure_delete = ON;
    PRAGMA journal_size_limit = 1000000;
    PRAGMA wal_autocheckpoint = 250;
"""

log = logging.getLogger(__name__)


class Damaged(StateError):
    """A file's content is not what was written to it. Whatever is only not understood is a FormatError."""


@dataclass(frozen=True)
class Database:
    """A migration changes the connection that it is given, inside a transaction that it must not end."""

    name: str
    schema: str  # of the current version
    format: Format[sqlite3.Connection] = field(default_factory=Format)

    def connect(self, state_dir: Path) -> sqlite3.Connection:
        """Open the file, and make it if there is none."""
        path = state_dir / self.name
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        connection = _open(path)
        try:
            made = self._upgrade(connection, path)
            connection.executescript(_PRAGMAS)
            if not made:
                connection.executescript(
                    "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;"
                    f"BEGIN IMMEDIATE; {self.schema}; PRAGMA user_version = {self.format.version}; COMMIT"
                )
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def reading(self, state_dir: Path) -> Iterator[sqlite3.Connection]:
        """One moment's view of the file. One that has not been made yet reads as empty."""
        path = state_dir / self.name
        if path.exists():
            with self.explained(state_dir), closing(_open(path)) as connection:
                if self._upgrade(connection, path):
                    connection.execute("BEGIN")
                    yield connection
                    return
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript(self.schema)
            yield connection

    @contextmanager
    def writing(self, state_dir: Path) -> Iterator[sqlite3.Connection]:
        """One transaction, which is on the disk when the block ends."""
        with self.explained(state_dir), closing(self.connect(state_dir)) as connection:
            connection.execute("PRAGMA synchronous = FULL")
            with transaction(connection):
                yield connection

    @contextmanager
    def explained(self, state_dir: Path) -> Iterator[None]:
        """Turn SQLite's failures into ones that name the file."""
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self.damaged(state_dir, str(error)) from error
            full = shutil.disk_usage(state_dir).free < FULL_BYTES
            raise StateError(f"{state_dir / self.name}: {'the disk is full' if full else error}") from error

    def damaged(self, state_dir: Path, why: str) -> Damaged:
        return Damaged(f"{state_dir / self.name} is damaged ({why}); the service sets it aside as it starts")

    def check(self, connection: sqlite3.Connection, state_dir: Path) -> None:
        (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        if result != "ok":
            raise self.damaged(state_dir, result.splitlines()[-1])

    def set_aside(self, state_dir: Path) -> str:
        """Move the file, with its journal, to a name that nothing uses or deletes. Returns a notice."""
        aside = f"{self.name}.damaged-{time.time_ns()}"
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                (state_dir / f"{self.name}{suffix}").rename(state_dir / f"{aside}{suffix}")
        return f"{state_dir / self.name} was damaged; it is set aside as {aside}, and an empty one is in use"

    def _upgrade(self, connection: sqlite3.Connection, path: Path) -> bool:
        """Bring the file to the current version, wholly or not at all. False if it has no tables yet."""
        found = _version(connection)
        if found and self.format.check(found, path) < self.format.version:
            with transaction(connection):
                self.format.upgrade(connection, _version(connection), path)  # another process may have
                connection.execute(f"PRAGMA user_version = {self.format.version}")
        return bool(found)


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def _open(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


class Writer:
    """A thread that calls `write`, so that the pipeline never waits for a disk.

    It does so at the start, `delay` seconds after a `wake`, now and then for maintenance, and at the end.
    A `write` that fails must keep its work, and is called again. A damaged file is set aside.
    """

    def __init__(
        self, database: Database, state_dir: Path, write: Callable[[sqlite3.Connection], object], delay: float
    ) -> None:
        self._database, self._state_dir, self._write, self._delay = database, state_dir, write, delay
        self._connection: sqlite3.Connection | None = None
        self._checked = False
        self._backoff = Backoff(RETRY_SECONDS, RETRY_SECONDS, partial(log.error, "%s; detection carries on"))
        self._notice: str | None = None
        self._woken, self._urgent, self._stopping = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=database.name, daemon=True)
        self.opened = threading.Event()  # set once the first write has ended, well or badly

    def start(self) -> None:
        self._thread.start()

    def wake(self, urgent: bool = False) -> None:
        if urgent and not self._urgent.is_set():
            self._urgent.set()
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self.wake(urgent=True)
        self._thread.join(STOP_SECONDS)
        if self._thread.is_alive() or self._backoff.error:
            log.error("the last changes to %s were not written", self._state_dir / self._database.name)

    @property
    def error(self) -> str | None:
        if self._thread.ident and not self._thread.is_alive() and not self._stopping.is_set():
            return f"the writer of {self._database.name} has crashed; see the log, and restart the service"
        return self._backoff.error or self._notice

    def _run(self) -> None:
        while True:
            self._woken.clear()
            self._urgent.clear()
            last = self._stopping.is_set()
            self._attempt()
            self.opened.set()
            if last:
                return self._disconnect()
            if self._backoff.error:
                self._stopping.wait(self._backoff.pause)
            else:
                self._woken.wait(MAINTENANCE_SECONDS)
                self._urgent.wait(self._delay)

    def _attempt(self) -> None:
        try:
            try:
                self._connect_and_write()
            except Damaged:
                self._disconnect()
                self._notice = self._database.set_aside(self._state_dir)
                log.error("%s", self._notice)
                self._connect_and_write()
        except (StateError, OSError) as error:
            self._disconnect()
            self._backoff.fail(error)
        else:
            self._backoff.reset()

    def _connect_and_write(self) -> None:
        with self._database.explained(self._state_dir):
            if not (self._state_dir / self._database.name).exists():
                self._disconnect()
            if self._connection is None:
                self._connection = self._database.connect(self._state_dir)
                self._connection.execute("PRAGMA synchronous = NORMAL")
            if not self._checked:
                self._database.check(self._connection, self._state_dir)
                self._checked = True
            self._write(self._connection)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
