import numpy as np
import pytest

from fl5g_coordinator.settings import STRATEGIES, LearningSettings
from fl5g_coordinator.training import validation
from fl5g_coordinator.training.model_store import Optimiser
from fl5g_coordinator.training.strategies import aggregate
from fl5g_shared.federation.messages import LabelCounts, TrainReply


def weights(value):
    return {"w": np.full(3, value, np.float32)}


def combined(strategy, values, shares=None):
    updates = list(zip(map(weights, values), shares or [1] * len(values), strict=True))
    return aggregate(LearningSettings(strategy=strategy), weights(0), updates, Optimiser())[0]["w"]


def test_fedavg_is_the_weighted_mean():
    assert combined("fedavg", [1, 5], [3, 1]) == pytest.approx(2)


@pytest.mark.parametrize("strategy", ["median", "trimmed-mean"])
@pytest.mark.parametrize("stations", range(3, 8))
def test_robust_strategies_ignore_one_outlier_from_three_stations_up(strategy, stations):
    assert combined(strategy, [1] * (stations - 1) + [900]) == pytest.approx(1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_moves_towards_the_updates_in_single_precision(strategy):
    moved = combined(strategy, [0.01, 0.02])
    assert moved.dtype == np.float32 and (moved > 0).all() and (moved < 0.05).all()


@pytest.mark.parametrize(
    ("claims", "shares"),
    [([600, 400], [600, 400]), ([100, 2**40], [100, 300]), ([0, 500, 500, 2**40], [500, 500, 500, 1500])],
)
def test_claimed_weights_are_bounded(claims, shares):
    updates = {str(n): TrainReply({}, claim, LabelCounts((0,) * 9, "")) for n, claim in enumerate(claims)}
    assert list(validation.bounded_shares(updates).values()) == shares


def test_only_an_update_that_stands_out_from_two_or_more_is_a_suspect():
    assert validation.outliers({"a": weights(0), "b": weights(9)}) == []
    assert validation.outliers({"a": weights(0), "b": weights(1), "c": weights(9)}) == ["c"]
