"""The Keras MLP and its training.

TensorFlow is held to one thread: the matrices are too small to gain from more, and on one a seed always gives
the same weights.
"""

import functools
import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# TensorFlow reads these when it is imported.
os.environ.update(KERAS_BACKEND="tensorflow", TF_ENABLE_ONEDNN_OPTS="0", CUDA_VISIBLE_DEVICES="")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from fl5g_shared.model.features import Matrix
from fl5g_shared.model.weights import (
    Scaling,
    Weights,
    check_weights,
    layer_inputs,
    layers,
    shapes,
    units_of,
)

__all__ = ["keras", "tf"]

tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
logging.getLogger("tensorflow").setLevel(logging.ERROR)

ROWS_PER_CALL = 1 << 16  # bounds the copies made of a large training set, and the wait after Ctrl-C
KERAS_EPSILON = 1e-7
WHITENED_EPSILON = 1e-3  # a station with little to correct has smaller gradients, and takes small steps
WHITENING_ROWS = 4096
WHITENING_POWER = 0.35  # 0.5 would whiten fully
WHITENING_DAMPING = 0.1  # of the mean variance: directions that the rows hardly use are not amplified
_BETAS = {"beta1": 0.9, "beta2": 0.999}
_in_use = threading.Lock()


def fit(
    weights: Weights,
    scaling: Scaling,
    x: Matrix,
    y: NDArray[Any],
    *,
    epochs: int,
    seed: int,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    anneal: bool = False,
    proximal: float = 0.0,
    whiten: bool = False,
    shift: Weights | None = None,
) -> Weights:
    """Train from the given weights with a fresh Adam optimiser, and return the new ones.

    `y` is a class for each row, or a row of class probabilities. `anneal` takes the rate to 0 on a cosine.
    `proximal` is FedProx's mu: the loss gains mu/2 times the squared distance from the given weights.
    `whiten` preconditions Adam with `whiteners`. `shift` is SCAFFOLD's correction: a part of it is added to
    the weights at each step, in proportion to the rate.
    """
    rng = np.random.default_rng(seed)
    one_hot = np.eye(len(weights["output.bias"]), dtype=np.float32)
    steps, done = epochs * math.ceil(len(x) / batch_size), 0
    schedule = (1 + np.cos(np.pi * np.arange(steps) / steps * anneal)) / 2
    rates = np.column_stack([learning_rate * schedule, schedule / schedule.sum()]).astype(np.float32)
    epsilon = WHITENED_EPSILON if whiten else KERAS_EPSILON
    with network_with(weights, x.shape[1]) as network:
        network.begin(whiteners(weights, scaling, x) if whiten and steps else None, shift)
        for rows in _shuffled(len(x), epochs, batch_size, rng):
            count = math.ceil(len(rows) / batch_size)
            targets = one_hot[y[rows]] if y.ndim == 1 else y[rows].astype(np.float32)
            batches = (scaling.apply(x[rows]), targets, batch_size)
            network.descend(*batches, rates[done : done + count], float(done), float(proximal), epsilon)
            done += count
        return dict(zip(shapes(x.shape[1], units_of(weights)), network.logits.get_weights(), strict=True))


