"""Control variates, after SCAFFOLD (Karimireddy et al., 2020), kept at the coordinator.

Stations with unlike flows pull the model apart in every round, and its average settles where it suits none.
So each is sent the reverse of how far its updates have strayed from the mean, to add as it trains. These
shifts cancel in the mean, and tell each station what the others need.
"""

import statistics
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fl5g_coordinator.learning.screening import length
from fl5g_coordinator.learning.settings import LearningSettings
from fl5g_shared.learning.weights import Weights

MAX_RATIO = 1.5  # to the median total, or a station that never gave way would draw the others ever further
ROBUST = ("median", "trimmed-mean")  # an outlier that these ignore must not reach the others through the mean


def shifts(settings: LearningSettings, strayed: Mapping[str, Weights]) -> dict[str, Weights]:
    return {
        station: {name: np.float32(-settings.steering) * array for name, array in way.items()}
        for station, way in strayed.items()
    }


def straying(
    settings: LearningSettings, before: Mapping[str, Weights], updates: Mapping[str, tuple[Weights, float]]
) -> dict[str, Weights]:
    """Each station's total in this run so far. One that misses a round, or is dropped, starts again."""
    if not settings.steering or settings.strategy in ROBUST or len(updates) <= 1:
        return {}
    totals = {
        station: {name: array + before.get(station, {}).get(name, 0) for name, array in weights.items()}
        for station, (weights, _) in updates.items()
    }
    shares = [share for _, share in updates.values()]
    _centre(totals.values(), shares)
    if settings.safeguards:
        lengths = [length(total) for total in totals.values()]
        limit = MAX_RATIO * statistics.median(lengths)
        for total, its_length in zip(totals.values(), lengths, strict=True):
            for array in total.values():
                array *= min(1, limit / its_length)
        _centre(totals.values(), shares)
    return totals


def _centre(totals: Collection[Weights], shares: Sequence[float]) -> None:
    for name in next(iter(totals)):
        mean = np.average([total[name] for total in totals], axis=0, weights=shares)
        for total in totals:
            total[name] -= mean
