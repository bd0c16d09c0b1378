"""The thread that carries alerts from one spool to one sink."""

import logging
import threading
import time
from collections.abc import Callable

from fl5g_agent.outputs.sink import Busy, Refused, Sink, Undeliverable
from fl5g_agent.outputs.spool import Spool

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10
LONGEST_REFUSED_SECONDS = 60
LONGEST_WAIT_SECONDS = 300
STUCK_SECONDS = 5

log = logging.getLogger(__name__)


class Courier:
    """It may be stuck in its sink for ever, so nothing waits for it without a deadline."""

    def __init__(self, name: str, spool: Spool, sink: Sink, settled: Callable[[], None]) -> None:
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
