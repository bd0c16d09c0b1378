"""Keeping what a model knows while it trains on a station's narrow labels.

Generated flows of every class are mixed into training, with the model's own answers as their targets. Only
those that it already gets right are used, so rehearsal keeps what is there, a lucky guess included, and
an untrained model has little to rehearse.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.federation.examples import Rows, copies
from fl5g_shared.federation.snapshot import Snapshot
from fl5g_shared.flows import Flows
from fl5g_shared.learning.augmenting import elsewhere
from fl5g_shared.learning.features import Matrix
from fl5g_shared.learning.specimens import specimens, specimens_of
from fl5g_shared.learning.splitting import DOMINANT_SHARE, vector_ids
from fl5g_shared.vocabulary import BENIGN

PER_CLASS = 500
ORDINARY = 4000  # more of these, as ordinary traffic is far more varied than any attack
SURE = 0.5


def rehearsal(model: Snapshot, size: int, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    """Features and targets: `size` rows for a model that knows every specimen, and fewer for others."""
    flows = Flows.concat([specimens(rng, PER_CLASS), specimens_of("Benign", rng, ORDINARY)])
    rows = Rows.of(Flows.concat([flows, elsewhere(flows, rng)]))
    answers = model.probabilities(rows.x)
    known = np.flatnonzero(answers[np.arange(len(rows.y)), rows.y] > SURE)
    drawn = rng.choice(known, size * len(known) // len(rows.y))
    return rows.x[drawn], answers[drawn]


def unteachable(rows: Rows) -> NDArray[np.bool_]:
    """Marks Benign rows that have the very features of much of an attack class.

    An unanswered SYN is the same record whether a phone or a connect scan sent it. To learn that it is Benign
    is to unlearn the scan; only the incident stage can tell them apart.
    """
    marked: NDArray[np.bool_] = (rows.y == BENIGN) & np.isin(vector_ids(rows.x), _typical_of_attacks())
    return marked


@functools.cache
def _typical_of_attacks() -> NDArray[np.uint64]:
    rows = Rows.of(specimens(np.random.default_rng(0), PER_CLASS))
    vectors = vector_ids(rows.x[rows.y != BENIGN])
    return np.unique(vectors[copies(vectors) > DOMINANT_SHARE * PER_CLASS])
