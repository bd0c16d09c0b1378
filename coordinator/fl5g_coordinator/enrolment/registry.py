"""The enrolled stations, a file for each. A running coordinator sees a change by its next request.

A restored station is pending: a backup cannot know whether it has been revoked since, so it is shut out until
the operator admits it.
"""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from fl5g_shared.cli.config import checked_name
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.federation.join import digest
from fl5g_shared.files import locked
from fl5g_shared.formats import Stored

FOLDER = "stations"
ADMITTED, PENDING = ".json", ".pending"
MAX_NAMES_SHOWN = 20

log = logging.getLogger(__name__)


class Enrolment(Stored):
    """Nothing here lets its reader impersonate the station."""

    WHAT = "a station's enrolment"

    public_key: str
    token_digest: str


class _Index(NamedTuple):
    """Replaced as a whole and never changed, so any thread may read it."""

    by_name: dict[str, Enrolment]
    by_key: dict[str, str]
    by_token: dict[str, str]

    @classmethod
    def of(cls, stations: dict[str, Enrolment]) -> "_Index":
        ordered = sorted(stations.items())
        keys = {one.public_key: name for name, one in ordered}
        return cls(dict(ordered), keys, {one.token_digest: name for name, one in ordered})


class StationRegistry:
    """Safe across threads. A lookup costs one `stat`, and after a change only the new files are read."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER
        self._scanning = threading.Lock()
        self._scanned: tuple[object, dict[str, _Index]] = None, {}  # the folder's stamp, and by suffix
        self._files: dict[str, tuple[object, Enrolment | None]] = {}  # each with its stamp; None if damaged

    def stations(self) -> dict[str, Enrolment]:
        """Those that are let in."""
        return self._current()[ADMITTED].by_name

    def pending(self) -> dict[str, Enrolment]:
        return self._current()[PENDING].by_name

    def with_key(self, public_key: str) -> str | None:
        return self._current()[ADMITTED].by_key.get(public_key)

    def with_token(self, token: str) -> str | None:
        return self._current()[ADMITTED].by_token.get(digest(token))

    def is_pending(self, token: str) -> bool:
        return digest(token) in self._current()[PENDING].by_token

    def is_in_use(self, enrolment: Enrolment) -> bool:
        """Whether a station has its key or its token."""
        return any(
            enrolment.public_key in index.by_key or enrolment.token_digest in index.by_token
            for index in self._current().values()
        )

    def locked(self) -> AbstractContextManager[None]:
        """Hold this from a check to the change that it allows. It covers the bulk kits too."""
        return locked(self._folder)

    def namesake(self, name: str) -> str | None:
        """The station that has this name in any letter case, even if it is pending or its file is damaged."""
        self._current()
        wanted = {f"{checked_name(name).lower()}{suffix}" for suffix in (ADMITTED, PENDING)}
        return next((Path(file).stem for file in self._files if file.lower() in wanted), None)

    def check_free(self, name: str) -> None:
        if (taken := self.namesake(name)) is None:
            return
        if self._path(taken, PENDING).exists():
            raise ConfigError(
                f"{taken} is pending after a restore; `fl5g-coordinator admit {taken}` lets it in with the "
                f"kit that it has, and for a new kit, `fl5g-coordinator revoke {taken}` first"
            )
        raise ConfigError(
            f"{taken} is already enrolled; for a new kit, `fl5g-coordinator revoke {taken}` first"
        )

    def add(self, name: str, public_key: str, token: str) -> None:
        self.write(name, Enrolment(public_key, digest(token)))

    def write(self, name: str, enrolment: Enrolment) -> None:
        enrolment.write(self._path(name))

    def remove(self, name: str) -> None:
        paths = [path for suffix in (ADMITTED, PENDING) if (path := self._path(name, suffix)).exists()]
        if not paths:
            raise _unknown(name, self._names())
        for path in paths:
            path.unlink()

    def suspend_all(self) -> None:
        """Make every station pending."""
        for path in list(self._folder.glob(f"*{ADMITTED}")):
            path.replace(path.with_suffix(PENDING))

    def check_known(self, names: Iterable[str]) -> None:
        known = self.stations() | self.pending()
        for name in names:
            if name not in known:
                raise _unknown(name, self._names())

    def admit(self, names: Collection[str]) -> list[str]:
        """All of them, or none if one is unknown. Returns those that were pending."""
        self.check_known(names)
        admitted = sorted(self.pending().keys() & names)
        for name in admitted:
            self._path(name, PENDING).replace(self._path(name))
        return admitted

    def _names(self) -> list[str]:
        return sorted(self.stations() | self.pending())

    def _path(self, name: str, suffix: str = ADMITTED) -> Path:
        return self._folder / f"{checked_name(name)}{suffix}"

    def _current(self) -> dict[str, _Index]:
        stamp, indexes = self._scanned
        if stamp == _stamp(self._folder.stat()):
            return indexes
        with self._scanning:
            if self._scanned[0] != (stamp := _stamp(self._folder.stat())):
                self._scanned = stamp, self._scan()
            return self._scanned[1]

    def _scan(self) -> dict[str, _Index]:
        files: dict[str, tuple[object, Enrolment | None]] = {}
        stations: dict[str, dict[str, Enrolment]] = {ADMITTED: {}, PENDING: {}}
        with os.scandir(self._folder) as entries:
            for entry in entries:
                name, dot, ending = entry.name.rpartition(".")
                if dot + ending in stations and not name.startswith("."):
                    files[entry.name] = _, enrolment = self._read(name, entry)
                    if enrolment:
                        stations[dot + ending][name] = enrolment
        self._files = files
        return {suffix: _Index.of(found) for suffix, found in stations.items()}

    def _read(self, name: str, entry: os.DirEntry[str]) -> tuple[object, Enrolment | None]:
        known = self._files.get(entry.name)
        try:
            stamp = _stamp(entry.stat())
            return known if known and known[0] == stamp else (stamp, Enrolment.read(Path(entry)))
        except (StateError, OSError) as error:
            is_news = known is None or known[1] is not None
            if is_news and not isinstance(error, FileNotFoundError):  # which was revoked just now
                log.error("%s is shut out: %s", name, error)
            return None, None


def _stamp(found: os.stat_result) -> object:
    """Equal to an earlier stamp only if nothing has changed since.

    Changes in quick succession can get one time, so a stamp of something just changed is equal to no other.
    """
    resolution = 20_000_000 if found.st_mtime_ns % 10**9 else 2 * 10**9
    if abs(time.time_ns() - found.st_mtime_ns) < resolution:
        return object()
    return found.st_ino, found.st_mtime_ns, found.st_size


def _unknown(name: str, known: list[str]) -> ConfigError:
    more = f" and {len(known) - MAX_NAMES_SHOWN} more" if len(known) > MAX_NAMES_SHOWN else ""
    shown = ", ".join(known[:MAX_NAMES_SHOWN]) or "none"
    return ConfigError(f"no station is named {name}; enrolled: {shown}{more}")
