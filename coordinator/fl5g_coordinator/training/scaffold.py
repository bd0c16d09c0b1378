"""SCAFFOLD's control variates (Karimireddy et al., 2020), kept at the coordinator: the `steering` setting.

When stations' flows differ, their updates diverge and the average suits none of them. A station's control
variate is the sum of its updates' differences from the mean. It is sent the negative, as a shift to add to
its weights while it trains. The shifts cancel in the mean.
"""

import statistics
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from msgspec import structs

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training.model_store import Optimiser
from fl5g_coordinator.training.validation import norm
from fl5g_shared.model.weights import Weights

MAX_RATIO = 1.5  # to the median norm, or one persistent outlier would move the others without limit
MIN_FOLLOWED = 0.25  # of a shift; training undoes part of it, so even an honest station shows less than all
ROBUST = ("median", "trimmed-mean")  # an outlier that these ignore must not reach the others through the mean


def shifts(settings: LearningSettings, variates: Mapping[str, Weights]) -> dict[str, Weights]:
    return {
        station: {name: np.float32(-settings.steering) * array for name, array in variate.items()}
        for station, variate in variates.items()
    }


def after_round(
    settings: LearningSettings,
    before: Optimiser,
    model: Weights,
    updates: Mapping[str, tuple[Weights, float]],
    after: Optimiser,
) -> Optimiser:
    """`after`, with the control variates of `before` updated for this round.

    Shifts cancel only if all are added. A station that ignores its own would keep biasing the others'
    updates, so it is left out for the rest of the run.
    """
    sent = shifts(settings, before.variates)
    unshifted, ignored_shift = dict(before.unshifted), set(before.ignored_shift)
    for station, (weights, _) in updates.items():
        step = {name: weights[name] - array for name, array in model.items()}
        if station not in sent:
            unshifted[station] = step
        elif station in unshifted and _followed(sent[station], step, unshifted[station]) < MIN_FOLLOWED:
            ignored_shift.add(station)
    included = {station: update for station, update in updates.items() if station not in ignored_shift}
    variates = control_variates(settings, before.variates, included)
    unshifted = {station: step for station, step in unshifted.items() if station in variates}
    return structs.replace(
        after, variates=variates, unshifted=unshifted, ignored_shift=frozenset(ignored_shift)
    )


def _followed(shift: Weights, step: Weights, unshifted: Weights) -> float:
    """How far a station's step has moved along its shift, as a share of that."""
    moved = sum(float(np.vdot(step[name] - unshifted[name], array)) for name, array in shift.items())
    asked = sum(float(np.vdot(array, array)) for array in shift.values())
    return moved / asked if asked else 1.0


def control_variates(
    settings: LearningSettings, before: Mapping[str, Weights], updates: Mapping[str, tuple[Weights, float]]
) -> dict[str, Weights]:
    """Each station's sum in this run so far. One that misses a round, or is dropped, starts again."""
    if not settings.steering or settings.strategy in ROBUST or len(updates) <= 1:
        return {}
    totals = {
        station: {name: array + before.get(station, {}).get(name, 0) for name, array in weights.items()}
        for station, (weights, _) in updates.items()
    }
    shares = [share for _, share in updates.values()]
    _centre(totals.values(), shares)
    if settings.safeguards:
        norms = [norm(total) for total in totals.values()]
        limit = MAX_RATIO * statistics.median(norms)
        for total, its_norm in zip(totals.values(), norms, strict=True):
            for array in total.values():
                array *= min(1, limit / its_norm)
        _centre(totals.values(), shares)
    return totals


def _centre(totals: Collection[Weights], shares: Sequence[float]) -> None:
    for name in next(iter(totals)):
        mean = np.average([total[name] for total in totals], axis=0, weights=shares)
        for total in totals:
            total[name] -= mean
