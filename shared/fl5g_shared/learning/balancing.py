"""Evening out the classes of training rows. Rows that will be scored must never pass through here."""

from typing import Any

import numpy as np
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from numpy.typing import NDArray

NEIGHBOURS = 5


def balance(
    x: NDArray[Any], y: NDArray[Any], seed: int, *, per_class: int | None = None, smote: bool = False
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bring each class that has any rows to `per_class` of them, by default as many as the largest has.

    Small classes are repeated. With `smote` they are filled with rows interpolated between neighbours, if
    they have enough rows for that.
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
