"""Wrong labels at one station must not reach the others."""

import numpy as np
import pytest

from benchmarks import wrong_labels
from fl5g_coordinator import metrics, status
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_coordinator.training import validation
from fl5g_coordinator.training.history import HISTORY_FILE
from fl5g_shared.federation.check_in import CheckIn, this_version
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model.model import Model
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.validation import below_best, rejection_reason, score, with_best_recall
from tests.learning import Trial, generated, same_weights, shipped, untrained

NOTHING = Flows.of(0)


@pytest.fixture(scope="module")
def sample(data):
    rows, test = wrong_labels.sample(data)
    return wrong_labels.mislabelled(rows, "HTTPFlood", 64, np.random.default_rng(0)), test


def test_only_the_station_with_wrong_labels_is_dropped(tmp_path, sample):
    fleet = Trial(tmp_path, shipped(), sample[0], NOTHING, generated(1), rounds=2)
    assert [(each.outcome, each.trained) for each in fleet.run()] == [("accepted", ["c"])] * 2
    assert score(fleet["b"].model, sample[1]).attack_recall > 0.99
    assert "HTTPFlood" in fleet.record("a").labels_refused and not fleet.record("c").labels_refused


def test_a_station_without_labels_refuses_by_itself(tmp_path, sample, monkeypatch):
    monkeypatch.setattr(validation, "wrong_labels_reason", lambda *_: "")
    fleet = Trial(tmp_path, shipped(), sample[0], NOTHING, rounds=1)
    assert "HTTPFlood" in fleet.run()[0].refusals["b"]
    assert same_weights(fleet["b"].model, shipped())


def test_small_losses_do_not_add_up():
    current, no_labels = with_best_recall(shipped()), Examples.of(NOTHING)
    best, bias = current.info.best_recall, list(current.weights)[-1]
    step = 0.25 * (np.arange(len(CLASSES), dtype=np.float32) == BENIGN)
    for _ in range(100):
        candidate = current.with_weights(current.weights | {bias: current.weights[bias] + step})
        if reason := rejection_reason(candidate, current, no_labels):
            break
        current = with_best_recall(candidate)
    assert "the federation's best" in reason
    assert not same_weights(current, shipped()) and not below_best(current, best)


def test_an_untrained_model_sets_no_measure():
    assert with_best_recall(untrained()).info.best_recall == ()


def test_both_operators_are_told_until_the_labels_change(tmp_path, home, operator):
    operator("enroll", "a", "--out", tmp_path / "a.kit")
    fleet = Trial(tmp_path, shipped(), generated(1).labelled(BENIGN), rounds=1)
    fleet.run()
    (tmp_path / HISTORY_FILE).replace(home / HISTORY_FILE)
    coordinator = Coordinator(home, CoordinatorSettings(), tmp_path)
    coordinator.checked_in("a", CheckIn(this_version(), revision=fleet["a"].labels().revision))
    reason = coordinator.answer("a").labels_refused
    assert "Withdraw the wrong labels" in reason
    sections = {each.title: each.rows for each in status.lay_out(metrics.status_of(coordinator, 0))}
    assert sections["Refused labels"] == [("a", reason)]
    coordinator.checked_in("a", CheckIn(this_version(), revision="withdrawn"))
    assert not coordinator.answer("a").labels_refused


def test_attacks_that_one_station_dismisses_still_alert_at_another(tmp_path, data):
    attacks = wrong_labels.Attacks(data)
    fleet = Trial(tmp_path, shipped(), NOTHING, NOTHING, rounds=2)
    dismissed = [each for each in attacks.flows if each.role == "attack"]
    attacks.dismiss(fleet["a"], dismissed, np.random.default_rng(0))
    fleet.run()
    assert "the host model would" in fleet.record("a").labels_refused
    assert set(dismissed) <= set(attacks.found_by(Model.load(fleet["b"].model.to_onnx())))
