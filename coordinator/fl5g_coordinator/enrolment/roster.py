"""The enrolled stations, a file for each. A running coordinator sees a change by its next request."""

import hashlib
import logging
import secrets
from pathlib import Path

from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.process.names import checked_name
from fl5g_shared.process.stored import Stored

FOLDER = "stations"

log = logging.getLogger(__name__)


class Enrolment(Stored):
    """Nothing here lets its reader pass for the station."""

    WHAT = "a station's enrolment"

    public_key: str
    token_digest: str


class Roster:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER
        self._read_at = 0
        self._stations: dict[str, Enrolment] = {}

    def stations(self) -> dict[str, Enrolment]:
        if (changed := self._folder.stat().st_mtime_ns) != self._read_at:
            self._stations, self._read_at = self._read(), changed
        return self._stations

    def with_key(self, public_key: str) -> str | None:
        return next((name for name, one in self.stations().items() if one.public_key == public_key), None)

    def with_token(self, token: str) -> str | None:
        digest = _digest(token)
        for name, one in self.stations().items():
            if secrets.compare_digest(one.token_digest, digest):
                return name
        return None

    def check_free(self, name: str) -> None:
        if self._path(name).exists():
            raise ConfigError(
                f"{name} is already enrolled; for a new kit, `fl5g-coordinator revoke {name}` first"
            )

    def add(self, name: str, public_key: str, token: str) -> None:
        Enrolment(public_key, _digest(token)).write(self._path(name))

    def remove(self, name: str) -> None:
        try:
            self._path(name).unlink()
        except FileNotFoundError:
            enrolled = ", ".join(self.stations()) or "none"
            raise ConfigError(f"no station is named {name}; enrolled: {enrolled}") from None

    def _path(self, name: str) -> Path:
        return self._folder / f"{checked_name(name)}.json"

    def _read(self) -> dict[str, Enrolment]:
        stations = {}
        for path in sorted(self._folder.glob("*.json")):
            try:
                stations[path.stem] = Enrolment.read(path)
            except (StateError, OSError) as error:
                log.error("%s is shut out: %s", path.stem, error)
        return stations


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
