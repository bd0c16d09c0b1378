"""The thread that carries alerts from one spool to one sink."""

import logging
import threading
import time
from collections.abc import Callable

from fl5g_agent.outputs.sink import Refused, Sink
from fl5g_agent.outputs.spool import Spool

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10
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
        """Wait until the spool is empty, the sink fails, or the deadline passes."""
        with self._spool.changed:
            self._spool.changed.wait_for(
                lambda: not self._spool or self._failure, deadline - time.monotonic()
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
            if self._carry(*alert):
                pause = FIRST_RETRY_SECONDS
            else:
                self._stopping.wait(pause)
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        self._sink.close()

    def _next(self) -> tuple[int, bytes] | None:
        with self._spool.changed:
            self._spool.changed.wait_for(lambda: self._spool or self._stopping.is_set())
            return None if self._stopping.is_set() else self._spool.first()

    def _carry(self, number: int, line: bytes) -> bool:
        """Returns False if the alert is to be tried again."""
        self._busy_since = time.monotonic()
        try:
            self._sink.deliver(line)
            self._refusal = None
        except Refused as refusal:
            if not self._refusal:
                log.warning("the %s output refused an alert, which is dropped: %s", self._name, refusal)
            self._refusal = f"an alert was refused: {refusal}"
        except OSError as error:
            self._sink.close()
            if not self._failure:
                log.warning("the %s output fails, and its alerts wait: %s", self._name, error)
            self._failure = str(error)
            return False
        finally:
            self._busy_since = None
        if self._failure:
            log.info("the %s output works again", self._name)
        self._failure = None
        self._spool.settle(number, delivered=not self._refusal)
        self._settled()
        return True
