"""The MLP's shape and its named weights, for code that has no use for TensorFlow."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.errors import ModelError
from fl5g_shared.learning.scaling import Scaling
from fl5g_shared.vocabulary import CLASSES

Weights = dict[str, NDArray[np.float32]]

HIDDEN_UNITS = (150, 100, 75, 50, 25)
LAYERS = (*(f"hidden{number + 1}" for number in range(len(HIDDEN_UNITS))), "output")
_ROWS_AT_ONCE = 4096


def shapes(n_features: int) -> dict[str, tuple[int, ...]]:
    """The name and shape of each array, from input to output."""
    widths = itertools.pairwise((n_features, *HIDDEN_UNITS, len(CLASSES)))
    return {
        f"{layer}.{part}": shape
        for layer, (inputs, units) in zip(LAYERS, widths, strict=True)
        for part, shape in (("kernel", (inputs, units)), ("bias", (units,)))
    }


def initial_weights(n_features: int, seed: int) -> Weights:
    """Glorot-uniform kernels and zero biases, as in Keras."""
    rng = np.random.default_rng(seed)
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes(n_features).items()}
    for layer in LAYERS:
        kernel = weights[f"{layer}.kernel"]
        kernel[:] = rng.uniform(-1, 1, kernel.shape) * np.sqrt(6 / sum(kernel.shape))
    return weights


def check_weights(weights: Weights, n_features: int) -> None:
    if {name: array.shape for name, array in weights.items()} != shapes(n_features):
        raise ModelError(f"the weights are not those of fl5g's MLP on {n_features} features")
    if not all(array.dtype == np.float32 and np.isfinite(array).all() for array in weights.values()):
        raise ModelError("the weights are not all finite 32-bit numbers")


def layer_inputs(weights: Weights, scaling: Scaling, x: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
    """What goes into each of LAYERS for these rows."""
    yield (signal := scaling.apply(x))
    for layer in LAYERS[:-1]:
        yield (signal := np.maximum(signal @ weights[f"{layer}.kernel"] + weights[f"{layer}.bias"], 0))


def predict(weights: Weights, scaling: Scaling, x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each row's class probabilities, for judging weights without making a model file of them."""
    probabilities = np.empty((len(x), len(CLASSES)), np.float32)
    for start in range(0, len(x), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        *_, signal = layer_inputs(weights, scaling, x[rows])
        logits = signal @ weights["output.kernel"] + weights["output.bias"]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities[rows] = odds / odds.sum(axis=1, keepdims=True)
    return probabilities
