"""The coordinator's record of each bulk kit, and the rules by which one admits a station.

A use is on the disk before its station is, and is never removed. So no crash and no revocation frees a place.
"""

import logging
import secrets
from pathlib import Path
from typing import Literal

import msgspec

from fl5g_coordinator.enrolment.registry import Enrolment, StationRegistry
from fl5g_shared.cli.config import checked_name
from fl5g_shared.errors import ConfigError, Fl5gError, StateError
from fl5g_shared.federation.join import JoinRequest, digest, kit_id
from fl5g_shared.formats import Stored

FOLDER = "kits"
MAX_PLACES = 5000

State = Literal["open", "used up", "expired", "revoked", "closed by a restore"]

_REFUSALS: dict[State, str] = {
    "used up": "the kit is used up: it has admitted as many stations as it was made for",
    "expired": "the kit has expired",
    "revoked": "the kit has been revoked",
    "closed by a restore": "the kit was closed when the coordinator was restored from a backup",
}
_REMEDY = "make another with `fl5g-coordinator enroll`"

log = logging.getLogger(__name__)


class Refused(Fl5gError):
    """The message is for the station."""


class Use(msgspec.Struct):
    name: str
    key_digest: str
    time: float
    revoked: bool = False


class KitRecord(Stored):
    """Nothing here lets its reader use the kit."""

    WHAT = "a bulk kit's record"
    MAX_BYTES = 2**22

    secret_digest: str
    places: int
    made: float
    expires: float
    closed: Literal["revoked", "closed by a restore"] | None = None
    uses: list[Use] = msgspec.field(default_factory=list)

    def state(self, now: float) -> State:
        if self.closed:
            return self.closed
        if len(self.uses) >= self.places:
            return "used up"
        return "expired" if now >= self.expires else "open"


class BulkKits:
    """Each method that changes something takes the registry's lock."""

    def __init__(self, state_dir: Path, registry: StationRegistry) -> None:
        self._folder, self._registry = state_dir / FOLDER, registry

    def add(self, secret: str, places: int, now: float, lifetime: float) -> None:
        with self._registry.locked():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            KitRecord(digest(secret), places, now, now + lifetime).write(self._path(kit_id(secret)))

    def files(self) -> list[Path]:
        return sorted(self._folder.glob("*.json"))

    def records(self) -> dict[str, KitRecord]:
        """By id, oldest first."""
        records = {}
        for path in self.files():
            try:
                records[path.stem] = KitRecord.read(path)
            except StateError as error:
                log.error("kit %s admits nobody: %s", path.stem, error)
        return dict(sorted(records.items(), key=lambda item: item[1].made))

    def with_secret(self, secret: str) -> KitRecord:
        path = self._path(kit_id(secret))
        record = KitRecord.read(path) if path.exists() else None
        if record is None or not secrets.compare_digest(record.secret_digest, digest(secret)):
            raise Refused(f"the kit is unknown: it is damaged, or newer than a restored backup; {_REMEDY}")
        return record

    def members(self, record: KitRecord) -> list[str]:
        """The stations that came by the kit and are still enrolled, or pending."""
        known = self._registry.stations() | self._registry.pending()
        return [
            use.name
            for use in record.uses
            if use.name in known and digest(known[use.name].public_key) == use.key_digest
        ]

    def join(self, secret: str, request: JoinRequest, now: float) -> bool:
        """Enrol the station, or raise Refused. False if this very request has enrolled it before."""
        name, enrolment = request.name, Enrolment(request.public_key, request.token_digest)
        with self._registry.locked():
            record = self.with_secret(secret)
            if enrolment in (self._registry.stations().get(name), self._registry.pending().get(name)):
                return False
            use = Use(name, digest(request.public_key), now)
            earlier = next((one for one in record.uses if one.key_digest == use.key_digest), None)
            if earlier and earlier.revoked:
                raise Refused(f"{earlier.name} has been revoked; join with a new kit")
            has_place = earlier is not None and earlier.name == name  # its join was cut short
            if (state := record.state(now)) != "open" and (record.closed or not has_place):
                raise Refused(f"{_REFUSALS[state]}; {_REMEDY}")
            if taken := self._registry.namesake(name):
                raise Refused(
                    f"the name {taken} is taken; choose another with --name, or if this host replaces that "
                    f"station, `fl5g-coordinator revoke {taken}` first"
                )
            if self._registry.is_in_use(enrolment) or (earlier and not has_place):
                raise Refused("another station has this key or token")
            if not has_place:
                record.uses.append(use)
                record.write(self._path(kit_id(secret)))
            self._registry.write(name, enrolment)
        return True

    def revoke(self, identifier: str, with_stations: bool) -> list[str]:
        """Returns the stations that came by the kit and were still enrolled."""
        with self._registry.locked():
            if not (path := self._path(identifier)).exists():
                raise ConfigError(f"no kit has the id {identifier}; see `fl5g-coordinator kit list`")
            record = KitRecord.read(path)
            record.closed, members = "revoked", self.members(record)
            for use in record.uses:
                use.revoked |= with_stations
            record.write(path)
            for name in members if with_stations else ():
                self._registry.remove(name)
        return members

    def revoke_station(self, name: str, now: float) -> list[str]:
        """Remove a station so that repeating its join fails. Returns the open kits that it came by."""
        still_open = []
        with self._registry.locked():
            try:
                for identifier, record in self.records().items():
                    if uses := [use for use in record.uses if use.name == name and not use.revoked]:
                        for use in uses:
                            use.revoked = True
                        record.write(self._path(identifier))
                        still_open += [identifier] if record.state(now) == "open" else []
            finally:  # even on a full disk
                self._registry.remove(name)
        return still_open

    def close_restored(self, now: float) -> list[str]:
        """A backup cannot know what became of a kit after it. Returns those that were open."""
        with self._registry.locked():
            records = self.records()
            were_open = [identifier for identifier, record in records.items() if record.state(now) == "open"]
            for identifier, record in records.items():
                record.closed = record.closed or "closed by a restore"
                record.write(self._path(identifier))
        return were_open

    def _path(self, identifier: str) -> Path:
        return self._folder / f"{checked_name(identifier)}.json"
