"""The background thread that does a part's disk work, so that the stream never waits for a disk."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

from fl5g_agent.store.database import Damaged, Database
from fl5g_shared.errors import StateError

RETRY_SECONDS = 2
UPKEEP_SECONDS = 600
STOP_SECONDS = 10

log = logging.getLogger(__name__)


class Writer:
    """Calls `write` at the start, `delay` seconds after each `wake`, now and then for upkeep, and at the end.

    A `write` that fails must keep its work, and is called again. A damaged file is set aside.
    """

    def __init__(
        self, database: Database, state_dir: Path, write: Callable[[sqlite3.Connection], object], delay: float
    ) -> None:
        self._database, self._state_dir, self._write, self._delay = database, state_dir, write, delay
        self._connection: sqlite3.Connection | None = None
        self._checked = False
        self._failure: str | None = None
        self._notice: str | None = None
        self._woken, self._hurried, self._stopping = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=database.name, daemon=True)
        self.opened = threading.Event()  # set once the first write has ended, well or badly

    def start(self) -> None:
        self._thread.start()

    def wake(self, hurry: bool = False) -> None:
        if hurry and not self._hurried.is_set():
            self._hurried.set()
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self.wake(hurry=True)
        self._thread.join(STOP_SECONDS)
        if self._thread.is_alive() or self._failure:
            log.error("the last changes to %s were not written", self._state_dir / self._database.name)

    @property
    def error(self) -> str | None:
        if self._thread.ident and not self._thread.is_alive() and not self._stopping.is_set():
            return f"the writer of {self._database.name} has crashed; see the log, and restart the agent"
        return self._failure or self._notice

    def _run(self) -> None:
        while True:
            self._woken.clear()
            self._hurried.clear()
            last = self._stopping.is_set()
            self._attempt()
            self.opened.set()
            if last:
                return self._disconnect()
            if self._failure:
                self._stopping.wait(RETRY_SECONDS)
            else:
                self._woken.wait(UPKEEP_SECONDS)
                self._hurried.wait(self._delay)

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
            if str(error) != self._failure:
                log.error("%s; detection carries on", error)
            self._failure = str(error)
        else:
            self._failure = None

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
