"""Training a model in one place."""

import math
from typing import Any, NamedTuple

import numpy as np
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from numpy.typing import NDArray

from fl5g_lab.paper import PaperEncoding, PaperRows
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN
from fl5g_shared.model.drift import Baseline
from fl5g_shared.model.features import Matrix, features
from fl5g_shared.model.model import ModelInfo
from fl5g_shared.model.weights import Moments, Scaling, Weights, initial_weights
from fl5g_shared.training.augment import augment
from fl5g_shared.training.hiding import hide_some
from fl5g_shared.training.network import fit
from fl5g_shared.training.synthetic import synthetic_class, synthetic_flows

# The mix, in multiples of the rows drawn for one class of the labelled flows.
BENIGN_SHARE = 2.0
SYNTHETIC_BENIGN_SHARE = 5.0
SYNTHETIC_CLASS_SHARE = 0.15
AUGMENTED_SHARE = 0.4
# With fewer columns, more ordinary flows equal an attack's. Hiding more of them settles those as Benign.
HIDDEN_BENIGN_SHARE, HIDDEN_ATTACK_SHARE = 0.45, 0.1

PER_CLASS = 30_000
STEPS = 15_000
MAX_EPOCHS = 100
BATCH_SIZE = 256
LEARNING_RATE = 3e-3
LEAST_SCALE = 0.25  # or a rare flag would be scaled to a huge value
BASELINE_ROWS = 50_000
NEIGHBOURS = 5  # for SMOTE


class Trained(NamedTuple):
    weights: Weights
    scaling: Scaling
    info: ModelInfo
    real: Matrix | None = None  # the features of the given flows, under the `live` profile


def train_live(labelled: Flows, benign: Flows, seed: int = 0, per_class: int = PER_CLASS) -> Trained:
    """Learn from flows that all have a (corrected) label, and from any that are known to be benign.

    One site's traffic is narrow. Generated flows broaden it, and part of the mix is augmented. Part has
    groups of columns hidden, so that the model can judge the records of other tools.
    """
    rng = np.random.default_rng(seed)
    benign = benign.labelled(BENIGN)
    mix = Flows.concat(
        [
            _balanced(labelled, per_class, seed),
            _balanced(benign, round(per_class * BENIGN_SHARE), seed),
            synthetic_class("Benign", rng, round(per_class * SYNTHETIC_BENIGN_SHARE)),
            synthetic_flows(rng, round(per_class * SYNTHETIC_CLASS_SHARE)),
        ]
    )
    chosen = rng.random(len(mix)) < AUGMENTED_SHARE
    mix = Flows.concat([mix.take(~chosen), augment(mix.take(chosen), rng)])
    scaling = Scaling.pooled([Moments.of(features(mix))], LEAST_SCALE)
    x = features(hide_some(mix, np.where(mix.label == BENIGN, HIDDEN_BENIGN_SHARE, HIDDEN_ATTACK_SHARE), rng))
    given = Flows.concat([labelled, benign])
    info = ModelInfo(baseline=_baseline(given, rng), takes_partial=True)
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
    benign = rng.permutation(np.flatnonzero((flows.label == BENIGN) & (flows.missing == 0)))[:BASELINE_ROWS]
    return Baseline.of(features(flows.take(benign))) if len(benign) else None


def balance(
    x: NDArray[Any], y: NDArray[Any], seed: int, *, per_class: int | None = None, smote: bool = False
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bring each class that has any rows to `per_class` of them, by default as many as the largest has.

    Small classes are repeated. With `smote` they are filled with rows interpolated between neighbours, if
    they have enough rows for that. Never balance rows that will be scored.
    """
    sizes = {int(label): int(size) for label, size in zip(*np.unique(y, return_counts=True), strict=True)}
    if len(sizes) <= 1:  # imbalanced-learn refuses these
        rows = np.resize(np.random.default_rng(seed).permutation(len(y)), per_class or len(y))
        return (x[rows], y[rows]) if sizes else (x, y)
    target = per_class or max(sizes.values())
    if large := {label: target for label, size in sizes.items() if size > target}:
        x, y = RandomUnderSampler(sampling_strategy=large, random_state=seed).fit_resample(x, y)
    small = {label: target for label, size in sizes.items() if size < target}
    if interpolated := {label: target for label in small if smote and sizes[label] > NEIGHBOURS}:
        sampler = SMOTE(sampling_strategy=interpolated, k_neighbors=NEIGHBOURS, random_state=seed)
        x, y = sampler.fit_resample(x, y)
    if repeated := {label: target for label in small if label not in interpolated}:
        x, y = RandomOverSampler(sampling_strategy=repeated, random_state=seed).fit_resample(x, y)
    return x, y
