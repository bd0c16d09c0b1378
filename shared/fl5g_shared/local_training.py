"""One station's training in one round: which rows it draws, and from those, new weights."""

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.examples import Rows, copies
from fl5g_shared.features import Matrix
from fl5g_shared.rehearsal import rehearsal
from fl5g_shared.snapshot import Snapshot
from fl5g_shared.splitting import vector_ids
from fl5g_shared.training_plan import TrainingPlan
from fl5g_shared.vocabulary import BENIGN, CLASSES
from fl5g_shared.weights import Weights

FULL_SHARE_ROWS = 30  # a group with fewer rows gets less than its share, so one wrong label cannot dominate
LACKING_SHARE = 0.8  # of the rows that would go to a class that the station lacks, rehearsal gets this much


def train(model: Snapshot, rows: Rows, plan: TrainingPlan, *, seed: int, proximal_mu: float = 0) -> Weights:
    """Take the plan's steps, however many rows there are, so that a round's cost is known in advance."""
    from fl5g_shared.network import fit

    x, targets = _draw(model, rows, plan, np.random.default_rng(seed))
    return fit(
        model.weights,
        model.scaling,
        x,
        targets,
        epochs=1,
        seed=seed,
        anneal=True,
        batch_size=plan.batch_size,
        learning_rate=plan.learning_rate,
        proximal=proximal_mu,
    )


def _draw(model: Snapshot, rows: Rows, plan: TrainingPlan, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    """A round's rows and their target probabilities: rehearsal, then mistakes, then all classes evenly."""
    total = plan.steps * plan.batch_size
    odds = 1 / np.maximum(np.bincount(rows.y), FULL_SHARE_ROWS)[rows.y]
    parts = []
    if plan.rehearsal:
        lacking = 1 - odds.sum() / len(CLASSES)
        share = plan.rehearsal + LACKING_SHARE * lacking * (1 - plan.rehearsal - plan.emphasis)
        parts.append(rehearsal(model, int(total * share), rng))
    if plan.emphasis:
        wrong = misjudged(model, rows)
        size = int(total * plan.emphasis * min(1, len(wrong) / FULL_SHARE_ROWS))
        parts.append(_with_targets(rows.take(rng.choice(wrong, size))))
    size = total - sum(len(x) for x, _ in parts)
    parts.append(_with_targets(rows.take(rng.choice(len(odds), size, p=odds / odds.sum()))))
    x, targets = map(np.concatenate, zip(*parts, strict=True))
    return x, targets


def _with_targets(rows: Rows) -> tuple[Matrix, Matrix]:
    return rows.x, np.eye(len(CLASSES), dtype=np.float32)[rows.y]


def misjudged(model: Snapshot, rows: Rows) -> NDArray[np.intp]:
    """The false alarms and missed attacks among the rows.

    A row is left out if most rows with the very same features have another label: no model can get it right
    without getting those wrong.
    """
    wrong = (model.classes(rows.x) == BENIGN) != (rows.y == BENIGN)
    vectors = vector_ids(rows.x)
    in_majority = 2 * copies(vectors + rows.y.astype(np.uint64)) > copies(vectors)
    return np.flatnonzero(wrong & in_majority)
