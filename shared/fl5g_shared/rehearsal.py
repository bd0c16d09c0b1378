"""Keeping what a model knows while it trains on a station's narrow labels."""

import numpy as np

from fl5g_shared.examples import Rows
from fl5g_shared.features import Matrix
from fl5g_shared.snapshot import Snapshot
from fl5g_shared.specimens import specimens
from fl5g_shared.vocabulary import CLASSES

PER_CLASS = 500
SURE = 0.5


def rehearsal(
    model: Snapshot, corrections: Rows, size: int, rng: np.random.Generator
) -> tuple[Matrix, Matrix]:
    nothing = corrections.x[:0], np.empty((0, len(CLASSES)), np.float32)
    if not size:
        return nothing
    rows = Rows.of(specimens(rng, PER_CLASS))
    answers = model.probabilities(rows.x)
    known = np.flatnonzero(answers[np.arange(len(rows.y)), rows.y] > SURE)
    drawn = rng.choice(known, size * len(known) // len(rows.y))
    return rows.x[drawn], answers[drawn]
