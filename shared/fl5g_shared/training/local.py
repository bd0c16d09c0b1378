"""A station's training in one round: which rows it draws, and the weights that it gets from them."""

import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.federation.messages import TrainRequest
from fl5g_shared.federation.plan import TrainingPlan
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES, Missing
from fl5g_shared.model.features import Matrix, features
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.weights import Weights
from fl5g_shared.training.augment import augment
from fl5g_shared.training.dataset import DOMINANT_SHARE, Examples, copies, vector_ids
from fl5g_shared.training.hiding import hide, hide_some
from fl5g_shared.training.synthetic import synthetic_class, synthetic_flows

FULL_SHARE_ROWS = 30  # a group with fewer rows gets less than its share, so one wrong label cannot dominate
MAX_EXAMINED = 200_000  # of more rows than this, an even sample is searched for mistakes
MIN_PROBABILITY = 0.9  # a row under this counts as wrong, as a narrow margin does not generalise
SOFT_SHARE = 0.9  # of the model's probability for attacks that the station has no labels of
MAX_SOFT = 0.4  # under a half, so that the label always wins
LACKING_SHARE = 0.8  # of the rows that would go to a class that the station lacks, rehearsal gets this much
REHEARSAL_PER_CLASS = 500
REHEARSAL_BENIGN = 4000  # more of these, as benign traffic is far more varied than any attack
REHEARSAL_HIDDEN = 0.25  # the share with groups of columns hidden


def train(request: TrainRequest, rows: Examples) -> Weights:
    """Take the plan's steps, however many rows there are, so that a round's cost is known in advance."""
    from fl5g_shared.training.network import fit

    model, plan, rng = request.model, request.plan, np.random.default_rng(request.seed)
    x, targets = _draw(model, rows, plan, rng)
    if request.dropout:
        dropped = rng.random(x.shape, np.float32) < request.dropout
        np.copyto(x, np.array(model.scaling.mean, np.float32), where=dropped)
    return fit(
        model.weights,
        model.scaling,
        x,
        targets,
        epochs=1,
        seed=request.seed,
        anneal=True,
        batch_size=plan.batch_size,
        learning_rate=plan.learning_rate,
        proximal=request.proximal_mu,
        whiten=request.whiten,
        shift=request.shift,
    )


def _draw(
    model: ModelParameters, rows: Examples, plan: TrainingPlan, rng: np.random.Generator
) -> tuple[Matrix, Matrix]:
    """A round's rows and their target probabilities: rehearsal, hard examples, and all classes evenly."""
    total = plan.steps * plan.batch_size
    counts = np.bincount(rows.y, minlength=len(CLASSES))
    odds = 1 / np.maximum(counts, FULL_SHARE_ROWS)[rows.y]
    lacking = 1 - odds.sum() / len(CLASSES)
    share = plan.rehearsal + LACKING_SHARE * lacking * (1 - plan.rehearsal - plan.emphasis)
    rehearsed = [rehearsal(model, int(total * share), rng)] if plan.rehearsal else []
    wrong = misclassified(model, rows) if plan.emphasis else np.empty(0, np.intp)
    hard = rng.choice(wrong, int(total * plan.emphasis * min(1, len(wrong) / FULL_SHARE_ROWS)))
    rest = total - len(hard) - sum(len(x) for x, _ in rehearsed)
    own = rows.take(np.concatenate([hard, rng.choice(len(odds), rest, p=odds / odds.sum())]))
    targets = _soft_labels(
        model, own, unseen=counts == 0 if plan.rehearsal else np.zeros_like(counts, np.bool_)
    )
    x, targets = map(np.concatenate, zip((own.x, targets), *rehearsed, strict=True))
    return x, targets


def _soft_labels(model: ModelParameters, rows: Examples, unseen: NDArray[np.bool_]) -> Matrix:
    """Each row's label, with part of the model's probability for attacks that the station has not seen.

    With hard labels, a station that has seen only one of two similar attacks would learn to call both by that
    name, and undo in every round the training of a station that has seen both.
    """
    targets = np.eye(len(CLASSES), dtype=np.float32)[rows.y]
    unseen_attacks = unseen & (np.arange(len(CLASSES)) != BENIGN)
    if unseen_attacks.any():
        attacks = rows.y != BENIGN
        soft = SOFT_SHARE * model.probabilities(rows.x[attacks]) * unseen_attacks
        soft /= np.maximum(soft.sum(axis=1, keepdims=True) / MAX_SOFT, 1)
        targets[attacks] = targets[attacks] * (1 - soft.sum(axis=1, keepdims=True)) + soft
    return targets


def misclassified(model: ModelParameters, rows: Examples) -> NDArray[np.intp]:
    """The false alarms and missed attacks among the rows, and those that are nearly so.

    A row is left out if most rows with the very same features have another label: no model can get it right
    without getting those wrong.
    """
    stride = len(rows.y) // MAX_EXAMINED + 1
    rows = Examples(rows.x[::stride], rows.y[::stride])
    benign = model.probabilities(rows.x)[:, BENIGN]
    wrong = np.where(rows.y == BENIGN, benign, 1 - benign) < MIN_PROBABILITY
    vectors = vector_ids(rows.x)
    in_majority = 2 * copies(vectors + rows.y.astype(np.uint64)) > copies(vectors)
    return stride * np.flatnonzero(wrong & in_majority)


def rehearsal(model: ModelParameters, size: int, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    """Up to `size` synthetic rows, with the model's own answers as targets, so that it forgets no class.

    Nor does it forget records with fewer columns. Only rows that it already gets right are used, so an
    untrained model gets few and is not held back.
    """
    flows = Flows.concat(
        [synthetic_flows(rng, REHEARSAL_PER_CLASS), synthetic_class("Benign", rng, REHEARSAL_BENIGN)]
    )
    flows = Flows.concat([flows, augment(flows, rng)])
    rows = Examples.of(hide_some(flows, REHEARSAL_HIDDEN, rng) if model.info.takes_partial else flows)
    answers = model.probabilities(rows.x)
    known = np.flatnonzero(answers[np.arange(len(rows.y)), rows.y] > 0.5)
    drawn = rng.choice(known, size * len(known) // len(rows.y))
    return rows.x[drawn], answers[drawn]


def ambiguous(rows: Examples) -> NDArray[np.bool_]:
    """Marks Benign rows that have the very features of much of an attack class.

    An unanswered SYN is the same record whether a phone or a connect scan sent it. To learn that it is Benign
    is to unlearn the scan; only the traffic pattern tells them apart.
    """
    marked: NDArray[np.bool_] = (rows.y == BENIGN) & np.isin(vector_ids(rows.x), _typical_of_attacks())
    return marked


@functools.cache
def _typical_of_attacks() -> NDArray[np.uint64]:
    flows = synthetic_flows(np.random.default_rng(0), REHEARSAL_PER_CLASS)
    attacks, typical = flows.take(flows.label != BENIGN), []
    for groups, flags in itertools.product(range(Missing.DURATION), (False, True)):
        vectors = vector_ids(features(hide(attacks, groups, flags)))
        typical.append(vectors[copies(vectors) > DOMINANT_SHARE * REHEARSAL_PER_CLASS])
    return np.unique(np.concatenate(typical))
