"""Sending a playlist on schedule."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

from fl5g_replay.playlist import Chunk
from fl5g_replay.sender import MESSAGE_ROWS, FlowSender
from fl5g_shared.errors import Fl5gError
from fl5g_shared.service.children import in_background

TICK = 0.001  # the least time between two messages that are not full
POLL_SECONDS = 0.1  # how often a wait checks for a stop
QUEUED_CHUNKS = 2
MAX_LAG = 1.0


class _Stopped(Exception):
    pass


class ReplayClock:
    """How far the replay has got. After a long stall it carries on from there, and sends no burst."""

    def __init__(self) -> None:
        self._start: float | None = None

    def position(self, now: float, next_due: float) -> float:
        if self._start is None or now - self._start > next_due + MAX_LAG:
            self._start = now - next_due
        return now - self._start


class Player:
    """Sends from a thread of its own, so that reading the next block of a file delays no flow."""

    def __init__(self, sender: FlowSender, timeout: float, advance: Callable[[int, float], None]) -> None:
        """`advance` is told the flows sent so far, and the file bytes that the last message stood for."""
        self.sent = 0
        self.seconds = 0.0
        self._sender, self._timeout, self._advance = sender, timeout, advance
        self._queue: queue.Queue[Chunk | None] = queue.Queue(QUEUED_CHUNKS)
        self._stop = threading.Event()
        self._clock = ReplayClock()
        self._began: float | None = None

    def play(self, chunks: Iterable[Chunk]) -> None:
        """Return once the agent has every flow. An error in a file is raised after the flows before it."""
        sending = in_background(self._send_all)
        try:
            try:
                for chunk in chunks:
                    self._enqueue(chunk, sending)
            except (Fl5gError, OSError):
                self._finish(sending)
                raise
            self._finish(sending)
        finally:
            self._stop.set()
            sending.exception()

    def _enqueue(self, chunk: Chunk | None, sending: Future[None]) -> None:
        while not sending.done():
            with suppress(queue.Full):
                return self._queue.put(chunk, timeout=POLL_SECONDS)
        return sending.result()

    def _finish(self, sending: Future[None]) -> None:
        self._enqueue(None, sending)
        sending.result()

    def _send_all(self) -> None:
        try:
            while chunk := self._next_chunk():
                self._send(chunk)
            if self.sent:
                self._wait_for_room()
                self._sender.flush(self._stop.is_set)
        except _Stopped:
            deadline = time.monotonic() + 1
            if self._sender.ready(POLL_SECONDS):
                self._sender.flush(lambda: time.monotonic() > deadline)
        finally:
            self.seconds = time.monotonic() - (self._began or time.monotonic())

    def _next_chunk(self) -> Chunk | None:
        while not self._stop.is_set():
            with suppress(queue.Empty):
                return self._queue.get(timeout=POLL_SECONDS)
        raise _Stopped

    def _send(self, chunk: Chunk) -> None:
        start, size = 0, len(chunk.flows)
        while start < size:
            self._wait_for_room()
            now = time.monotonic()
            self._began = self._began or now
            position = self._clock.position(now, chunk.due[start])
            end = min(int(chunk.due.searchsorted(position, "right")), start + MESSAGE_ROWS)
            if end > start:
                self._sender.send(chunk.flows.take(slice(start, end)), chunk.origin)
                self.sent += end - start
                self._advance(self.sent, chunk.file_bytes * (end - start) / size)
                start = end
            if start < size and chunk.due[start] > position:
                self._stop.wait(now + max(chunk.due[start] - position, TICK) - time.monotonic())

    def _wait_for_room(self) -> None:
        last_seen = time.monotonic()
        while not self._stop.is_set():
            if self._sender.ready(POLL_SECONDS):
                return
            if self._sender.connected:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > self._timeout:
                absent = f"no agent came to {self._sender.endpoint} within {self._timeout:g} s"
                raise Fl5gError(f"{absent}: {self._sender.why_disconnected()}")
        raise _Stopped
