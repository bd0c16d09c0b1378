"""Flows from a log that Zeek or Suricata is writing, into the backlog."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_replay.sensor.tail import Tail
from fl5g_shared.errors import ConfigError, InputError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.text_stream import TextStream

POLL_SECONDS, ROOM_SECONDS = 0.1, 0.01
ROTATED_SECONDS = 60  # for which a file's writer may still add to it, once the next file has begun
MAX_OPEN_LOGS = 256
WARNING_SECONDS = 60

log = logging.getLogger(__name__)


class _Log:
    """One of the files that the followed name has stood for."""

    def __init__(self, path: Path) -> None:
        self.tail = Tail(path)
        self.opened = time.monotonic()
        self.grew: float | None = None
        self.refusal: InputError | None = None
        self._text, self._truncated = TextStream(), False

    def skip_to_end(self) -> None:
        """The first lines give the format and the header."""
        if first := self.tail.skip_to_end():
            deque(_two_way(chain(self._text.feed(first), self._text.finish())), maxlen=0)

    def read(self) -> Iterator[ParsedBatch]:
        for data in self.tail.read():
            self.grew = time.monotonic()
            if not data:
                self._truncated = True
            elif self._truncated and (data := data.lstrip(b"\0")):
                # A writer that does not append leaves a hole. One that goes on repeats no header.
                self._truncated = False
                if self.refusal or data.startswith((b"#separator", b'{"')):
                    yield from self.finish()
                    self._text, self.refusal = TextStream(), None
            yield from self._checked(self._text.feed(data))

    def finish(self) -> Iterator[ParsedBatch]:
        with suppress(InputError):  # nothing was ever written to it
            yield from () if self.refusal else self._text.finish()

    def _checked(self, batches: Iterator[ParsedBatch]) -> Iterator[ParsedBatch]:
        try:
            yield from () if self.refusal else _two_way(batches)
        except InputError as error:
            self.refusal = error


def _two_way(batches: Iterator[ParsedBatch]) -> Iterator[ParsedBatch]:
    for parsed in batches:
        if parsed.layout.one_way:
            raise InputError(f"it is {parsed.layout.name}, whose one-way records cannot be followed")
        yield parsed


def check(path: Path) -> None:
    if first := _open_at_end(path):
        first.tail.close()
    else:
        log.warning("%s does not exist yet", path)


def _open_at_end(path: Path) -> _Log | None:
    """None if it is still to be made: Zeek makes a log when it has a record for it."""
    try:
        first = _Log(path)
        try:
            first.skip_to_end()
        except InputError:
            first.tail.close()
            raise
    except (InputError, OSError) as error:
        if isinstance(error, FileNotFoundError) and path.parent.is_dir():
            return None
        raise ConfigError(f"cannot follow {path}: {getattr(error, 'strerror', error)}") from error
    return first


class FollowedSource:
    def __init__(self, settings: SensorSettings, health: Health, backlog: Backlog) -> None:
        self.name, self._path = settings.follow, Path(settings.follow)
        self._health, self._backlog = health, backlog
        self._room = max(settings.backlog_flows // 2, 1)
        self._logs = [first] if (first := _open_at_end(self._path)) else []  # the oldest first
        self._stop = threading.Event()
        self._next_warning = 0.0

    def capture(self, stop: threading.Event, on_start: Callable[[], None]) -> None:
        self._stop, started = stop, False
        while not stop.is_set():
            self._open_next()
            if not self._logs:
                raise InputError(f"{self.name} does not exist")
            grew = self._read_oldest()
            if refusal := self._logs[-1].refusal:
                raise InputError(f"{self.name}: {refusal}")
            if not started:
                started = True
                on_start()
            if not grew:
                self._close_rotated()
                stop.wait(POLL_SECONDS)

    def pause(self) -> None:
        """The files that are open can be read while the next one cannot."""
        with suppress(OSError):  # the next attempt reports it
            while self._read_oldest() and not self._stop.is_set():
                pass

    def finish(self) -> None:
        self.pause()
        for one in self._logs:
            one.tail.close()

    def _open_next(self) -> None:
        """Between a rotation and the next record there may be no file."""
        with suppress(FileNotFoundError):
            status = self._path.stat()
            if not any(one.tail.is_file(status) for one in self._logs):
                if len(self._logs) >= MAX_OPEN_LOGS:
                    raise InputError(f"{self.name} has {MAX_OPEN_LOGS} rotations that are unread")
                self._logs.append(_Log(self._path))

    def _read_oldest(self) -> bool:
        """Read from the oldest file that has grown, if any has."""
        for one in self._logs:
            before = one.grew
            for parsed in one.read():
                self._queue(parsed)
            if one.grew != before:
                return True
        return False

    def _close_rotated(self) -> None:
        while len(self._logs) > 1:
            oldest, *later = self._logs
            superseded = len(later) > 1 or later[0].grew is not None
            quiet = time.monotonic() - max(oldest.grew or 0, later[0].opened) > ROTATED_SECONDS
            if not (superseded and quiet) and len(self._logs) < MAX_OPEN_LOGS // 2:
                return
            with closing(self._logs.pop(0).tail):
                for parsed in oldest.finish():
                    self._queue(parsed)

    def _queue(self, parsed: ParsedBatch) -> None:
        """While the agent is slow or away, records wait in the log, where none has to be shed."""
        health = self._health
        health.records_dropped_by_sensor += parsed.rejected
        if parsed.errors and time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + WARNING_SECONDS
            log.warning("%s: a line is skipped: %s", self.name, next(iter(parsed.errors.values())).cause)
        for flows in parsed.flows.pieces(self._room):
            while self._backlog.size >= self._room and not self._stop.wait(ROOM_SECONDS):
                with suppress(InputError, OSError):  # reported once there is room
                    self._open_next()
            health.flows, health.last_traffic = health.flows + len(flows), time.time()
            health.records_dropped_by_sensor += self._backlog.put(flows)
