"""Rounds and runs of rounds, over any exchange. All that outlasts a round is on disk."""

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import structs

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training import scaffold, validation
from fl5g_coordinator.training.history import Outcome, RoundRecord, read_history, write_history
from fl5g_coordinator.training.model_store import ModelStore, Optimiser
from fl5g_coordinator.training.stations import StationRpc
from fl5g_coordinator.training.strategies import aggregate
from fl5g_shared.cli.display import printable
from fl5g_shared.federation import messages
from fl5g_shared.federation.messages import DeployReply, DeployRequest, StatusReply, TrainReply, Transport
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.scores import Scores
from fl5g_shared.model.weights import Weights

MAX_REFUSALS = 3  # in a row, after which a run gives up
MIN_DECAY = 0.02  # the least share of the learning rate that a long run comes down to


class RoundLoop:
    def __init__(
        self,
        state_dir: Path,
        exchange: Transport,
        settings: LearningSettings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._state_dir, self._settings, self._clock = state_dir, settings, clock
        self._store = ModelStore(state_dir, clock)
        self._ledger = read_history(state_dir)
        self._fleet = StationRpc(exchange, self._ledger.stations, clock)
        self._revisions: list[dict[str, str]] = []  # for each round of this run, the labels that it saw

    def survey(self) -> bool:
        """Hear from every station, bring those that are behind up to date, and say whether a run is due."""
        standings = self._fleet.ask(messages.StatusRequest(), StatusReply, self._fleet.reachable())
        catch_up(self._fleet, self._store, standings)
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
        ended = self._store.pinned
        while not ended:
            record = self._round()
            done.append(record)
            stalled = record.outcome not in ("accepted", "refused")
            finished = record.outcome == "no updates" or (not stalled and self._is_over(done))
            if finished:
                self._finish(done)
            self._save()
            yield record
            ended = finished or stalled or self._store.pinned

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

    def _finish(self, done: list[RoundRecord]) -> None:
        """Labels that have had fewer than `min_rounds`, having come late in the run, still count as new."""
        due = 1 if done[-1].outcome == "no updates" else min(self._settings.min_rounds, self._settings.rounds)
        if len(done) >= due:
            for name in self._revisions[-due].keys() & self._revisions[-1].keys():
                self._fleet.records[name].learnt = self._revisions[-due][name]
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

    def _train_and_deliver(
        self, record: RoundRecord, model: ModelParameters, optimiser: Optimiser
    ) -> Outcome:
        settings = self._settings
        order, shifts = self._order(model, record.number), scaffold.shifts(settings, optimiser.strayed)
        orders = {name: structs.replace(order, shift=shifts.get(name)) for name in self._fleet.reachable()}
        replies = self._fleet.ask_each(orders, TrainReply)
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
            shares = validation.bounded_weights({name: replies[name] for name in updates})
        weighted = {name: (updates[name], shares[name]) for name in updates}
        steerable = {name: update for name, update in weighted.items() if replies[name].steerable}
        weights, stepped = aggregate(settings, model.weights, list(weighted.values()), optimiser)
        optimiser = scaffold.after_round(settings, optimiser, model.weights, steerable, stepped)
        candidate = self._store.offer(model.with_weights(weights), settings.strategy)
        return self._settle(record, candidate, optimiser) if candidate else "overtaken"

    def _order(self, model: ModelParameters, number: int) -> messages.TrainRequest:
        settings = self._settings
        decayed = max(settings.decay ** (number - 1), MIN_DECAY)
        mu = settings.fedprox.proximal_mu if settings.strategy == "fedprox" else 0.0
        seed = (settings.seed * 1_000_003 + model.info.version * 101 + number) % 2**32
        plan = structs.replace(settings.local, learning_rate=settings.local.learning_rate * decayed)
        return messages.TrainRequest(model, plan, mu, seed, settings.whiten, settings.dropout * decayed**2)

    def _screen(
        self, record: RoundRecord, model: ModelParameters, replies: Mapping[str, TrainReply]
    ) -> dict[str, Weights]:
        updates = {name: reply.weights for name, reply in replies.items() if reply.weights is not None}

        def drop(name: str, reason: str) -> None:
            if reason:
                record.dropped[name] = reason
                self._fleet.blame(name, f"its update was dropped: {reason}")
                del updates[name]

        for name in list(updates):
            drop(name, validation.fault(model, updates[name], bounded=self._settings.safeguards))
        if self._settings.safeguards and updates and (suspects := validation.suspects(updates)):
            review = messages.EvaluateRequest(model, tuple(updates[name] for name in suspects))
            judges = [name for name in updates if name not in suspects]
            opinions = self._fleet.ask(review, messages.EvaluateReply, judges)
            for place, name in enumerate(suspects):
                drop(name, validation.harm(place, opinions.values()))
        return updates

    def _settle(self, record: RoundRecord, candidate: ModelParameters, optimiser: Optimiser) -> Outcome:
        """Deliver the round's model, and build on it unless half of the stations or more refuse it."""
        record.version = version = candidate.info.version
        fleet = self._fleet
        receipts = deliver(fleet, candidate, fleet.reachable(), forced=not self._settings.safeguards)
        if len(receipts) < self._settings.quorum:
            return "no quorum"
        record.refusals = {name: printable(one.refusal) for name, one in receipts.items() if one.refusal}
        votes = [one for name, one in receipts.items() if not (one.standing.pinned or name in record.dropped)]
        validate(record, votes)
        if is_refused(votes):
            self._store.refuse(version, recall=len(record.refusals) < len(receipts))
            catch_up(fleet, self._store, {name: one.standing for name, one in receipts.items()})
            return "refused"
        self._store.accept(version, optimiser)
        return "accepted"

    def _save(self) -> None:
        write_history(self._state_dir, self._ledger, self._clock())


# MERGED fl5g_coordinator.learning.delivery:
# Getting models to stations: a round's, on which they vote, and the leading one to those that missed it.


MIN_GAIN = 0.0025  # in hold-out accuracy
MAX_VERSION_LEAP = 10**6


def deliver(
    fleet: StationRpc, model: ModelParameters, stations: Sequence[str], *, forced: bool
) -> dict[str, DeployReply]:
    receipts = fleet.ask(DeployRequest(model, forced), DeployReply, stations)
    for name, receipt in receipts.items():
        if receipt.refusal and not receipt.standing.pinned:
            fleet.records[name].refused = model.info.version
            fleet.blame(name, f"it refused version {model.info.version}: {receipt.refusal}")
    return receipts


def catch_up(fleet: StationRpc, store: ModelStore, standings: Mapping[str, StatusReply]) -> None:
    """Send the leading model to stations that lack it. Version 0 is the one that they start with."""
    checkpoint = store.checkpoint()
    versions = {
        name: standing.version if standing.federation == checkpoint.federation else 0
        for name, standing in standings.items()
    }
    if versions and statistics.median_low(versions.values()) > checkpoint.issued:
        # Most stations are ahead, so the state directory has been put back to an earlier day.
        store.skip_to(min(max(versions.values()), checkpoint.issued + MAX_VERSION_LEAP))
    behind = [
        name
        for name, standing in standings.items()
        if versions[name] < checkpoint.head
        and not standing.pinned
        and fleet.records[name].refused != checkpoint.head
    ]
    if behind:
        deliver(fleet, store.load(checkpoint.head), behind, forced=checkpoint.entry(checkpoint.head).forced)


def is_refused(votes: Collection[DeployReply]) -> bool:
    """A tie is a refusal: in a fleet of two, one station must not be able to impose a model on the other."""
    return bool(votes) and 2 * sum(bool(vote.refusal) for vote in votes) >= len(votes)


def validate(record: RoundRecord, votes: Collection[DeployReply]) -> None:
    """Pool the stations' hold-outs, and note whether the round has gained anything."""
    new = Scores.pooled(vote.candidate.scores for vote in votes)
    old = Scores.pooled(vote.previous.scores for vote in votes)
    if new.rows:
        record.accuracy, record.false_alarm_rate = new.accuracy, new.false_alarm_rate
        record.previous_accuracy = old.accuracy
    record.gained = new.accuracy - old.accuracy > MIN_GAIN or any(vote.correcting for vote in votes)
