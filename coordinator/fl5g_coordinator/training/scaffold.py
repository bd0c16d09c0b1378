"""Control variates, after SCAFFOLD (Karimireddy et al., 2020), kept at the coordinator.

Stations with unlike flows pull the model apart in every round, and its average settles where it suits none.
So each is sent the reverse of how far its updates have strayed from the mean, to add as it trains. These
shifts cancel in the mean, and tell each station what the others need.
"""

import statistics
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from msgspec import structs

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training.model_store import Optimiser
from fl5g_coordinator.training.validation import length
from fl5g_shared.model.weights import Weights

MAX_RATIO = 1.5  # to the median total, or a station that never gave way would draw the others ever further
MIN_FOLLOWED = (
    0.25  # of a shift; training takes part of it back, so a station that adds it shows less than all
)
ROBUST = ("median", "trimmed-mean")  # an outlier that these ignore must not reach the others through the mean


def shifts(settings: LearningSettings, strayed: Mapping[str, Weights]) -> dict[str, Weights]:
    return {
        station: {name: np.float32(-settings.steering) * array for name, array in way.items()}
        for station, way in strayed.items()
    }


def after_round(
    settings: LearningSettings,
    before: Optimiser,
    model: Weights,
    updates: Mapping[str, tuple[Weights, float]],
    after: Optimiser,
) -> Optimiser:
    """Carry steering's state from `before` into `after`.

    Shifts cancel only if all are added. A station that ignores its own would go on drawing the others towards
    it, so it is left out for the rest of the run.
    """
    sent, unshifted, unsteered = (
        shifts(settings, before.strayed),
        dict(before.unshifted),
        set(before.unsteered),
    )
    for station, (weights, _) in updates.items():
        step = {name: weights[name] - array for name, array in model.items()}
        if station not in sent:
            unshifted[station] = step
        elif station in unshifted and _followed(sent[station], step, unshifted[station]) < MIN_FOLLOWED:
            unsteered.add(station)
    steered = {station: update for station, update in updates.items() if station not in unsteered}
    strayed = straying(settings, before.strayed, steered)
    unshifted = {station: step for station, step in unshifted.items() if station in strayed}
    return structs.replace(after, strayed=strayed, unshifted=unshifted, unsteered=frozenset(unsteered))


def _followed(shift: Weights, step: Weights, unshifted: Weights) -> float:
    """How far a station's step has moved along its shift, as a share of that."""
    moved = sum(float(np.vdot(step[name] - unshifted[name], array)) for name, array in shift.items())
    asked = sum(float(np.vdot(array, array)) for array in shift.values())
    return moved / asked if asked else 1.0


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
