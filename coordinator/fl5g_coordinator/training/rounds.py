"""Rounds and runs of rounds, over any transport. All that outlasts a round is on disk."""

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from fl5g_coordinator.settings import LearningSettings, is_own
from fl5g_coordinator.training import scaffold, validation
from fl5g_coordinator.training.history import Outcome, RoundRecord, read_history, write_history
from fl5g_coordinator.training.model_store import ModelStore, Optimiser
from fl5g_coordinator.training.own_strategy import OwnStrategy, StrategyError, instance
from fl5g_coordinator.training.stations import StationRpc
from fl5g_coordinator.training.strategies import aggregate
from fl5g_shared.cli.display import printable
from fl5g_shared.federation import messages
from fl5g_shared.federation.messages import DeployReply, DeployRequest, StatusReply, TrainReply, Transport
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.scores import Scores
from fl5g_shared.model.weights import Weights
from fl5g_shared.training.validation import with_best_recall

MAX_REFUSALS = 3  # in a row, after which a run gives up
MIN_DECAY = 0.02  # the least share of the learning rate that a long run comes down to
MIN_GAIN = 0.0025  # in hold-out accuracy
MAX_VERSION_SKIP = 10**6


class Offer(NamedTuple):
    model: ModelParameters
    optimiser: Optimiser
    host_only: bool = (
        False  # its flow weights are the global model's, so only refusals of the host model count
    )
    flow_only: bool = False


