"""A station's labelled flows as features, split into training rows and a hold-out."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows import Flows
from fl5g_shared.learning.features import Matrix, features
from fl5g_shared.learning.splitting import hold_out, vector_ids

MAX_HELD_COPIES = 9


class Rows(NamedTuple):
    x: Matrix
    y: NDArray[np.int8]

    @classmethod
    def of(cls, flows: Flows) -> Self:
        return cls(features(flows), flows.label)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts]))

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return type(self)(self.x[rows], self.y[rows])


class Examples(NamedTuple):
    training: Rows
    held_out: Rows

    @classmethod
    def of(cls, flows: Flows) -> Self:
        """Split labelled flows.

        A much repeated vector is always trained on. It may be all there is of a false alarm that an operator
        has marked, and in the hold-out it would never be learnt.
        """
        rows = Rows.of(flows)
        held = hold_out(*rows) & (copies(vector_ids(rows.x)) <= MAX_HELD_COPIES)
        return cls(rows.take(~held), rows.take(held))


def copies(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """For each key, how often it occurs."""
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return sizes[group]
