"""What the agent knows of its senders across restarts: which sensors exist, and what they have lost."""

import hashlib
import logging
import os
import struct
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.files import WatchedFile, locked
from fl5g_shared.formats import Format, Stored

FILE_NAME = "sensors.json"
MAX_SENSORS = 256
MAX_OTHERS = 64
SAVE_SECONDS, RETRY_SECONDS = 60, 5

GAPS_FORMAT: Format[list[tuple[bytes, int]]] = Format()
SENDERS = 255
_MAGIC = b"fl5g-seq"
_SLOT = struct.Struct("<8sQ")  # a sender's digest and its next number; the first holds _MAGIC and the version

log = logging.getLogger(__name__)


class KnownSensors(Stored):
    WHAT = "a list of sensors"

    last_heard: dict[str, float]


def known_sensors(state_dir: Path) -> dict[str, float]:
    path = state_dir / FILE_NAME
    return KnownSensors.read(path).last_heard if path.exists() else {}


def retire(state_dir: Path, name: str) -> str:
    """Take a sensor off the list, and return its origin. The name may lack `sensor:`."""
    if state_dir.is_dir():
        with locked(state_dir):
            known = known_sensors(state_dir)
            for origin in name, f"sensor:{name}":
                if known.pop(origin, None) is not None:
                    KnownSensors(known).write(state_dir / FILE_NAME)
                    return origin
    raise ConfigError(f"no sensor is named {name}; see `fl5g-agent sensors list`")


@dataclass
class OriginStats:
    flows: int = 0
    last_heard: float = 0
    last_flow: float | None = None
    health: dict[str, Any] | None = None


class Origins:
    """A sensor is remembered until it is retired, so that a dead one shows as down.

    `sync` does all the work on disk, and may run on a thread of its own.
    """

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._file = WatchedFile(state_dir / FILE_NAME)
        self._lock = threading.Lock()
        self._sensors: dict[str, OriginStats] = {}
        self._others: dict[str, OriginStats] = {}
        self._saved: dict[str, float] = {}
        self._sync_due = 0.0
        self._file_error: str | None = None

    @property
    def error(self) -> str | None:
        if len(self._sensors) >= MAX_SENSORS:
            return self._file_error or f"{MAX_SENSORS} sensors are known, and no further one is remembered"
        return self._file_error

    def heard(self, name: str, now: float, health: dict[str, Any] | None = None) -> OriginStats:
        with self._lock:
            if (origin := self._sensors.get(name)) is None:
                origin = self._others.pop(name, None) or OriginStats()
                if health is not None and len(self._sensors) < MAX_SENSORS:
                    self._sensors[name] = origin
                else:
                    self._others[name] = origin
                    if len(self._others) > MAX_OTHERS:
                        del self._others[next(iter(self._others))]
            origin.last_heard = now
            if health is not None:
                origin.health = health
        return origin

    def status(self) -> dict[str, Any]:
        with self._lock:
            return {name: asdict(origin) for name, origin in (self._others | self._sensors).items()}

    def sync(self, now: float) -> None:
        """Take up what has changed in the file, and save new sensors. Their times are saved now and then."""
        with self._lock:
            unsaved = self._sensors.keys() != self._saved.keys() and not self._file_error
        if self._file.changed() or unsaved or now >= self._sync_due:
            self.save()
            self._sync_due = now + (RETRY_SECONDS if self._file_error else SAVE_SECONDS)

    def save(self) -> None:
        try:
            with locked(self._state_dir):
                on_disk = known_sensors(self._state_dir)
                if (merged := self._merge(on_disk)) != on_disk:
                    KnownSensors(merged).write(self._file.path)
                self._saved = merged
                self._file.changed()
            self._file_error = None
        except (Fl5gError, OSError) as error:  # a file that cannot be read is left as it is
            if not self._file_error:
                log.error("cannot keep the list of sensors: %s", error)
            self._file_error = str(error)

    def _merge(self, on_disk: dict[str, float]) -> dict[str, float]:
        with self._lock:
            for name in self._saved.keys() - on_disk.keys():
                del self._sensors[name]
            for name in on_disk.keys() - self._sensors.keys():
                silent = {"error": "no heartbeat since the agent started"}
                self._sensors[name] = OriginStats(last_heard=on_disk[name], health=silent)
            self._saved = on_disk
            return {name: origin.last_heard for name, origin in self._sensors.items()}


class GapCounter:
    """Counts the messages that never arrived, by the numbers that senders give.

    Each message updates one slot of a small file in place, so the count is exact even after kill -9.
    """

    def __init__(self, path: Path) -> None:
        self.lost = 0
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        size = _SLOT.size * (SENDERS + 1)
        (magic, version), *slots = _SLOT.iter_unpack(os.pread(self._file, size, 0).ljust(size, b"\0"))
        if magic == _MAGIC:
            slots = GAPS_FORMAT.upgrade(slots, version, path)
        # In order of last use, the free slots first.
        free = {b"free %d" % place: (place, 0) for place, (_, due) in enumerate(slots, 1) if not due}
        self._senders = free | {digest: (place, due) for place, (digest, due) in enumerate(slots, 1) if due}
        self._write(0, [(_MAGIC, GAPS_FORMAT.version), *slots])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)

    def note(self, sender: str, number: int) -> int:
        """Return how many messages are missing just before this one."""
        digest = hashlib.blake2b(sender.encode(), digest_size=8).digest()
        if digest in self._senders:
            place, due = self._senders.pop(digest)
        else:
            place, due = self._senders.pop(next(iter(self._senders)))[0], 0
        self._senders[digest] = place, number + 1
        self._write(place, [(digest, number + 1)])
        missing = max(0, number - due)
        self.lost += missing
        return missing

    def _write(self, place: int, slots: list[tuple[bytes, int]]) -> None:
        with suppress(OSError):  # on a full disk the count goes on in memory, and the stores report the disk
            os.pwrite(self._file, b"".join(_SLOT.pack(*slot) for slot in slots), place * _SLOT.size)