class RoundLoop:
    def __init__(
        self,
        state_dir: Path,
        transport: Transport,
        settings: LearningSettings,
        clock: Callable[[], float] = time.time,
        strategy: object = None,
    ) -> None:
        """`strategy` is a class or an instance, to use in place of importing the user's own."""
        self._own: dict[str, OwnStrategy] = {}  # by model
        if is_own(settings.strategy):
            make = partial(instance, settings.strategy, settings, strategy)
            self._own = {model: OwnStrategy(settings.strategy, make, model) for model in ("flow", "host")}
        self._state_dir, self._settings, self._clock = state_dir, settings, clock
        self._store = ModelStore(state_dir, clock)
        self._history = read_history(state_dir)
        self._rpc = StationRpc(transport, self._history.stations, clock)
        self._revisions: list[dict[str, str]] = []  # for each round of this run, the labels that it saw

    def sync(self) -> bool:
        """Get every station's status, update those that are behind, and say whether training is due."""
        statuses = self._rpc.ask(messages.StatusRequest(), StatusReply, self._rpc.reachable())
        catch_up(self._rpc, self._store, statuses)
        self._save()
        new_labels = any(
            (any(status.labels.counts) or status.labels.windows > 0)
            and status.labels.revision != self._rpc.records[name].trained_revision
            for name, status in statuses.items()
        )
        return new_labels and len(statuses) >= self._settings.quorum and not self._store.pinned

    def run(self) -> Iterator[RoundRecord]:
        """Rounds, until the model stops improving. An interrupted run goes on where it stopped."""
        done: list[RoundRecord] = []
        self._revisions = []
        ended = self._store.pinned
        while not ended:
            record = self._round()
            done.append(record)
            interrupted = record.outcome not in ("accepted", "refused")
            finished = record.outcome == "no updates" or (not interrupted and self._is_over(done))
            if finished:
                self._finish(done)
            self._save()
            yield record
            ended = finished or interrupted or self._store.pinned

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
        return same_labels and all(one.outcome == "accepted" and not one.improved for one in recent)

    def _finish(self, done: list[RoundRecord]) -> None:
        """Labels that have had fewer than `min_rounds`, having come late in the run, still count as new."""
        due = 1 if done[-1].outcome == "no updates" else min(self._settings.min_rounds, self._settings.rounds)
        if len(done) >= due:
            for name in self._revisions[-due].keys() & self._revisions[-1].keys():
                self._rpc.records[name].trained_revision = self._revisions[-due][name]
        self._store.finish_run()

    def _round(self) -> RoundRecord:
        checkpoint, rpc = self._store.checkpoint(), self._rpc
        record = RoundRecord(self._clock(), checkpoint.rounds_into_run + 1, self._settings.strategy)
        # Each run has an optimiser of its own: over months, FedAdagrad's steps would shrink to nothing.
        optimiser = checkpoint.optimiser if checkpoint.rounds_into_run else Optimiser()
        rpc.reset_counters()
        model = self._store.load(checkpoint.global_version)
        if self._settings.safeguards and not checkpoint.rounds_into_run:
            model = with_best_recall(model)
        try:
            record.outcome = self._train_and_deploy(record, model, optimiser)
        except StrategyError as error:
            record.outcome, record.error = "failed", str(error)
        record.seconds, record.failed = self._clock() - record.started, dict(rpc.failures)
        record.bytes_sent, record.bytes_received = rpc.bytes_sent, rpc.bytes_received
        for name, revision in self._revisions[-1].items() if self._revisions else ():
            station = rpc.records[name]
            station.labels_refused, station.refused_revision = record.dropped.get(name), revision
        self._history.rounds.append(record)
        self._history.total_rounds += 1
        return record

    def _train_and_deploy(self, record: RoundRecord, model: ModelParameters, optimiser: Optimiser) -> Outcome:
        settings = self._settings
        request = self._train_request(model, record.number)
        shifts = scaffold.shifts(settings, optimiser.variates)
        requests = {name: structs.replace(request, shift=shifts.get(name)) for name in self._rpc.reachable()}
        replies = self._rpc.ask_each(requests, TrainReply)
        self._revisions.append({name: reply.labels.revision for name, reply in replies.items()})
        record.skipped = [name for name, one in replies.items() if one.weights is None and one.host is None]
        if len(replies) < settings.quorum:
            return "no quorum"
        updates = self._valid_updates(record, model, replies)
        non_voters = set(record.dropped)
        host = self._host_weights(record, model, replies)
        record.trained = [name for name in replies if name in updates or name in record.taught]
        if not record.trained:
            return "no updates"
        trained, stepped = (
            self._aggregate(model, updates, replies, optimiser) if updates else (model, optimiser)
        )
        candidate = trained.with_host(weights=host) if host else trained
        offers = [Offer(candidate, stepped, host_only=not updates)]
        if updates and host:  # if both together are refused, neither may hold the other back
            offers += [
                Offer(model.with_host(weights=host), Optimiser(), host_only=True),
                Offer(trained, stepped, flow_only=True),
            ]
        outcome = self._commit(record, offers, non_voters)
        record.improved |= outcome == "accepted" and any(replies[name].host_gain for name in record.taught)
        return outcome

    def _aggregate(
        self,
        model: ModelParameters,
        updates: Mapping[str, Weights],
        replies: Mapping[str, TrainReply],
        optimiser: Optimiser,
    ) -> tuple[ModelParameters, Optimiser]:
        settings = self._settings
        shares = {name: max(1, replies[name].examples) for name in updates}
        if settings.safeguards:
            shares = validation.bounded_shares({name: replies[name] for name in updates})
        weighted = {name: (updates[name], shares[name]) for name in updates}
        if own := self._own.get("flow"):
            weights, stepped = own.aggregate(model.weights, weighted), Optimiser(settings.strategy)
            own.require(validation.invalid_reason(model, weights, settings.safeguards))
        else:
            weights, stepped = aggregate(settings, model.weights, list(weighted.values()), optimiser)
        optimiser = scaffold.after_round(settings, optimiser, model.weights, weighted, stepped)
        return model.with_weights(weights), optimiser

    def _host_weights(
        self, record: RoundRecord, model: ModelParameters, replies: Mapping[str, TrainReply]
    ) -> Weights | None:
        """A user's own strategy, or else the plain mean: a robust one would discard a lone lesson."""
        host, bounded = model.host_in_use, self._settings.safeguards
        updates = {name: reply.host for name, reply in replies.items() if reply.host is not None}
        for name in list(updates):
            self._drop(record, updates, name, validation.invalid_host_reason(host, updates[name], bounded))
        record.taught = list(updates)
        if not updates:
            return None
        alike = {name: (one, 1) for name, one in updates.items()}
        if own := self._own.get("host"):
            mean = own.aggregate(host.weights, alike)
            if len(updates) == 1:
                own.require(validation.invalid_host_reason(host, mean, bounded))
        else:
            mean, _ = aggregate(LearningSettings(), host.weights, list(alike.values()), Optimiser())
        if len(updates) > 1 and validation.invalid_host_reason(host, mean, bounded):
            del record.taught[1:]  # the others train on from this one in the next round
            return updates[record.taught[0]]
        return mean

    def _drop(self, record: RoundRecord, updates: dict[str, Weights], name: str, reason: str) -> None:
        if reason:
            record.dropped[name] = "; ".join(filter(None, (record.dropped.get(name), reason)))
            self._rpc.record_error(name, f"its update was dropped: {record.dropped[name]}")
            del updates[name]

    def _train_request(self, model: ModelParameters, number: int) -> messages.TrainRequest:
        settings = self._settings
        decayed = max(settings.decay ** (number - 1), MIN_DECAY)
        mu = settings.fedprox.proximal_mu if settings.strategy == "fedprox" else 0.0
        mu = self._own["flow"].proximal_mu() if self._own else mu
        seed = (settings.seed * 1_000_003 + model.info.version * 101 + number) % 2**32
        plan = structs.replace(settings.local, learning_rate=settings.local.learning_rate * decayed)
        return messages.TrainRequest(model, plan, mu, seed, settings.whiten, settings.dropout * decayed**2)

    def _valid_updates(
        self, record: RoundRecord, model: ModelParameters, replies: Mapping[str, TrainReply]
    ) -> dict[str, Weights]:
        updates = {name: reply.weights for name, reply in replies.items() if reply.weights is not None}
        drop = partial(self._drop, record, updates)
        for name in list(updates):
            drop(name, validation.invalid_reason(model, updates[name], bounded=self._settings.safeguards))
        for name in list(updates) if self._settings.safeguards else ():
            drop(name, validation.wrong_labels_reason(model, updates[name]))
        if self._settings.safeguards and updates and (outliers := validation.outliers(updates)):
            request = messages.EvaluateRequest(model, tuple(updates[name] for name in outliers))
            evaluators = [name for name in updates if name not in outliers]
            evaluations = self._rpc.ask(request, messages.EvaluateReply, evaluators)
            for index, name in enumerate(outliers):
                drop(name, validation.rejection_reason(index, evaluations.values()))
        return updates

    def _commit(self, record: RoundRecord, offers: Sequence[Offer], non_voters: Collection[str]) -> Outcome:
        """Deploy each in turn, and build on the first that fewer than half of the stations refuse."""
        rpc, taken = self._rpc, False
        for offer in offers:
            source = "host model" if offer.host_only else self._settings.strategy
            if (candidate := self._store.add_candidate(offer.model, source)) is None:
                return "overtaken"
            record.version = version = candidate.info.version
            replies = deploy(rpc, candidate, rpc.reachable(), forced=not self._settings.safeguards)
            if len(replies) < self._settings.quorum:
                return "no quorum"
            record.refusals |= {name: printable(one.refusal) for name, one in replies.items() if one.refusal}
            votes = [one for name, one in replies.items() if not (one.status.pinned or name in non_voters)]
            record_scores(record, votes)
            if not is_refused([one.host_refused if offer.host_only else bool(one.refusal) for one in votes]):
                self._store.accept(version, offer.optimiser)
                record.taught = [] if offer.flow_only else record.taught
                return "accepted"
            taken |= not all(one.refusal for one in replies.values())
            self._store.discard(version)
        self._store.refuse(version, revert=taken)
        catch_up(rpc, self._store, {name: one.status for name, one in replies.items()})
        return "refused"

    def _save(self) -> None:
        write_history(self._state_dir, self._history, self._clock())


