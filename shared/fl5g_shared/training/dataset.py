"""A station's labelled flows as features, split into training rows and a hold-out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.model.features import Matrix, features

MAX_HELD_COPIES = 9
DOMINANT_SHARE = 0.1


class Examples(NamedTuple):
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


class Dataset(NamedTuple):
    training: Examples
    held_out: Examples

    @classmethod
    def of(cls, flows: Flows) -> Self:
        """Split labelled flows.

        A much repeated vector is always trained on. It may be all there is of a false alarm that an operator
        has marked, and in the hold-out it would never be learnt.
        """
        rows = Examples.of(flows)
        held = hold_out(*rows) & (copies(vector_ids(rows.x)) <= MAX_HELD_COPIES)
        return cls(rows.take(~held), rows.take(held))


def copies(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """For each key, how often it occurs."""
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return sizes[group]


def hold_out(x: Matrix, y: NDArray[Any], share: float = 0.2) -> NDArray[np.bool_]:
    """Mark about `share` of each class's distinct vectors, with all their copies.

    A vector's hash decides, so it stays on its side as rows come and go. The exception is a vector that makes
    up over a tenth of some class, which cannot be learnt without it: that one is always trained on. So are
    all the rows of a class that has fewer than ten.
    """
    ids = vector_ids(x)
    held: NDArray[np.bool_] = _mix(ids) / 2.0**64 < share
    for label in np.unique(y):
        vectors, copies = np.unique(ids[y == label], return_counts=True)
        held &= ~np.isin(ids, vectors[copies > DOMINANT_SHARE * copies.sum()])
    return held


def vector_ids(x: Matrix) -> NDArray[np.uint64]:
    """A 64-bit hash of each row, the same for equal rows."""
    ids = np.ones(len(x), np.uint64)
    for column in x.T:
        ids = _mix(ids + (column.astype(np.float32) + np.float32(0)).view(np.uint32))  # -0 + 0 is 0
    return ids


def _mix(values: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[np.uint64] = values ^ (values >> 31)
    return mixed
