"""Running the operator's command in a thread, and storing what came of it."""

import logging
import sqlite3
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from fl5g_agent.response.schedule import Record, Schedule, metadata
from fl5g_agent.settings import HistorySettings, ResponseSettings
from fl5g_agent.store import responses
from fl5g_shared.cli.command import explain
from fl5g_shared.database import Writer
from fl5g_shared.service import children

POLL_SECONDS = 0.5
DRAIN_SECONDS = 5
WRITE_DELAY_SECONDS = 0.05
OUTPUT_BYTES = 2000
MOST_UNWRITTEN = 2000
DONE, HELD_BACK = "done", "held back by the rate limit"

log = logging.getLogger(__name__)


class Responder:
    """Nothing is spooled: after a restart an `open` would be stale, and every open incident gets a close."""

    def __init__(self, state_dir: Path, settings: ResponseSettings, history: HistorySettings) -> None:
        self._state_dir, self._settings, self._history = state_dir, settings, history
        self._schedule, self._changed = Schedule(settings), threading.Condition()
        self._stopping = False
        self._unwritten: deque[responses.Response] = deque()
        self._counts = {"runs": 0, "failed": 0, "held_back": 0}
        self._error: str | None = None
        self._writer = Writer(responses.RESPONSES, state_dir, self._write, WRITE_DELAY_SECONDS)
        self._thread = threading.Thread(target=self._work, name="response", daemon=True)

    def __enter__(self) -> Self:
        self._writer.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join(DRAIN_SECONDS)
        if self._thread.is_alive():
            log.warning("the response command has not finished with the last alerts")
        self._writer.stop()

    def send(self, eve_line: bytes) -> None:
        record = msgspec.json.decode(eve_line)
        with self._changed:
            admitted = self._schedule.add(record, time.monotonic())
            self._changed.notify()
        if not admitted:
            self._counts["held_back"] += 1
            self._note(record, HELD_BACK, "")

    def status(self) -> dict[str, Any]:
        crashed = None if self._thread.is_alive() else "it has crashed; see the log, and restart the agent"
        error = crashed or self._error or self._writer.error
        return {**self._counts, "waiting": len(self._schedule.queue), "error": error}

    def _work(self) -> None:
        while record := self._next():
            try:
                result, output = self._run(record)
            except OSError as error:
                result, output = explain(error), ""
            self._note(record, result, output)
            failure = None if result == DONE else f"the response command failed: {result}"
            if failure and failure != self._error:  # its output may name a subscriber, so it is not logged
                log.warning(
                    "%s; see `fl5g-agent incidents show %s`", failure, metadata(record, "incident_id")
                )
            self._error = failure
            self._counts["failed"] += bool(failure)
            self._counts["runs"] += 1

    def _next(self) -> Record | None:
        with self._changed:
            while not (record := self._schedule.next(time.monotonic())) and not self._stopping:
                self._changed.wait(POLL_SECONDS)
            return record

    def _run(self, record: Record) -> tuple[str, str]:
        """Files stand in for pipes, which a command or its children could leave full or open."""
        with tempfile.TemporaryFile() as alert, tempfile.TemporaryFile() as output:
            alert.write(msgspec.json.encode(record) + b"\n")
            alert.seek(0)
            child = children.spawn(
                self._settings.command, stdin=alert, stdout=output, stderr=output, cwd=self._state_dir
            )
            result = f"killed after {self._settings.timeout:g} s"
            with suppress(subprocess.TimeoutExpired):
                code = child.wait(self._settings.timeout)
                result = f"exit status {code}" if code else DONE
            children.stop(child, grace=0)
            output.seek(0)
            return result, output.read(OUTPUT_BYTES).decode(errors="replace").strip()

    def _note(self, record: Record, result: str, output: str) -> None:
        if len(self._unwritten) < MOST_UNWRITTEN:  # else the writer is failing, and says so
            about, now = (metadata(record, "incident_id"), metadata(record, "phase")), time.time()
            self._unwritten.append(responses.Response(*about, result, output, now, now))
            self._writer.wake()

    def _write(self, db: sqlite3.Connection) -> None:
        new = list(self._unwritten.copy())
        responses.write(db, new, self._history, time.time())
        for _ in new:
            self._unwritten.popleft()
