"""Sending a playlist on schedule."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

from fl5g_replay.playlist import Chunk, ReplayClock
from fl5g_replay.sender import MESSAGE_ROWS, FlowSender
from fl5g_shared.errors import Fl5gError
from fl5g_shared.service.children import in_background

TICK = 0.001  # the least time between two messages that are not full
GLANCE = 0.1  # how often a wait looks whether it is to stop
PARTS_AHEAD = 2


class _Stopped(Exception):
    pass


class Player:
    """Sends from a thread of its own, so that reading the next block of a file delays no flow."""

    def __init__(self, link: FlowSender, patience: float, advance: Callable[[int, float], None]) -> None:
        """`advance` is told the flows sent so far, and the file bytes that the last message stood for."""
        self.sent = 0
        self.seconds = 0.0
        self._link, self._patience, self._advance = link, patience, advance
        self._parts: queue.Queue[Chunk | None] = queue.Queue(PARTS_AHEAD)
        self._stop = threading.Event()
        self._playhead = ReplayClock()
        self._began: float | None = None

    def play(self, parts: Iterable[Chunk]) -> None:
        """Return once the agent has it all. A fault in a file is raised once it has what came before."""
        sending = in_background(self._send_all)
        try:
            try:
                for part in parts:
                    self._hand_over(part, sending)
            except (Fl5gError, OSError):
                self._finish(sending)
                raise
            self._finish(sending)
        finally:
            self._stop.set()
            sending.exception()

    def _hand_over(self, part: Chunk | None, sending: Future[None]) -> None:
        while not sending.done():
            with suppress(queue.Full):
                return self._parts.put(part, timeout=GLANCE)
        return sending.result()

    def _finish(self, sending: Future[None]) -> None:
        self._hand_over(None, sending)
        sending.result()

    def _send_all(self) -> None:
        try:
            while part := self._next_part():
                self._send(part)
            if self.sent:
                self._wait_for_room()
                self._link.flush(self._stop.is_set)
        except _Stopped:
            deadline = time.monotonic() + 1
            if self._link.ready(GLANCE):
                self._link.flush(lambda: time.monotonic() > deadline)
        finally:
            self.seconds = time.monotonic() - (self._began or time.monotonic())

    def _next_part(self) -> Chunk | None:
        while not self._stop.is_set():
            with suppress(queue.Empty):
                return self._parts.get(timeout=GLANCE)
        raise _Stopped

    def _send(self, part: Chunk) -> None:
        start, size = 0, len(part.flows)
        while start < size:
            self._wait_for_room()
            now = time.monotonic()
            self._began = self._began or now
            position = self._playhead.position(now, part.due[start])
            end = min(int(part.due.searchsorted(position, "right")), start + MESSAGE_ROWS)
            if end > start:
                self._link.send(part.flows.take(slice(start, end)), part.origin)
                self.sent += end - start
                self._advance(self.sent, part.file_bytes * (end - start) / size)
                start = end
            if start < size and part.due[start] > position:
                self._stop.wait(now + max(part.due[start] - position, TICK) - time.monotonic())

    def _wait_for_room(self) -> None:
        last_seen = time.monotonic()
        while not self._stop.is_set():
            if self._link.ready(GLANCE):
                return
            if self._link.connected:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > self._patience:
                absent = f"no agent came to {self._link.endpoint} within {self._patience:g} s"
                raise Fl5gError(f"{absent}: {self._link.trouble()}")
        raise _Stopped
