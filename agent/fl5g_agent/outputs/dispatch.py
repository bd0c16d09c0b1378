"""Sending each alert to every output, and log lines to stderr, without waiting for either."""

import functools
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, Self

import msgspec

from fl5g_agent.outputs import (
    STDERR,
    STDOUT,
    BusyError,
    DescriptorOutput,
    Output,
    PermanentError,
    RefusedError,
)
from fl5g_agent.outputs.file import RotatedFile
from fl5g_agent.outputs.spool import SPOOL, Spool
from fl5g_agent.outputs.syslog import Syslog
from fl5g_agent.settings import FileSettings, OutputSettings, SyslogSettings, WebhookSettings
from fl5g_shared.database import Writer
from fl5g_shared.service.backoff import Backoff

SPOOL_DELAY_SECONDS = 0.25
RESTORE_SECONDS = 5
DRAIN_SECONDS = 2
STOP_SECONDS = 0.05
LOG_QUEUE_LINES = 10_000
LOG_DRAIN_SECONDS = 1
FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10
LONGEST_REFUSED_SECONDS = 60
LONGEST_WAIT_SECONDS = 300
STUCK_SECONDS = 5

log = logging.getLogger(__name__)


class Outputs:
    """A spool goes by its output's kind or name, so waiting alerts survive the correction of an address."""

    def __init__(self, state_dir: Path, settings: OutputSettings) -> None:
        self._state_dir, self._settings = state_dir, settings
        self._spools = {name: Spool(name, _spool_bytes(settings)) for name in _enabled(settings)}
        self._workers: dict[str, OutputWorker] = {}
        self._writer = Writer(SPOOL, state_dir, self._save_spools, SPOOL_DELAY_SECONDS)

    def __enter__(self) -> Self:
        self._writer.start()
        self._writer.opened.wait(RESTORE_SECONDS)
        self.replace(self._settings)
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        for worker in self._workers.values():
            worker.drain(deadline)
        for worker in self._workers.values():
            worker.stop(STOP_SECONDS)
        self._writer.stop()

    def send(self, eve_line: bytes) -> None:
        """Queue one EVE record, with or without its newline."""
        line = eve_line.rstrip(b"\n")
        for name, chosen in _enabled(self._settings).items():
            if name in self._workers and _wants(chosen, line):
                self._spools[name].put(line)
        self._writer.wake()

    def replace(self, settings: OutputSettings) -> None:
        """Change to new settings. Outputs whose own settings are the same carry on undisturbed."""
        before, after = _enabled(self._settings), _enabled(settings)
        workers = {}
        for name, worker in self._workers.items():
            if before[name] == after.get(name):
                workers[name] = worker
            else:
                worker.stop(STOP_SECONDS)
        for name, chosen in after.items():
            spool = self._spools.setdefault(name, Spool(name, _spool_bytes(settings)))
            spool.max_bytes = _spool_bytes(settings)
            if name not in workers:
                workers[name] = OutputWorker(name, spool, self._open(chosen), self._writer.wake)
        self._settings, self._workers = settings, workers
        self._writer.wake(urgent=True)

    def status(self) -> dict[str, Any]:
        outputs = {}
        for name, worker in self._workers.items():
            spool = self._spools[name]
            counters = {"sent": spool.sent, "waiting": len(spool), "dropped": spool.dropped}
            outputs[name] = {**counters, "error": worker.error}
        errors = [f"{name}: {output['error']}" for name, output in outputs.items() if output["error"]]
        return {**outputs, "error": "; ".join(filter(None, [*errors, self._writer.error])) or None}

    def _open(self, settings: object) -> Output:
        match settings:
            case FileSettings():
                return RotatedFile(settings, self._state_dir)
            case SyslogSettings():
                return Syslog(settings)
            case WebhookSettings():
                from fl5g_agent.outputs.webhook import Webhook  # loads TLS, which most agents do not need

                return Webhook(settings)
        return DescriptorOutput(STDOUT)

    def _save_spools(self, db: sqlite3.Connection) -> None:
        for spool in list(self._spools.values()):
            spool.save(db)


def _enabled(settings: OutputSettings) -> dict[str, object]:
    others = {"file": settings.file, "syslog": settings.syslog, "webhook": settings.webhook}
    others |= {f"webhook.{name}": chosen for name, chosen in settings.webhooks.items()}
    stdout = not any(others.values()) if settings.stdout is None else settings.stdout
    return {name: chosen for name, chosen in {"stdout": stdout, **others}.items() if chosen}


def _wants(settings: object, line: bytes) -> bool:
    if not (isinstance(settings, WebhookSettings) and settings.match):
        return True
    metadata = msgspec.json.decode(line)["alert"]["metadata"]
    return all(set(wanted) & set(metadata.get(key, ())) for key, wanted in settings.match.items())


def _spool_bytes(settings: OutputSettings) -> int:
    return int(settings.spool_megabytes * 1e6)


