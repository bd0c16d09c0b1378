"""One station's training in one round: which rows it draws, and from those, new weights."""

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.examples import Rows, copies
from fl5g_shared.rehearsal import rehearsal
from fl5g_shared.snapshot import Snapshot
from fl5g_shared.splitting import vector_ids
from fl5g_shared.training_plan import TrainingPlan
from fl5g_shared.vocabulary import BENIGN, CLASSES
from fl5g_shared.weights import Weights

FULL_SHARE_ROWS = 30  # a group with fewer rows gets less than its share, so one wrong label cannot dominate


def train(model: Snapshot, rows: Rows, plan: TrainingPlan, *, seed: int, proximal_mu: float = 0) -> Weights:
    """Take the plan's steps, however many rows there are, so that a round's cost is known in advance."""
    from fl5g_shared.network import fit

    rng = np.random.default_rng(seed)
    total = plan.steps * plan.batch_size
    wrong = misjudged(model, rows) if plan.emphasis else np.empty(0, np.intp)
    emphasised = rng.choice(wrong, int(total * plan.emphasis * min(1, len(wrong) / FULL_SHARE_ROWS)))
    old_x, old_targets = rehearsal(model, rows.take(wrong), int(total * plan.rehearsal), rng)
    balanced = _draw_by_class(rows.y, total - len(emphasised) - len(old_x), rng)
    new = rows.take(np.concatenate([balanced, emphasised]))
    return fit(
        model.weights,
        model.scaling,
        np.concatenate([new.x, old_x]),
        np.concatenate([np.eye(len(CLASSES), dtype=np.float32)[new.y], old_targets]),
        epochs=1,
        seed=seed,
        batch_size=plan.batch_size,
        learning_rate=plan.learning_rate,
        anneal=True,
        proximal=proximal_mu,
    )


def misjudged(model: Snapshot, rows: Rows) -> NDArray[np.intp]:
    """The false alarms and missed attacks among the rows.

    A row is left out if most rows with the very same features have another label: no model can get it right
    without getting those wrong.
    """
    wrong = (model.probabilities(rows.x).argmax(axis=1) == BENIGN) != (rows.y == BENIGN)
    vectors = vector_ids(rows.x)
    in_majority = 2 * copies(vectors + rows.y.astype(np.uint64)) > copies(vectors)
    return np.flatnonzero(wrong & in_majority)


def _draw_by_class(labels: NDArray[np.int8], size: int, rng: np.random.Generator) -> NDArray[np.intp]:
    odds = 1 / np.maximum(np.bincount(labels), FULL_SHARE_ROWS)[labels]
    return rng.choice(len(labels), size, p=odds / odds.sum())
