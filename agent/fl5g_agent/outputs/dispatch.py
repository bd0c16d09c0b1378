"""Handing each alert to every output, without waiting for any."""

import io
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from fl5g_agent.outputs.file import RotatedFile
from fl5g_agent.outputs.output import STDERR, STDOUT, Busy, DescriptorOutput, Output, Refused, Undeliverable
from fl5g_agent.outputs.spool import SPOOL, Spool
from fl5g_agent.outputs.syslog import Syslog
from fl5g_agent.settings import FileSettings, OutputSettings, SyslogSettings, WebhookSettings
from fl5g_agent.store.database import Writer

SPOOL_DELAY_SECONDS = 0.25
RESTORE_SECONDS = 5
DRAIN_SECONDS = 2
HANDOVER_SECONDS = 0.05


class Outputs:
    """Spools go by the kind of output, so alerts that wait for a wrong address follow its correction."""

    def __init__(self, state_dir: Path, settings: OutputSettings) -> None:
        self._state_dir, self._settings = state_dir, settings
        self._spools = {name: Spool(name, _spool_bytes(settings)) for name in _chosen(settings)}
        self._couriers: dict[str, OutputWorker] = {}
        self._writer = Writer(SPOOL, state_dir, self._mirror, SPOOL_DELAY_SECONDS)

    def __enter__(self) -> Self:
        self._writer.start()
        self._writer.opened.wait(RESTORE_SECONDS)
        self.replace(self._settings)
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        for courier in self._couriers.values():
            courier.drain(deadline)
        for courier in self._couriers.values():
            courier.stop(HANDOVER_SECONDS)
        self._writer.stop()

    def send(self, eve_line: bytes) -> None:
        """Queue one EVE record, with or without its newline."""
        line = eve_line.rstrip(b"\n")
        for name in self._couriers:
            self._spools[name].put(line)
        self._writer.wake()

    def replace(self, settings: OutputSettings) -> None:
        """Change to new settings. Outputs whose own settings are the same carry on undisturbed."""
        before, after = _chosen(self._settings), _chosen(settings)
        couriers = {}
        for name, courier in self._couriers.items():
            if before[name] == after.get(name):
                couriers[name] = courier
            else:
                courier.stop(HANDOVER_SECONDS)
        for name, chosen in after.items():
            spool = self._spools.setdefault(name, Spool(name, _spool_bytes(settings)))
            spool.max_bytes = _spool_bytes(settings)
            if name not in couriers:
                couriers[name] = OutputWorker(name, spool, self._sink(chosen), self._writer.wake)
        self._settings, self._couriers = settings, couriers
        self._writer.wake(hurry=True)

    def status(self) -> dict[str, Any]:
        outputs = {}
        for name, courier in self._couriers.items():
            spool = self._spools[name]
            counters = {"sent": spool.sent, "waiting": len(spool), "dropped": spool.dropped}
            outputs[name] = {**counters, "error": courier.error}
        errors = [f"{name}: {output['error']}" for name, output in outputs.items() if output["error"]]
        return {**outputs, "error": "; ".join(filter(None, [*errors, self._writer.error])) or None}

    def _sink(self, settings: object) -> Output:
        match settings:
            case FileSettings():
                return RotatedFile(settings, self._state_dir)
            case SyslogSettings():
                return Syslog(settings)
            case WebhookSettings():
                from fl5g_agent.outputs.webhook import Webhook  # loads TLS, which most agents do not need

                return Webhook(settings)
        return DescriptorOutput(STDOUT)

    def _mirror(self, db: sqlite3.Connection) -> None:
        for spool in list(self._spools.values()):
            spool.mirror(db)


def _chosen(settings: OutputSettings) -> dict[str, object]:
    others = {"file": settings.file, "syslog": settings.syslog, "webhook": settings.webhook}
    stdout = not any(others.values()) if settings.stdout is None else settings.stdout
    return {name: chosen for name, chosen in {"stdout": stdout, **others}.items() if chosen}


def _spool_bytes(settings: OutputSettings) -> int:
    return int(settings.spool_megabytes * 1e6)


# MERGED fl5g_agent.outputs.courier:
# The thread that carries alerts from one spool to one sink.


FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10
LONGEST_REFUSED_SECONDS = 60
LONGEST_WAIT_SECONDS = 300
STUCK_SECONDS = 5

log = logging.getLogger(__name__)


class OutputWorker:
    """It may be stuck in its sink for ever, so nothing waits for it without a deadline."""

    def __init__(self, name: str, spool: Spool, sink: Output, settled: Callable[[], None]) -> None:
        self._name, self._spool, self._sink, self._settled = name, spool, sink, settled
        self._stopping = threading.Event()
        self._busy_since: float | None = None
        self._failure: str | None = None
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
        if since and not self._failure and time.monotonic() - since > STUCK_SECONDS:
            return f"it has taken no alert for {time.monotonic() - since:.0f} s"
        return self._failure or self._refusal

    def drain(self, deadline: float) -> None:
        """Wait until the queue is empty, the sink fails, or the deadline passes."""
        with self._spool.changed:
            self._spool.changed.wait_for(
                lambda: not self._spool.queued or self._failure, deadline - time.monotonic()
            )

    def stop(self, patience: float) -> None:
        """An alert that is still on its way after `patience` seconds stays spooled, and may arrive twice."""
        self._stopping.set()
        with self._spool.changed:
            self._spool.changed.notify_all()
        self._thread.join(patience)

    def _run(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while alert := self._next():
            try:
                self._carry(*alert)
            except OSError as error:
                self._sink.close()
                if not self._failure:
                    log.warning("the %s output fails, and its alerts wait: %s", self._name, error)
                self._failure = str(error)
                asked = error.seconds if isinstance(error, Busy) else 0
                self._stopping.wait(min(max(pause, asked), LONGEST_WAIT_SECONDS))
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
            else:
                if self._failure:
                    log.info("the %s output works again", self._name)
                self._failure, pause = None, FIRST_RETRY_SECONDS
        self._sink.close()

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

    def _carry(self, number: int, line: bytes) -> None:
        self._busy_since = time.monotonic()
        try:
            self._sink.deliver(line)
        except Refused as refusal:
            if number not in self._refused_before:
                self._note_refusal(f"an alert was refused, and is kept: {refusal}")
            self._spool.set_aside(number)
        except Undeliverable as refusal:
            self._note_refusal(f"an alert was dropped: {refusal}")
            self._spool.settle(number, delivered=False)
        else:
            self._refusal = None
            self._spool.settle(number, delivered=True)
        finally:
            self._busy_since = None
        self._settled()

    def _note_refusal(self, what: str) -> None:
        if not self._refusal:
            log.warning("the %s output: %s", self._name, what)
        self._refusal = what


# MERGED fl5g_agent.outputs.log_spool:
# The agent's own log as one more output, so that a stuck reader of stderr cannot stall detection.


SPOOL_BYTES = 1 << 20
LOG_DRAIN_SECONDS = 1


@contextmanager
def spooled_log() -> Iterator[None]:
    spool = Spool("log", SPOOL_BYTES)
    courier = OutputWorker("log", spool, DescriptorOutput(STDERR), lambda: None)
    with ExitStack() as leaving:
        leaving.callback(courier.stop, 0)
        leaving.callback(lambda: courier.drain(time.monotonic() + LOG_DRAIN_SECONDS))
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                leaving.callback(handler.setStream, handler.setStream(_Lines(spool)))
        yield


class _Lines(io.TextIOBase):
    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def write(self, text: str) -> int:
        self._spool.put(text.removesuffix("\n").encode(errors="backslashreplace"))
        return len(text)