def deploy(
    rpc: StationRpc, model: ModelParameters, stations: Sequence[str], *, forced: bool
) -> dict[str, DeployReply]:
    replies = rpc.ask(DeployRequest(model, forced), DeployReply, stations)
    for name, reply in replies.items():
        if reply.refusal and not reply.status.pinned:
            rpc.records[name].refused = model.info.version
            rpc.record_error(name, f"it refused version {model.info.version}: {reply.refusal}")
    return replies


def catch_up(rpc: StationRpc, store: ModelStore, statuses: Mapping[str, StatusReply]) -> None:
    """Send the global model to stations that lack it. Version 0 is the one that they start with."""
    checkpoint = store.checkpoint()
    versions = {
        name: status.version if status.federation == checkpoint.federation else 0
        for name, status in statuses.items()
    }
    if versions and statistics.median_low(versions.values()) > checkpoint.last_version:
        # Most stations are ahead, so the state directory has been replaced by an older copy.
        store.skip_to(min(max(versions.values()), checkpoint.last_version + MAX_VERSION_SKIP))
    version = checkpoint.global_version
    behind = [
        name
        for name, status in statuses.items()
        if checkpoint.is_ahead_of(versions[name], status.has_host)
        and not status.pinned
        and rpc.records[name].refused != version
    ]
    if behind:
        deploy(rpc, store.load(version), behind, forced=checkpoint.entry(version).forced)


def is_refused(refusals: Collection[bool]) -> bool:
    """A tie is a refusal: in a fleet of two, one station must not be able to impose a model on the other."""
    return bool(refusals) and 2 * sum(refusals) >= len(refusals)


def record_scores(record: RoundRecord, votes: Collection[DeployReply]) -> None:
    """Pool the stations' hold-outs, and note whether the round has improved the model."""
    new = Scores.pooled(vote.candidate.scores for vote in votes)
    old = Scores.pooled(vote.previous.scores for vote in votes)
    if new.rows:
        record.accuracy, record.false_alarm_rate = new.accuracy, new.false_alarm_rate
        record.previous_accuracy = old.accuracy
    record.improved = new.accuracy - old.accuracy > MIN_GAIN or any(vote.correcting for vote in votes)
