"""Training a model in one place."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_lab.paper import PaperEncoding, PaperRows
from fl5g_shared.flows import Flows
from fl5g_shared.learning.augmenting import elsewhere
from fl5g_shared.learning.balancing import balance
from fl5g_shared.learning.drift import Baseline
from fl5g_shared.learning.features import Matrix, features
from fl5g_shared.learning.model import ModelInfo
from fl5g_shared.learning.network import fit
from fl5g_shared.learning.scaling import Moments, Scaling
from fl5g_shared.learning.specimens import specimens, specimens_of
from fl5g_shared.learning.weights import Weights, initial_weights
from fl5g_shared.vocabulary import BENIGN

# The mix, in multiples of the rows drawn for one class of the labelled flows.
ORDINARY_SHARE = 2.0
GENERATED_ORDINARY_SHARE = 5.0
GENERATED_CLASS_SHARE = 0.15
MOVED_SHARE = 0.4

PER_CLASS = 30_000
STEPS = 15_000
MAX_EPOCHS = 100
BATCH_SIZE = 256
LEARNING_RATE = 3e-3
LEAST_SCALE = 0.25  # or a rare flag would be scaled to a huge value
BASELINE_ROWS = 50_000


class Trained(NamedTuple):
    weights: Weights
    scaling: Scaling
    info: ModelInfo
    real: Matrix | None = None  # the features of the given flows, under the `live` profile


def train_live(labelled: Flows, ordinary: Flows, seed: int = 0, per_class: int = PER_CLASS) -> Trained:
    """Learn from flows that all have a (corrected) label, and from any that are known to be ordinary.

    One site's traffic is narrow. Generated flows broaden it, and part of the mix is moved to other sites.
    """
    rng = np.random.default_rng(seed)
    ordinary = ordinary.labelled(BENIGN)
    mix = Flows.concat(
        [
            _balanced(labelled, per_class, seed),
            _balanced(ordinary, round(per_class * ORDINARY_SHARE), seed),
            specimens_of("Benign", rng, round(per_class * GENERATED_ORDINARY_SHARE)),
            specimens(rng, round(per_class * GENERATED_CLASS_SHARE)),
        ]
    )
    moved = rng.random(len(mix)) < MOVED_SHARE
    mix = Flows.concat([mix.take(~moved), elsewhere(mix.take(moved), rng)])
    x = features(mix)
    scaling = Scaling.pooled([Moments.of(x)], LEAST_SCALE)
    given = Flows.concat([labelled, ordinary])
    info = ModelInfo(baseline=_baseline(given, rng))
    return Trained(_from_scratch(scaling, x, mix.label, seed), scaling, info, features(given))


def train_paper(rows: PaperRows, seed: int = 0) -> Trained:
    """Learn from rows that all have a label, prepared as in the publication."""
    rows = rows.distinct()
    encoding = PaperEncoding.fit([rows])
    x, y = encoding.oversampled(encoding.encode(rows), rows.labels, seed)
    return Trained(_from_scratch(encoding.scaling, x, y, seed), encoding.scaling, encoding.info)


def _from_scratch(scaling: Scaling, x: Matrix, y: NDArray[Any], seed: int) -> Weights:
    epochs = min(MAX_EPOCHS, math.ceil(STEPS * BATCH_SIZE / len(x)))
    return fit(
        initial_weights(x.shape[1], seed),
        scaling,
        x,
        y,
        epochs=epochs,
        seed=seed,
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        anneal=True,
    )


def _balanced(flows: Flows, per_class: int, seed: int) -> Flows:
    rows, _ = balance(np.arange(len(flows))[:, None], flows.label, seed, per_class=per_class)
    return flows.take(rows[:, 0])


def _baseline(flows: Flows, rng: np.random.Generator) -> Baseline | None:
    benign = rng.permutation(np.flatnonzero(flows.label == BENIGN))[:BASELINE_ROWS]
    return Baseline.of(features(flows.take(benign))) if len(benign) else None