def _shuffled(size: int, epochs: int, batch_size: int, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
    stride = batch_size * math.ceil(ROWS_PER_CALL / batch_size)
    for _ in range(epochs):
        order = rng.permutation(size)
        for start in range(0, size, stride):
            yield order[start : start + stride]


class Network:
    """Building and tracing take longer than a small round, so one of each shape serves a whole process."""

    def __init__(self, n_features: int, sizes: tuple[int, ...]) -> None:
        self._names = layers(len(sizes))
        hidden = zip(sizes[:-1], self._names, strict=False)
        self.logits = keras.Sequential(
            [
                keras.Input((n_features,)),
                *(keras.layers.Dense(units, "relu", name=name) for units, name in hidden),
                keras.layers.Dense(sizes[-1], name=self._names[-1]),
            ]
        )
        self._layers = [_Layer(dense) for dense in self.logits.layers]
        matrix, number = tf.TensorSpec([None, None]), tf.TensorSpec([])
        rows, count = tf.TensorSpec([None, n_features]), tf.TensorSpec([], tf.int32)
        signature = [rows, matrix, count, matrix, number, number, number]
        self.descend = tf.function(self._descend, input_signature=signature, autograph=False)

    def begin(self, whitening: Sequence[Matrix] | None, shift: Weights | None) -> None:
        """Start a new descent, anchored at the present weights."""
        for place, (layer, name) in enumerate(zip(self._layers, self._names, strict=True)):
            rows, units = layer.anchor.shape
            layer.anchor.assign(layer.joined())
            layer.whitener.assign(whitening[place] if whitening else np.eye(rows, dtype=np.float32))
            for variable in layer.mean, layer.variance, layer.shift:
                variable.assign(np.zeros((rows, units), np.float32))
            if shift:
                layer.shift.assign(np.vstack([shift[f"{name}.kernel"], shift[f"{name}.bias"]]))

    def _descend(self, x: Any, y: Any, size: Any, rates: Any, done: Any, mu: Any, epsilon: Any) -> None:
        """Take a step for each row of `rates` (a rate, and a share of the shift), all in TensorFlow."""

        def step(number: Any) -> Any:
            batch = slice(number * size, (number + 1) * size)
            with tf.GradientTape() as tape:
                losses = tf.nn.softmax_cross_entropy_with_logits(y[batch], self.logits(x[batch]))
                loss = tf.reduce_sum(losses) / tf.cast(size, tf.float32)
            gradients = tape.gradient(loss, [layer.variables for layer in self._layers])
            rate, share = tf.unstack(rates[number], 2)
            taken = done + tf.cast(number + 1, tf.float32)
            powers = {f"{name}_power": beta**taken for name, beta in _BETAS.items()}
            for layer, gradient in zip(self._layers, gradients, strict=True):
                layer.update(
                    _join(*gradient), mu, share, {**_BETAS, **powers, "lr": rate, "epsilon": epsilon}
                )
            return [number + 1]

        tf.while_loop(lambda number: number < tf.shape(rates)[0], step, [0], parallel_iterations=1)


class _Layer:
    """A dense layer's descent. Its arrays have the kernel's rows, and one more for the bias."""

    def __init__(self, dense: Any) -> None:
        self.variables = [dense.kernel.value, dense.bias.value]
        self.anchor, self.mean, self.variance, self.shift, self._step = (
            tf.Variable(self.joined()) for _ in range(5)
        )
        self.whitener = tf.Variable(tf.eye(self.anchor.shape[0]))

    def joined(self) -> Any:
        return _join(*self.variables)

    def update(self, gradient: Any, mu: Any, share: Any, adam: dict[str, Any]) -> None:
        """TensorFlow's fused Adam is one operation where Keras's is a dozen."""
        weights = self.joined()
        gradient += mu * (weights - self.anchor)  # that of the proximal term
        self._step.assign(tf.zeros_like(weights))
        state = {"var": self._step.handle, "m": self.mean.handle, "v": self.variance.handle}
        tf.raw_ops.ResourceApplyAdam(**state, **adam, grad=self.whitener @ gradient)
        weights += self.whitener @ self._step + share * self.shift
        for variable, values in zip(self.variables, (weights[:-1], weights[-1]), strict=True):
            variable.assign(values)


def _join(kernel: Any, bias: Any) -> Any:
    return tf.concat([kernel, tf.expand_dims(bias, 0)], 0)


_network = functools.cache(Network)


@contextmanager
def network_with(weights: Weights, n_features: int) -> Iterator[Network]:
    """Borrow the process's network, set to the given weights."""
    check_weights(weights, n_features, sizes := units_of(weights))
    with _in_use:
        network = _network(n_features, sizes)
        network.logits.set_weights([weights[name] for name in shapes(n_features, sizes)])
        yield network


def whiteners(weights: Weights, scaling: Scaling, x: Matrix) -> list[Matrix]:
    """For each layer, a negative power of its inputs' second moments, with a 1 for the bias.

    Flow features are correlated. Plain Adam corrects a mistake by moving a whole decision boundary, which
    undoes other stations' training. In decorrelated coordinates, it can as easily rotate the boundary.
    """
    matrices = []
    for inputs in layer_inputs(weights, scaling, x[:: 1 + len(x) // WHITENING_ROWS]):
        rows = np.column_stack([inputs, np.ones(len(inputs))])
        variances, axes = np.linalg.eigh(rows.T @ rows)
        gains = (variances / variances.mean() + WHITENING_DAMPING) ** -WHITENING_POWER
        matrices.append(((axes * gains) @ axes.T).astype(np.float32))
    return matrices
