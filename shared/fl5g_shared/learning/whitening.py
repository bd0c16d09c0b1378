"""Coordinates in which each layer's inputs are uncorrelated, so that all changes to it cost much the same.

Flow features move together. Plain descent mends a mistake by shifting a whole boundary, which undoes what
other stations have taught, where turning it a little would have suited them all.
"""

import numpy as np

from fl5g_shared.learning.features import Matrix
from fl5g_shared.learning.scaling import Scaling
from fl5g_shared.learning.weights import Weights, layer_inputs

SAMPLE_ROWS = 4096
STRENGTH = 0.35  # 0.5 would whiten fully
DAMPING = 0.1  # of the mean variance: directions that the rows hardly use are not blown up


def whiteners(weights: Weights, scaling: Scaling, x: Matrix) -> list[Matrix]:
    """For each layer, a negative power of its inputs' second moments, with a 1 for the bias."""
    matrices = []
    for inputs in layer_inputs(weights, scaling, x[:: 1 + len(x) // SAMPLE_ROWS]):
        rows = np.column_stack([inputs, np.ones(len(inputs))])
        variances, axes = np.linalg.eigh(rows.T @ rows)
        gains = (variances / variances.mean() + DAMPING) ** -STRENGTH
        matrices.append(((axes * gains) @ axes.T).astype(np.float32))
    return matrices
