"""The MLP in NumPy, for code that has no use for TensorFlow: its input scaling, shape and weights."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from fl5g_shared.errors import ModelError
from fl5g_shared.flows.schema import CLASSES

Weights = dict[str, NDArray[np.float32]]

UNITS = (150, 100, 75, 50, 25, len(CLASSES))  # of the flow model's layers
MAX_WEIGHT = 1000  # trained weights are below 10, and larger ones than this could overflow
_ROWS_AT_ONCE = 4096
CONSTANT = 1e-6  # a spread below this share of the mean is rounding error


class Moments(NamedTuple):
    """Each column's count of values that are not blank, sum and sum of squares. Stations share only these."""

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


def layers(count: int) -> tuple[str, ...]:
    return *(f"hidden{number}" for number in range(1, count)), "output"


def units_of(weights: Weights) -> tuple[int, ...]:
    return tuple(len(weights[f"{layer}.bias"]) for layer in layers(len(weights) // 2))


def shapes(n_features: int, sizes: Sequence[int] = UNITS) -> dict[str, tuple[int, ...]]:
    """The name and shape of each array, from input to output."""
    widths = itertools.pairwise((n_features, *sizes))
    return {
        f"{layer}.{part}": shape
        for layer, (inputs, units) in zip(layers(len(sizes)), widths, strict=True)
        for part, shape in (("kernel", (inputs, units)), ("bias", (units,)))
    }


def initial_weights(n_features: int, seed: int, units: Sequence[int] = UNITS) -> Weights:
    """Glorot-uniform kernels and zero biases, as in Keras."""
    rng = np.random.default_rng(seed)
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes(n_features, units).items()}
    for layer in layers(len(units)):
        kernel = weights[f"{layer}.kernel"]
        kernel[:] = rng.uniform(-1, 1, kernel.shape) * np.sqrt(6 / sum(kernel.shape))
    return weights


def check_weights(weights: Weights, n_features: int, units: Sequence[int] = UNITS) -> None:
    if {name: array.shape for name, array in weights.items()} != shapes(n_features, units):
        raise ModelError(f"the weights are not those of fl5g's MLP on {n_features} features")
    if not all(array.dtype == np.float32 and np.isfinite(array).all() for array in weights.values()):
        raise ModelError("the weights are not all finite 32-bit numbers")


def layer_inputs(weights: Weights, scaling: Scaling, x: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
    """What goes into each layer for these rows."""
    yield (signal := scaling.apply(x))
    for layer in layers(len(weights) // 2)[:-1]:
        yield (signal := np.maximum(signal @ weights[f"{layer}.kernel"] + weights[f"{layer}.bias"], 0))


def predict(weights: Weights, scaling: Scaling, x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each row's class probabilities, without making a model file."""
    probabilities = np.empty((len(x), len(weights["output.bias"])), np.float32)
    for start in range(0, len(x), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        *_, signal = layer_inputs(weights, scaling, x[rows])
        logits = signal @ weights["output.kernel"] + weights["output.bias"]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities[rows] = odds / odds.sum(axis=1, keepdims=True)
    return probabilities
