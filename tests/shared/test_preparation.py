"""Splitting, balancing, scaling, augmenting and scoring."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.preprocessing import StandardScaler

from fl5g_lab.training import balance
from fl5g_shared.flows.batch import COUNTS
from fl5g_shared.model.scores import Scores
from fl5g_shared.model.weights import Moments, Scaling
from fl5g_shared.training.augment import augment
from fl5g_shared.training.dataset import hold_out, vector_ids
from fl5g_shared.training.synthetic import synthetic_flows


def rows(*sizes):
    y = np.repeat(np.arange(len(sizes), dtype=np.int8), sizes)
    return np.random.default_rng(0).normal(10.0 * y[:, None], size=(len(y), 4)).astype(np.float32), y


def test_a_fifth_of_each_class_is_held_out_and_stays_so_as_rows_arrive():
    x, y = rows(2000, 2000)
    held = hold_out(x, y)
    assert [held[y == label].mean() for label in (0, 1)] == pytest.approx([0.2, 0.2], abs=0.03)
    early = np.random.default_rng(1).permutation(len(y))[:300]
    assert np.array_equal(hold_out(x[early], y[early]), held[early])


def test_no_vector_is_on_both_sides_even_under_two_labels():
    x, y = rows(300, 300)
    x, y = np.tile(x, (3, 1)), np.concatenate([y, y, y + 1])
    held, ids = hold_out(x, y), vector_ids(x)
    assert held.any()
    assert not np.isin(ids[held], ids[~held]).any()


def test_dominant_vectors_and_tiny_classes_are_trained_on():
    x, y = rows(4, 0, 1, 3)
    x, y = np.concatenate([np.tile(x[:4], (100, 1)), x]), np.concatenate([np.zeros(400, np.int8), y])
    assert not hold_out(x, y, share=1).any()
    assert len(hold_out(x[:0], y[:0])) == 0


@pytest.mark.parametrize("smote", [False, True])
@pytest.mark.parametrize("sizes", [(50, 0, 1, 3, 20), (1, 1), (3,), (0, 7)])
def test_balancing_copes_with_any_class_sizes(sizes, smote):
    for per_class in (None, 10):
        x, y = balance(*rows(*sizes), seed=0, per_class=per_class, smote=smote)
        assert np.bincount(y).tolist() == [(per_class or max(sizes)) * (size > 0) for size in sizes]
        assert x.dtype == np.float32
        assert np.abs(x - 10 * y[:, None]).max() < 5


def test_only_smote_makes_new_rows():
    x, y = rows(50, 20)
    assert len(np.unique(balance(x, y, 0)[0], axis=0)) == 70
    assert len(np.unique(balance(x, y, 0, smote=True)[0], axis=0)) == 100
    assert len(balance(x[:0], y[:0], 0, per_class=5)[1]) == 0


def test_pooled_sums_scale_as_all_the_rows_together_would():
    x, _ = rows(300, 100)
    x[::7, 1], x[:, 2] = np.nan, 610.1
    scaling = Scaling.pooled([Moments.of(x[:300]), Moments.of(x[300:])])
    assert np.allclose(scaling.apply(x), StandardScaler().fit_transform(x), atol=1e-4, equal_nan=True)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 7, 500)
    predicted = np.where(rng.random(500) < 0.7, truth, rng.integers(0, 9, 500))
    scores = Scores.of(truth[:200], predicted[:200]) + Scores.of(truth[200:], predicted[200:])
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "macro_f1": metrics.f1_score(truth, predicted, average="macro", labels=range(7)),
        "weighted_f1": metrics.f1_score(truth, predicted, average="weighted"),
        "attack_recall": metrics.recall_score(truth > 0, predicted > 0),
        "false_alarm_rate": 1 - metrics.recall_score(truth == 0, predicted == 0),
    }
    assert {name: scores.to_dict()[name] for name in expected} == pytest.approx(expected)
    assert Scores.of(truth[:0], predicted[:0]).false_alarm_rate is None


@pytest.mark.parametrize("per_class", [0, 1, 500])
def test_generated_and_augmented_flows_are_records_that_argus_could_print(per_class):
    flows = synthetic_flows(np.random.default_rng(0), per_class)
    before = flows.numbers.copy()
    augmented = augment(flows, np.random.default_rng(0))
    assert np.array_equal(flows.numbers, before, equal_nan=True)
    assert np.array_equal(augmented.numbers, before, equal_nan=True) == (per_class == 0)
    for batch in (flows, augmented):
        assert np.bincount(batch.label, minlength=9).tolist() == [per_class] * 9
        assert all((batch[name] >= 0).all() for name in COUNTS)
        assert (batch["SrcPkts"] + batch["DstPkts"] > 0).all()
        assert np.array_equal(batch["DstPkts"] == 0, batch["DstBytes"] == 0)
