"""Which updates go into a round's model, and with what weight.

An update that is unlike the others may be poisoned, or may come from the one station that has seen something
new. Distance cannot tell those apart, so it only marks an outlier. The other stations' hold-outs decide.
"""

import math
import statistics
from collections.abc import Collection, Mapping

import numpy as np

from fl5g_shared.errors import ModelError
from fl5g_shared.federation.messages import MAX_EVALUATED, EvaluateReply, TrainReply
from fl5g_shared.model.host import HostParameters
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.scores import Scores
from fl5g_shared.model.weights import Weights
from fl5g_shared.training import teaching
from fl5g_shared.training.validation import below_best, binary_recall

MAX_STEP = 2  # times the norm of the model's own weights
MAX_WEIGHT_RATIO = 3
OUTLIER_RATIO = 1.5  # times the usual distance from the median update
MAX_ACCURACY_DROP = 0.25  # in balanced accuracy; past this, a station votes against the update
MIN_HOLD_OUT_ROWS = 20
MAX_RECALL_DROP = 0.5  # in any one class, counting only Benign against attack
MIN_CLASS_ROWS = 10
MIN_VOTES_AGAINST = 2


def invalid_reason(model: ModelParameters, weights: Weights, bounded: bool) -> str:
    """Why these weights cannot be an update to the model, or "" if they can."""
    try:
        model.with_weights(weights).check(like=model.info)
    except ModelError as error:
        return str(error)
    return _oversized(model.weights, weights) if bounded else ""


def invalid_host_reason(model: HostParameters, weights: Weights, bounded: bool) -> str:
    """The same for the host model, whose updates also take the test that stations give a candidate."""
    updated = HostParameters(weights, model.classes)
    try:
        updated.check()
    except ModelError as error:
        return str(error)
    return _oversized(model.weights, weights) or teaching.rejection_reason(updated) if bounded else ""


def _oversized(before: Weights, after: Weights) -> str:
    step = _distance(after, before) / norm(before)
    if step > MAX_STEP:
        return (
            f"the change in weights is too large ({step:.1f} times the model's norm; the limit is "
            f"{MAX_STEP}). Check this station's labels"
        )
    return ""


def wrong_labels_reason(model: ModelParameters, weights: Weights) -> str:
    """The test that stations give a candidate. An average would hide the harm, and whose labels did it."""
    try:
        loss = below_best(model.with_weights(weights), model.info.best_recall)
    except ModelError as error:
        return str(error)
    return loss and f"trained on this station's flow labels, the model {loss}. Withdraw the wrong labels"


def bounded_shares(updates: Mapping[str, TrainReply]) -> dict[str, int]:
    """Each update's weight in the average: from the median example count to MAX_WEIGHT_RATIO times that.

    A station with false alarms or misses to correct gets the most, however few its flows are.
    """
    least = max(1, statistics.median_low(update.examples for update in updates.values()))
    most = MAX_WEIGHT_RATIO * least
    return {
        name: most if update.corrections else min(max(update.examples, least), most)
        for name, update in updates.items()
    }


def outliers(updates: Mapping[str, Weights]) -> list[str]:
    """The stations whose updates stand out, the furthest first. Of two updates, neither does."""
    arrays = next(iter(updates.values()))
    centre = {name: np.median([update[name] for update in updates.values()], axis=0) for name in arrays}
    distances = {station: _distance(update, centre) for station, update in updates.items()}
    limit = OUTLIER_RATIO * statistics.median(distances.values())
    furthest = sorted(distances, key=distances.__getitem__, reverse=True)[:MAX_EVALUATED]
    return [station for station in furthest if distances[station] > limit]


def rejection_reason(index: int, evaluations: Collection[EvaluateReply]) -> str:
    """Why most stations with a hold-out vote against the update at this index of the request, or ""."""
    votes = [
        _is_worse(reply.updates[index].scores, reply.model.scores)
        for reply in evaluations
        if index < len(reply.updates) and reply.model.scores.rows >= MIN_HOLD_OUT_ROWS
    ]
    if sum(votes) >= MIN_VOTES_AGAINST and 2 * sum(votes) > len(votes):
        return f"it contradicts the labels of {sum(votes)} of {len(votes)} other stations"
    return ""


def _is_worse(update: Scores, model: Scores) -> bool:
    """It gets much wrong that the model got right, or moves most of a class between Benign and attack."""
    rows = model.confusion.sum(axis=1)
    recall_drop = (binary_recall(model) - binary_recall(update))[rows >= MIN_CLASS_ROWS]
    accuracy_drop = model.balanced_accuracy - update.balanced_accuracy
    return accuracy_drop > MAX_ACCURACY_DROP or bool((recall_drop > MAX_RECALL_DROP).any())


def norm(weights: Weights) -> float:
    return math.hypot(*(float(np.linalg.norm(array)) for array in weights.values())) or 1.0


def _distance(one: Weights, other: Weights) -> float:
    return math.hypot(*(float(np.linalg.norm(one[name] - other[name])) for name in one))