class OutputWorker:
    """Delivers one spool's alerts in a thread. Its output may hang, so each wait for it has a deadline."""

    def __init__(self, name: str, spool: Spool, output: Output, on_change: Callable[[], None]) -> None:
        self._name, self._spool, self._output, self._on_change = name, spool, output, on_change
        self._stopping = threading.Event()
        self._busy_since: float | None = None
        warn = functools.partial(log.warning, "the %s output fails, and its alerts wait: %s", name)
        self._backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, warn)
        self._refusal: str | None = None
        self._refused_before: set[int] = set()
        self._refused_pause = FIRST_RETRY_SECONDS
        self._refused_due: float | None = None
        spool.put_back()
        self._thread = threading.Thread(target=self._run, name=f"{name} output", daemon=True)
        self._thread.start()

    @property
    def error(self) -> str | None:
        if not self._thread.is_alive() and not self._stopping.is_set():
            return "it has crashed; see the log, and restart the agent"
        since = self._busy_since
        if since and not self._backoff.error and time.monotonic() - since > STUCK_SECONDS:
            return f"it has taken no alert for {time.monotonic() - since:.0f} s"
        return self._backoff.error or self._refusal

    def drain(self, deadline: float) -> None:
        """Wait until the queue is empty, the output fails, or the deadline passes."""
        with self._spool.changed:
            self._spool.changed.wait_for(
                lambda: not self._spool.queued or self._backoff.error, deadline - time.monotonic()
            )

    def stop(self, timeout: float) -> None:
        """An alert that is still on its way after `timeout` seconds stays spooled, and may arrive twice."""
        self._stopping.set()
        with self._spool.changed:
            self._spool.changed.notify_all()
        self._thread.join(timeout)

    def _run(self) -> None:
        while alert := self._next():
            try:
                self._deliver(*alert)
            except OSError as error:
                self._output.close()
                self._backoff.fail(error)
                asked = error.seconds if isinstance(error, BusyError) else 0
                self._stopping.wait(min(max(self._backoff.pause, asked), LONGEST_WAIT_SECONDS))
            else:
                if self._backoff.error:
                    log.info("the %s output works again", self._name)
                self._backoff.reset()
        self._output.close()

    def _next(self) -> tuple[int, bytes] | None:
        with self._spool.changed:
            while not self._stopping.is_set():
                if self._spool.queued:
                    return self._spool.first()
                if (wait := self._until_refused_are_due()) is None or wait > 0:
                    self._spool.changed.wait(wait)
                else:
                    self._refused_before, self._refused_due = self._spool.put_back(), None
            return None

    def _until_refused_are_due(self) -> float | None:
        """The pause begins when all else has been tried, and is longer the more there are to try again."""
        if not self._spool.refused:
            self._refused_pause, self._refused_due = FIRST_RETRY_SECONDS, None
            return None
        if self._refused_due is None:
            pause = max(self._refused_pause, FIRST_RETRY_SECONDS * self._spool.refused)
            self._refused_due = time.monotonic() + min(pause, LONGEST_WAIT_SECONDS)
            self._refused_pause = min(2 * self._refused_pause, LONGEST_REFUSED_SECONDS)
        return self._refused_due - time.monotonic()

    def _deliver(self, number: int, line: bytes) -> None:
        self._busy_since = time.monotonic()
        try:
            self._output.deliver(line)
        except RefusedError as refusal:
            if number not in self._refused_before:
                self._note_refusal(f"an alert was refused, and is kept: {refusal}")
            self._spool.set_aside(number)
        except PermanentError as refusal:
            self._note_refusal(f"an alert was dropped: {refusal}")
            self._spool.remove(number, delivered=False)
        else:
            self._refusal = None
            self._spool.remove(number, delivered=True)
        finally:
            self._busy_since = None
        self._on_change()

    def _note_refusal(self, what: str) -> None:
        if not self._refusal:
            log.warning("the %s output: %s", self._name, what)
        self._refusal = what


@contextmanager
def queued_log() -> Iterator[None]:
    """Log through a bounded queue, so that a stuck reader of stderr cannot stall detection.

    A `QueueListener` would hang the exit in that case: it holds its handler's lock while it writes.
    """
    root, records = logging.getLogger(), queue.Queue[logging.LogRecord | None](LOG_QUEUE_LINES)
    handler, direct = _DroppingQueueHandler(records), root.handlers
    handler.setFormatter(direct[0].formatter if direct else None)
    writer = threading.Thread(target=_write_log, args=(records,), name="log", daemon=True)
    writer.start()
    root.handlers = [handler]
    try:
        yield
    finally:
        root.handlers = direct
        with suppress(queue.Full):
            records.put_nowait(None)
        writer.join(LOG_DRAIN_SECONDS)


class _DroppingQueueHandler(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


def _write_log(records: queue.Queue[logging.LogRecord | None]) -> None:
    stderr = DescriptorOutput(STDERR)
    while record := records.get():
        with suppress(OSError):  # there is nowhere left to report it
            stderr.deliver(record.getMessage().encode(errors="backslashreplace"))
