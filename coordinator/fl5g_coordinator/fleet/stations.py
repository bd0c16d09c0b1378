"""The coordinator's side of the sync: each station's health, kept in memory only, and the replies."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from fl5g_coordinator.fleet.incidents import IncidentStore
from fl5g_coordinator.fleet.policy import PolicyStore
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation.sync import Health, PolicyState, SyncReply, SyncRequest

SILENT_AFTER = 15.0
DROPPING_FOR = 300.0
RATE_SECONDS = 5.0
PRUNE_EVERY = 600.0


@dataclass
class StationHealth:
    """Times are the coordinator's wall clock."""

    health: Health = field(default_factory=Health)
    policy: PolicyState | None = None  # None until it has synced
    heard: float = -math.inf
    flows_per_second: float = 0
    last_drop: float = -math.inf
    _counted: tuple[float, int] = (0, 0)  # a time, and the flows received by then

    def update(self, health: Health, policy: PolicyState, now: float) -> None:
        (then, received), before = self._counted, self.health
        if health.started != before.started:
            self._counted, self.flows_per_second = (now, health.received), 0
        elif now - then >= RATE_SECONDS:
            self._counted = now, health.received
            self.flows_per_second = max(health.received - received, 0) / (now - then)
        if health.started == before.started and health.dropped > before.dropped:
            self.last_drop = now
        self.health, self.policy, self.heard = health, policy, now

    def is_up(self, now: float) -> bool:
        """Whether it is detecting. One of an earlier release never syncs, and only checks in."""
        return now - self.heard < SILENT_AFTER

    def is_dropping(self, now: float) -> bool:
        return now - self.last_drop < DROPPING_FOR


class Fleet:
    def __init__(self, state_dir: Path, record_error: Callable[[Exception], None]) -> None:
        self.incidents, self.policy = IncidentStore(state_dir), PolicyStore(state_dir)
        self._record_error = record_error
        self._stations: dict[str, StationHealth] = {}
        self._enrolled: set[str] = set()
        self._unstored: set[str] = set()  # stations whose last sync could not be stored
        self._next_prune = -math.inf

    def station(self, name: str) -> StationHealth:
        return self._stations.get(name) or StationHealth()

    def has_news(self, name: str, told: SyncRequest) -> bool:
        """Whether there is anything to `store`. Most syncs touch no disk."""
        return bool(told.incidents or told.results or self._may_have_restarted(name, told))

    def store(self, name: str, told: SyncRequest) -> None:
        """If the disk fails, the station is still heard and answered, and is told to try again."""
        try:
            if self._may_have_restarted(name, told):
                self.incidents.restarted(name, told.health.started)
            if told.incidents:
                self.incidents.add(name, told.incidents, time.time())
            if told.results:
                self.incidents.finish_reviews(name, told.results)
        except (Fl5gError, OSError) as error:
            self._record_error(error)
            self._unstored.add(name)
        else:
            self._unstored.discard(name)

    def answer(self, name: str, told: SyncRequest) -> SyncReply:
        self._stations.setdefault(name, StationHealth()).update(told.health, told.policy, time.time())
        try:
            policy = self.policy.for_station(name)
        except (Fl5gError, OSError) as error:  # the station keeps the one that it has
            self._record_error(error)
            policy = None
        changed = policy if policy and policy.digest != told.policy.digest else None
        reviews = self.incidents.waiting_reviews(name)
        return SyncReply(self.incidents.identity, changed, reviews, stored=name not in self._unstored)

    def tick(self, enrolled: Collection[str]) -> None:
        revoked, self._enrolled = self._enrolled.difference(enrolled), set(enrolled)
        for name in revoked:
            self._stations.pop(name, None)
        if revoked or time.monotonic() >= self._next_prune:
            self._next_prune = time.monotonic() + PRUNE_EVERY
            self.incidents.prune(enrolled, time.time())

    def _may_have_restarted(self, name: str, told: SyncRequest) -> bool:
        return name in self._unstored or told.health.started != self.station(name).health.started
