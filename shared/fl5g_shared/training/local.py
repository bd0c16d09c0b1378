"""One station's training in one round: which rows it draws, and from those, new weights."""

import functools

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.federation.messages import TrainRequest
from fl5g_shared.federation.plan import TrainingPlan
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.weights import Weights
from fl5g_shared.training.augment import augment
from fl5g_shared.training.dataset import DOMINANT_SHARE, Examples, copies, vector_ids
from fl5g_shared.training.synthetic import synthetic_class, synthetic_flows

FULL_SHARE_ROWS = 30  # a group with fewer rows gets less than its share, so one wrong label cannot dominate
MAX_EXAMINED = 200_000  # of more rows than this, an even sample is searched for mistakes
SETTLED = 0.9  # a correction that is only just learnt would not carry over to like flows
DOUBT_KEPT = 0.9
MAX_DOUBT = 0.4  # under a half, so that the label always wins
LACKING_SHARE = 0.8  # of the rows that would go to a class that the station lacks, rehearsal gets this much


def train(order: TrainRequest, rows: Examples) -> Weights:
    """Take the plan's steps, however many rows there are, so that a round's cost is known in advance."""
    from fl5g_shared.training.network import fit

    model, plan, rng = order.model, order.plan, np.random.default_rng(order.seed)
    x, targets = _draw(model, rows, plan, rng)
    if order.dropout:
        dropped = rng.random(x.shape, np.float32) < order.dropout
        np.copyto(x, np.array(model.scaling.mean, np.float32), where=dropped)
    return fit(
        model.weights,
        model.scaling,
        x,
        targets,
        epochs=1,
        seed=order.seed,
        anneal=True,
        batch_size=plan.batch_size,
        learning_rate=plan.learning_rate,
        proximal=order.proximal_mu,
        whiten=order.whiten,
        shift=order.shift,
    )


def _draw(
    model: ModelParameters, rows: Examples, plan: TrainingPlan, rng: np.random.Generator
) -> tuple[Matrix, Matrix]:
    """A round's rows and their target probabilities: rehearsal, then mistakes, then all classes evenly."""
    total = plan.steps * plan.batch_size
    counts = np.bincount(rows.y, minlength=len(CLASSES))
    odds = 1 / np.maximum(counts, FULL_SHARE_ROWS)[rows.y]
    lacking = 1 - odds.sum() / len(CLASSES)
    share = plan.rehearsal + LACKING_SHARE * lacking * (1 - plan.rehearsal - plan.emphasis)
    rehearsed = [rehearsal(model, int(total * share), rng)] if plan.rehearsal else []
    wrong = misclassified(model, rows) if plan.emphasis else np.empty(0, np.intp)
    emphasised = rng.choice(wrong, int(total * plan.emphasis * min(1, len(wrong) / FULL_SHARE_ROWS)))
    rest = total - len(emphasised) - sum(len(x) for x, _ in rehearsed)
    own = rows.take(np.concatenate([emphasised, rng.choice(len(odds), rest, p=odds / odds.sum())]))
    targets = _targets(model, own, unseen=counts == 0 if plan.rehearsal else np.zeros_like(counts, np.bool_))
    x, targets = map(np.concatenate, zip((own.x, targets), *rehearsed, strict=True))
    return x, targets


def _targets(model: ModelParameters, rows: Examples, unseen: NDArray[np.bool_]) -> Matrix:
    """Each row's label, but for part of the doubt that the model has between attacks.

    A station that has seen only one of two like attacks would otherwise claim the ground between them, and
    undo in every round what the station that has seen both has taught.
    """
    targets = np.eye(len(CLASSES), dtype=np.float32)[rows.y]
    unseen_attacks = unseen & (np.arange(len(CLASSES)) != BENIGN)
    if unseen_attacks.any():
        attacks = rows.y != BENIGN
        doubt = DOUBT_KEPT * model.probabilities(rows.x[attacks]) * unseen_attacks
        doubt /= np.maximum(doubt.sum(axis=1, keepdims=True) / MAX_DOUBT, 1)
        targets[attacks] = targets[attacks] * (1 - doubt.sum(axis=1, keepdims=True)) + doubt
    return targets


def misclassified(model: ModelParameters, rows: Examples) -> NDArray[np.intp]:
    """The false alarms and missed attacks among the rows, and those that are nearly so.

    A row is left out if most rows with the very same features have another label: no model can get it right
    without getting those wrong.
    """
    stride = len(rows.y) // MAX_EXAMINED + 1
    rows = Examples(rows.x[::stride], rows.y[::stride])
    benign = model.probabilities(rows.x)[:, BENIGN]
    wrong = np.where(rows.y == BENIGN, benign, 1 - benign) < SETTLED
    vectors = vector_ids(rows.x)
    in_majority = 2 * copies(vectors + rows.y.astype(np.uint64)) > copies(vectors)
    return stride * np.flatnonzero(wrong & in_majority)


# MERGED fl5g_shared.federation.rehearsal:
# Keeping what a model knows while it trains on a station's narrow labels.
#
# Generated flows of every class are mixed into training, with the model's own answers as their targets. Only
# those that it already gets right are used, so rehearsal keeps what is there, a lucky guess included, and
# an untrained model has little to rehearse.
#


PER_CLASS = 500
ORDINARY = 4000  # more of these, as ordinary traffic is far more varied than any attack
SURE = 0.5


def rehearsal(model: ModelParameters, size: int, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    """Features and targets: `size` rows for a model that knows every specimen, and fewer for others."""
    flows = Flows.concat([synthetic_flows(rng, PER_CLASS), synthetic_class("Benign", rng, ORDINARY)])
    rows = Examples.of(Flows.concat([flows, augment(flows, rng)]))
    answers = model.probabilities(rows.x)
    known = np.flatnonzero(answers[np.arange(len(rows.y)), rows.y] > SURE)
    drawn = rng.choice(known, size * len(known) // len(rows.y))
    return rows.x[drawn], answers[drawn]


def ambiguous(rows: Examples) -> NDArray[np.bool_]:
    """Marks Benign rows that have the very features of much of an attack class.

    An unanswered SYN is the same record whether a phone or a connect scan sent it. To learn that it is Benign
    is to unlearn the scan; only the incident stage can tell them apart.
    """
    marked: NDArray[np.bool_] = (rows.y == BENIGN) & np.isin(vector_ids(rows.x), _typical_of_attacks())
    return marked


@functools.cache
def _typical_of_attacks() -> NDArray[np.uint64]:
    rows = Examples.of(synthetic_flows(np.random.default_rng(0), PER_CLASS))
    vectors = vector_ids(rows.x[rows.y != BENIGN])
    return np.unique(vectors[copies(vectors) > DOMINANT_SHARE * PER_CLASS])
