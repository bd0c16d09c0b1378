"""Rounds and runs of rounds, over any exchange. All that outlasts a round is on disk."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec import structs

from fl5g_coordinator import screening
from fl5g_coordinator.fleet import Fleet
from fl5g_coordinator.learning_settings import LearningSettings
from fl5g_coordinator.ledger import Outcome, RoundRecord, read_ledger, write_ledger
from fl5g_coordinator.model_store import ModelStore, Optimiser
from fl5g_coordinator.strategies import aggregate
from fl5g_shared import rounds
from fl5g_shared.display import printable
from fl5g_shared.rounds import Exchange, Receipt, Standing, Update
from fl5g_shared.scores import Scores
from fl5g_shared.snapshot import Snapshot
from fl5g_shared.weights import Weights

MIN_GAIN = 0.0025  # in hold-out accuracy
MAX_REFUSALS = 3  # in a row, after which a run gives up
MIN_DECAY = 0.05
MAX_VERSION_LEAP = 10**8


class RoundLoop:
    def __init__(
        self,
        state_dir: Path,
        exchange: Exchange,
        settings: LearningSettings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._state_dir, self._settings, self._clock = state_dir, settings, clock
        self._store = ModelStore(state_dir, clock)
        self._ledger = read_ledger(state_dir)
        self._fleet = Fleet(exchange, self._ledger.stations, clock)
        self._revisions: list[dict[str, str]] = []  # for each round of this run, the labels that it saw

    def survey(self) -> bool:
        """Hear from every station, bring those that are behind up to date, and say whether a run is due."""
        standings = self._fleet.ask(rounds.Survey(), Standing, self._fleet.reachable())
        self._catch_up(standings)
        self._save()
        news = any(
            any(standing.labels.counts) and standing.labels.revision != self._fleet.records[name].learnt
            for name, standing in standings.items()
        )
        return news and len(standings) >= self._settings.quorum and not self._store.pinned

    def run(self) -> Iterator[RoundRecord]:
        """Rounds, back to back, until validation levels off. An interrupted run goes on where it stopped."""
        done: list[RoundRecord] = []
        self._revisions = []
        while not self._store.pinned:
            record = self._round()
            done.append(record)
            stalled = record.outcome not in ("accepted", "refused")
            over = not stalled and self._is_over(done)
            if over or record.outcome == "no updates":
                self._finish()
            self._save()
            yield record
            if over or stalled:
                return

    def _is_over(self, done: list[RoundRecord]) -> bool:
        settings = self._settings
        if done[-1].number >= settings.rounds:
            return True
        if len(done) < settings.min_rounds:
            return False
        if [record.outcome for record in done[-MAX_REFUSALS:]] == ["refused"] * MAX_REFUSALS:
            return True
        same_labels = self._revisions[-settings.min_rounds] == self._revisions[-1]
        recent = done[-settings.patience :]
        return same_labels and all(one.outcome == "accepted" and not one.gained for one in recent)

    def _finish(self) -> None:
        """Labels that came in a run's last rounds have not had their due, and still count as new."""
        for name, revision in self._revisions[-self._settings.min_rounds :][0].items():
            if name in self._fleet.records:
                self._fleet.records[name].learnt = revision
        self._store.finish_run()

    def _round(self) -> RoundRecord:
        checkpoint, fleet = self._store.checkpoint(), self._fleet
        record = RoundRecord(self._clock(), checkpoint.rounds_into_run + 1, self._settings.strategy)
        # Each run has an optimiser of its own: over months, FedAdagrad's steps would shrink to nothing.
        optimiser = checkpoint.optimiser if checkpoint.rounds_into_run else Optimiser()
        fleet.reset_tally()
        record.outcome = self._train_and_deliver(record, self._store.load(checkpoint.head), optimiser)
        record.seconds, record.failed = self._clock() - record.started, dict(fleet.failures)
        record.bytes_sent, record.bytes_received = fleet.bytes_sent, fleet.bytes_received
        self._ledger.rounds.append(record)
        self._ledger.total_rounds += 1
        return record

    def _train_and_deliver(self, record: RoundRecord, model: Snapshot, optimiser: Optimiser) -> Outcome:
        settings = self._settings
        replies = self._fleet.ask(self._order(model, record.number), Update, self._fleet.reachable())
        self._revisions.append({name: reply.labels.revision for name, reply in replies.items()})
        record.sat_out = [name for name, reply in replies.items() if reply.weights is None]
        if len(replies) < settings.quorum:
            return "no quorum"
        updates = self._screen(record, model, replies)
        if not updates:
            return "no updates"
        record.trained = list(updates)
        shares = {name: max(1, replies[name].examples) for name in updates}
        if settings.safeguards:
            shares = screening.bounded_weights({name: replies[name] for name in updates})
        weighted = [(updates[name], shares[name]) for name in updates]
        weights, optimiser = aggregate(settings, model.weights, weighted, optimiser)
        candidate = self._store.offer(model.with_weights(weights), settings.strategy)
        return self._settle(record, candidate, optimiser) if candidate else "overtaken"

    def _order(self, model: Snapshot, number: int) -> rounds.Train:
        settings = self._settings
        rate = settings.local.learning_rate * max(settings.decay ** (number - 1), MIN_DECAY)
        mu = settings.fedprox.proximal_mu if settings.strategy == "fedprox" else 0.0
        seed = (settings.seed * 1_000_003 + model.info.version * 101 + number) % 2**32
        return rounds.Train(model, structs.replace(settings.local, learning_rate=rate), mu, seed)

    def _screen(
        self, record: RoundRecord, model: Snapshot, replies: Mapping[str, Update]
    ) -> dict[str, Weights]:
        updates = {name: reply.weights for name, reply in replies.items() if reply.weights is not None}

        def drop(name: str, reason: str) -> None:
            if reason:
                record.dropped[name] = reason
                self._fleet.blame(name, f"its update was dropped: {reason}")
                del updates[name]

        for name in list(updates):
            drop(name, screening.fault(model, updates[name], bounded=self._settings.safeguards))
        if self._settings.safeguards and updates and (suspects := screening.suspects(updates)):
            review = rounds.Review(model, tuple(updates[name] for name in suspects))
            judges = [name for name in updates if name not in suspects]
            opinions = self._fleet.ask(review, rounds.Opinion, judges)
            for place, name in enumerate(suspects):
                drop(name, screening.harm(place, opinions.values()))
        return updates

    def _settle(self, record: RoundRecord, candidate: Snapshot, optimiser: Optimiser) -> Outcome:
        """Deliver the round's model, and build on it unless half of the stations or more refuse it."""
        record.version = version = candidate.info.version
        receipts = self._deliver(candidate, self._fleet.reachable(), forced=not self._settings.safeguards)
        if len(receipts) < self._settings.quorum:
            return "no quorum"
        record.refusals = {name: printable(one.refusal) for name, one in receipts.items() if one.refusal}
        _validate(record, [one for name, one in receipts.items() if name not in record.dropped])
        voters = [
            one for name, one in receipts.items() if not (one.standing.pinned or name in record.dropped)
        ]
        if voters and 2 * sum(bool(one.refusal) for one in voters) >= len(voters):
            self._store.refuse(version, recall=len(record.refusals) < len(receipts))
            self._catch_up({name: one.standing for name, one in receipts.items()})
            return "refused"
        self._store.accept(version, optimiser)
        return "accepted"

    def _deliver(self, model: Snapshot, stations: list[str], forced: bool) -> dict[str, Receipt]:
        receipts = self._fleet.ask(rounds.Deliver(model, forced), Receipt, stations)
        for name, receipt in receipts.items():
            if receipt.refusal and not receipt.standing.pinned:
                self._fleet.records[name].refused = model.info.version
                self._fleet.blame(name, f"it refused version {model.info.version}: {receipt.refusal}")
        return receipts

    def _catch_up(self, standings: Mapping[str, Standing]) -> None:
        """Send the leading model to stations that missed it. Version 0 is the one that they start with."""
        checkpoint = self._store.checkpoint()
        versions = {
            name: standing.version if standing.federation == checkpoint.federation else 0
            for name, standing in standings.items()
        }
        ahead = [one for one in versions.values() if 0 < one - checkpoint.issued < MAX_VERSION_LEAP]
        if ahead:  # the state directory has been put back to an earlier day
            self._store.skip_to(max(ahead))
        behind = [
            name
            for name, standing in standings.items()
            if versions[name] < checkpoint.head
            and not standing.pinned
            and self._fleet.records[name].refused != checkpoint.head
        ]
        if behind:
            self._deliver(self._store.load(checkpoint.head), behind, checkpoint.entry(checkpoint.head).forced)

    def _save(self) -> None:
        write_ledger(self._state_dir, self._ledger, self._clock())


def _validate(record: RoundRecord, receipts: list[Receipt]) -> None:
    """Pool the stations' hold-outs, and note whether the round has gained anything."""
    new = Scores.pooled(one.candidate.scores for one in receipts)
    old = Scores.pooled(one.previous.scores for one in receipts)
    if new.rows:
        record.accuracy, record.false_alarm_rate = new.accuracy, new.false_alarm_rate
        record.previous_accuracy = old.accuracy
        record.gained = new.accuracy - old.accuracy > MIN_GAIN
    record.gained |= any(one.correcting for one in receipts)
