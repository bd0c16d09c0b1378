"""The Keras MLP and its training."""

import functools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.learning.features import Matrix
from fl5g_shared.learning.quiet_tensorflow import keras, tf
from fl5g_shared.learning.scaling import Scaling
from fl5g_shared.learning.weights import HIDDEN_UNITS, LAYERS, Weights, check_weights, shapes
from fl5g_shared.vocabulary import CLASSES

ROWS_PER_CALL = 1 << 16  # bounds the copies made of a large training set, and the wait after Ctrl-C
_ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7}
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
) -> Weights:
    """Train from the given weights with a fresh Adam optimiser, and return the new ones.

    `y` is a class for each row, or a row of class probabilities. `anneal` takes the rate to 0 on a cosine.
    `proximal` is FedProx's mu: the loss gains mu/2 times the squared distance from the given weights.
    """
    rng = np.random.default_rng(seed)
    one_hot = np.eye(len(CLASSES), dtype=np.float32)
    steps, done = epochs * math.ceil(len(x) / batch_size), 0
    with network_with(weights, x.shape[1]) as network:
        network.forget_momentum()
        for rows in _shuffled(len(x), epochs, batch_size, rng):
            numbers = np.arange(done, done + math.ceil(len(rows) / batch_size))
            rates = learning_rate * (1 + np.cos(np.pi * numbers / steps * anneal)) / 2
            targets = one_hot[y[rows]] if y.ndim == 1 else y[rows].astype(np.float32)
            batches = (scaling.apply(x[rows]), targets, batch_size)
            network.descend(*batches, rates.astype(np.float32), float(done), float(proximal))
            done += len(numbers)
        return dict(zip(shapes(x.shape[1]), network.logits.get_weights(), strict=True))


def _shuffled(size: int, epochs: int, batch_size: int, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
    stride = batch_size * math.ceil(ROWS_PER_CALL / batch_size)
    for _ in range(epochs):
        order = rng.permutation(size)
        for start in range(0, size, stride):
            yield order[start : start + stride]


class Network:
    """Building and tracing take longer than a small round does, so one of these serves a whole process."""

    def __init__(self, n_features: int) -> None:
        hidden = zip(HIDDEN_UNITS, LAYERS, strict=False)
        self.logits = keras.Sequential(
            [
                keras.Input((n_features,)),
                *(keras.layers.Dense(units, "relu", name=name) for units, name in hidden),
                keras.layers.Dense(len(CLASSES), name=LAYERS[-1]),
            ]
        )
        self._variables = [variable.value for variable in self.logits.trainable_variables]
        self._anchors, self._means, self._variances = (
            [tf.Variable(tf.zeros_like(variable)) for variable in self._variables] for _ in range(3)
        )
        matrix, vector, number = tf.TensorSpec([None, None]), tf.TensorSpec([None]), tf.TensorSpec([])
        rows, count = tf.TensorSpec([None, n_features]), tf.TensorSpec([], tf.int32)
        signature = [rows, matrix, count, vector, number, number]
        self.descend = tf.function(self._descend, input_signature=signature, autograph=False)

    def forget_momentum(self) -> None:
        """Start a new descent, anchored at the present weights."""
        for variable, anchor in zip(self._variables, self._anchors, strict=True):
            anchor.assign(variable)
        for moment in (*self._means, *self._variances):
            moment.assign(np.zeros(moment.shape, np.float32))

    def _descend(self, x: Any, y: Any, size: Any, rates: Any, done: Any, mu: Any) -> None:
        """Take a step at each of `rates`, without coming back to Python in between."""

        def step(number: Any) -> Any:
            batch = slice(number * size, (number + 1) * size)
            with tf.GradientTape() as tape:
                losses = tf.nn.softmax_cross_entropy_with_logits(y[batch], self.logits(x[batch]))
                loss = tf.reduce_sum(losses) / tf.cast(size, tf.float32)
            gradients = tape.gradient(loss, self._variables)
            self._update(gradients, rates[number], done + tf.cast(number + 1, tf.float32), mu)
            return [number + 1]

        tf.while_loop(lambda number: number < tf.size(rates), step, [0], parallel_iterations=1)

    def _update(self, gradients: list[Any], rate: Any, step: Any, mu: Any) -> None:
        """TensorFlow's fused Adam, which is one operation for each array where Keras's is a dozen."""
        powers = {"beta1_power": _ADAM["beta1"] ** step, "beta2_power": _ADAM["beta2"] ** step}
        arrays = zip(self._variables, self._anchors, self._means, self._variances, gradients, strict=True)
        for variable, anchor, mean, variance, gradient in arrays:
            state = {"var": variable.handle, "m": mean.handle, "v": variance.handle}
            pull = mu * (variable - anchor)  # the gradient of the proximal term
            tf.raw_ops.ResourceApplyAdam(**state, **powers, **_ADAM, lr=rate, grad=gradient + pull)


_network = functools.cache(Network)


@contextmanager
def network_with(weights: Weights, n_features: int) -> Iterator[Network]:
    """Borrow the process's network, set to the given weights."""
    check_weights(weights, n_features)
    with _in_use:
        network = _network(n_features)
        network.logits.set_weights([weights[name] for name in shapes(n_features)])
        yield network
