"""The enrolled stations, a file for each. A running coordinator sees a change by its next request.

A restored station is pending: a backup cannot know whether it has been revoked since, so it is shut out until
the operator admits it.
"""

import hashlib
import logging
import os
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path

from fl5g_shared.cli.config import checked_name
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.formats import Stored

FOLDER = "stations"
ADMITTED, PENDING = ".json", ".pending"

log = logging.getLogger(__name__)


class Enrolment(Stored):
    """Nothing here lets its reader impersonate the station."""

    WHAT = "a station's enrolment"

    public_key: str
    token_digest: str


class StationRegistry:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER
        self._stamp: object = None
        self._enrolments: dict[str, dict[str, Enrolment]] = {}  # by suffix, then by name

    def stations(self) -> dict[str, Enrolment]:
        """Those that are let in."""
        return self._current()[ADMITTED]

    def pending(self) -> dict[str, Enrolment]:
        return self._current()[PENDING]

    def with_key(self, public_key: str) -> str | None:
        return next((name for name, one in self.stations().items() if one.public_key == public_key), None)

    def with_token(self, token: str) -> str | None:
        return _holder(token, self.stations())

    def is_pending(self, token: str) -> bool:
        return _holder(token, self.pending()) is not None

    def check_free(self, name: str) -> None:
        if self._path(name).exists():
            raise ConfigError(
                f"{name} is already enrolled; for a new kit, `fl5g-coordinator revoke {name}` first"
            )
        if self._path(name, PENDING).exists():
            raise ConfigError(
                f"{name} is pending after a restore; `fl5g-coordinator admit {name}` lets it in with the kit "
                f"that it has, and for a new kit, `fl5g-coordinator revoke {name}` first"
            )

    def add(self, name: str, public_key: str, token: str) -> None:
        Enrolment(public_key, _digest(token)).write(self._path(name))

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
        known = self._names()
        for name in names:
            if name not in known:
                raise _unknown(name, known)

    def admit(self, names: Collection[str]) -> None:
        """All of them, or none if one is unknown."""
        self.check_known(names)
        for name in self.pending().keys() & names:
            self._path(name, PENDING).replace(self._path(name))

    def _names(self) -> list[str]:
        return sorted(self.stations() | self.pending())

    def _path(self, name: str, suffix: str = ADMITTED) -> Path:
        return self._folder / f"{checked_name(name)}{suffix}"

    def _current(self) -> dict[str, dict[str, Enrolment]]:
        # Changes in quick succession can leave the folder with one time, so the names count too.
        stamp = self._folder.stat().st_mtime_ns, os.listdir(self._folder)  # noqa: PTH208  (at every request)
        if stamp != self._stamp:
            self._enrolments = {suffix: self._read(suffix) for suffix in (ADMITTED, PENDING)}
            self._stamp = stamp
        return self._enrolments

    def _read(self, suffix: str) -> dict[str, Enrolment]:
        stations = {}
        for path in sorted(self._folder.glob(f"*{suffix}")):
            try:
                stations[path.stem] = Enrolment.read(path)
            except (StateError, OSError) as error:
                log.error("%s is shut out: %s", path.stem, error)
        return stations


def _unknown(name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(f"no station is named {name}; enrolled: {', '.join(known) or 'none'}")


def _holder(token: str, stations: dict[str, Enrolment]) -> str | None:
    digest = _digest(token)
    return next(
        (name for name, one in stations.items() if secrets.compare_digest(one.token_digest, digest)), None
    )


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
