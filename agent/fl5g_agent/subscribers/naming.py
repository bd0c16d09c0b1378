"""Adding subscribers to an alert's record, from the sessions seen on N4 or else the operator's CSV."""

import hmac
import logging
import math
from pathlib import Path
from typing import NamedTuple

from fl5g_agent.incidents.alert import Alert, Tunnel
from fl5g_agent.settings import SubscriberSettings
from fl5g_agent.subscribers.listing import NOBODY, Entry, Listing, read_listing
from fl5g_agent.subscribers.sessions import Key, SessionTable, address_key
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import WatchedFile, read_limited
from fl5g_shared.rules.attacks import Attack

MIN_KEY_BYTES, MAX_KEY_BYTES = 16, 4096
HASH_DIGITS = 32
MAX_REMEMBERED = 256  # answers from the CSV, for one incident

log = logging.getLogger(__name__)


class Name(NamedTuple):
    subscriber: str = ""
    dnn: str = ""
    basis: str = ""  # teid or address


class Subscribers:
    def __init__(self, settings: SubscriberSettings) -> None:
        self.sessions = SessionTable()
        self.error: str | None = None
        self._key = _read_key(settings.key_file) if settings.key_file else None
        self._file = WatchedFile(settings.file) if settings.file else None
        self._listing: Listing = {}
        self._answers: dict[str, dict[Key, Entry | None]] = {}  # by incident
        if self._file:
            self._file.changed()  # it is about to be read
            self._listing = read_listing(self._file.path)

    def reread(self) -> None:
        """Take up a changed CSV, on any thread. A bad one names nobody, since old rows may now be wrong."""
        if self._file and self._file.changed():
            try:
                self._listing, self.error = read_listing(self._file.path), None
            except ConfigError as error:
                self._listing, self.error = {}, f"{error}; it names nobody until it is mended"
                log.error("%s", self.error)

    def metadata(self, alert: Alert) -> dict[str, list[str]]:
        """The senders' lists have an entry for each of the alert's tunnels, which is "" where unknown."""
        senders = [self._of_tunnel(alert, tunnel, sends=True) for tunnel in alert.tunnels]
        reflected = alert.attack in (Attack.UDP_REFLECTION, Attack.TCP_REFLECTION)
        if not (senders or reflected or alert.victim_tunnel) and alert.sources == len(alert.top_sources) == 1:
            senders = [self._of_address(alert, alert.top_sources[0])]
        victim = Name()
        if alert.victim and not alert.network:
            tunnel = alert.victim_tunnel
            victim = (
                self._of_tunnel(alert, tunnel, False) if tunnel else self._of_address(alert, alert.victim)
            )
        if alert.phase == "close":
            self._answers.pop(alert.incident_id, None)
        lists = {
            "subscriber": [self._shown(name.subscriber) for name in senders],
            "dnn": [name.dnn for name in senders],
            "subscriber_basis": [name.basis if name.subscriber else "" for name in senders],
            "victim_subscriber": [self._shown(victim.subscriber)],
        }
        return {field: values for field, values in lists.items() if any(values)}

    def _of_tunnel(self, alert: Alert, tunnel: Tunnel, sends: bool) -> Name:
        first = max(tunnel.first, alert.first or -math.inf)
        key = tunnel.destination, tunnel.teid
        name = self._of_session(alert, key, first, max(first, tunnel.last), "teid")
        if name is None:
            name = Name()
        elif name.subscriber or not (sends and name.basis):
            return name
        if not sends:
            return self._of_address(alert, alert.victim)
        if entry := self._listed(alert, key) or self._listed(alert, ("", tunnel.teid)):
            return Name(entry.subscriber, entry.dnn or name.dnn, "teid")
        if name.basis or alert.forged:
            return name
        entry = self._listed(alert, address_key(tunnel.address)) or NOBODY
        return Name(entry.subscriber, entry.dnn, "address") if entry.teid is None else name

    def _of_address(self, alert: Alert, address: str) -> Name:
        key = address_key(address)
        if alert.first is not None and alert.last is not None:
            name = self._of_session(alert, key, alert.first, alert.last, "address")
            if name is not None:
                return name
        entry = self._listed(alert, key) or NOBODY
        return Name(entry.subscriber, entry.dnn, "address")

    def _of_session(self, alert: Alert, key: Key, first: float, last: float, basis: str) -> Name | None:
        """None if N4 says nothing of it, and a name without a basis if it was not one session's."""
        holders = self.sessions.holders(key, first, last)
        if not holders:
            return None if holders is None else Name()
        session = holders[0]
        if not session.subscriber:
            for address in session.addresses:
                if entry := self._listed(alert, address_key(address)):
                    return Name(entry.subscriber, session.dnn or entry.dnn, basis)
        return Name(session.subscriber, session.dnn, basis)

    def _listed(self, alert: Alert, key: Key) -> Entry | None:
        """The first answer stands for the whole incident, as the row may since have gone to someone else."""
        if self._file is None:
            return None
        answers = self._answers.setdefault(alert.incident_id, {})
        if key not in answers and len(answers) < MAX_REMEMBERED:
            answers[key] = self._listing.get(key)
        return answers.get(key)

    def _shown(self, subscriber: str) -> str:
        if not (subscriber and self._key):
            return subscriber
        return hmac.new(self._key, subscriber.encode(), "sha256").hexdigest()[:HASH_DIGITS]


def _read_key(path: Path) -> bytes:
    content = read_limited(path, MAX_KEY_BYTES)
    key = content.removeprefix(b"\xef\xbb\xbf").strip()
    if len(key) < MIN_KEY_BYTES or len(content) > MAX_KEY_BYTES:
        raise ConfigError(
            f"{path}: a key has {MIN_KEY_BYTES} to {MAX_KEY_BYTES} bytes; try `openssl rand -hex 32`"
        )
    return key
