"""Standard scaling, worked out from sums and counts so that stations need not share rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

CONSTANT = 1e-6  # a spread below this share of the mean is rounding error


class Moments(NamedTuple):
    """For each column: how many values are not blank, their sum, and the sum of their squares."""

    counts: NDArray[np.int64]
    sums: NDArray[np.float64]
    squares: NDArray[np.float64]

    @classmethod
    def of(cls, x: NDArray[Any]) -> Self:
        known = ~np.isnan(x)
        values = np.where(known, x, 0)
        squares = np.einsum("ij,ij->j", values, values, dtype=np.float64)
        return cls(known.sum(axis=0), values.sum(axis=0, dtype=np.float64), squares)


class Scaling(msgspec.Struct, frozen=True):
    mean: tuple[float, ...]
    scale: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.scale) or not np.isfinite([self.mean, self.scale]).all():
            raise ValueError("a scaling needs a finite mean and scale for each feature")
        if min(self.scale, default=0) <= 0:
            raise ValueError("scales must be above 0")

    @classmethod
    def pooled(cls, stations: Sequence[Moments], least_scale: float = 0) -> Self:
        """The scaling of all the stations' rows together. A constant or blank column keeps its units."""
        counts, sums, squares = np.sum(stations, axis=0)
        mean = sums / np.maximum(counts, 1)
        spread = np.sqrt(np.maximum(squares / np.maximum(counts, 1) - mean**2, 0))
        scale = np.where(spread > CONSTANT * np.abs(mean), np.maximum(spread, least_scale), 1)
        return cls(tuple(mean.tolist()), tuple(scale.tolist()))

    def apply(self, x: Any) -> Any:
        """Scale rows, be they an array or the tensor from which a model's graph is traced."""
        return (x - np.array(self.mean, np.float32)) * (1 / np.array(self.scale)).astype(np.float32)
