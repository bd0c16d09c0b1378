"""Getting models to stations: a round's, on which they vote, and the leading one to those that missed it."""

import statistics
from collections.abc import Collection, Mapping, Sequence

from fl5g_coordinator.learning.fleet import Fleet
from fl5g_coordinator.learning.ledger import RoundRecord
from fl5g_coordinator.learning.model_store import ModelStore
from fl5g_shared.federation.rounds import Deliver, Receipt, Standing
from fl5g_shared.federation.snapshot import Snapshot
from fl5g_shared.learning.scores import Scores

MIN_GAIN = 0.0025  # in hold-out accuracy
MAX_VERSION_LEAP = 10**6


def deliver(fleet: Fleet, model: Snapshot, stations: Sequence[str], *, forced: bool) -> dict[str, Receipt]:
    receipts = fleet.ask(Deliver(model, forced), Receipt, stations)
    for name, receipt in receipts.items():
        if receipt.refusal and not receipt.standing.pinned:
            fleet.records[name].refused = model.info.version
            fleet.blame(name, f"it refused version {model.info.version}: {receipt.refusal}")
    return receipts


def catch_up(fleet: Fleet, store: ModelStore, standings: Mapping[str, Standing]) -> None:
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


def is_refused(votes: Collection[Receipt]) -> bool:
    """A tie is a refusal: in a fleet of two, one station must not be able to impose a model on the other."""
    return bool(votes) and 2 * sum(bool(vote.refusal) for vote in votes) >= len(votes)


def validate(record: RoundRecord, votes: Collection[Receipt]) -> None:
    """Pool the stations' hold-outs, and note whether the round has gained anything."""
    new = Scores.pooled(vote.candidate.scores for vote in votes)
    old = Scores.pooled(vote.previous.scores for vote in votes)
    if new.rows:
        record.accuracy, record.false_alarm_rate = new.accuracy, new.false_alarm_rate
        record.previous_accuracy = old.accuracy
    record.gained = new.accuracy - old.accuracy > MIN_GAIN or any(vote.correcting for vote in votes)
