import itertools
import subprocess
import sys

import numpy as np
import pytest
from msgspec import structs

from fl5g_coordinator.settings import STRATEGIES
from fl5g_coordinator.training import validation
from fl5g_coordinator.training.history import read_history
from fl5g_shared.federation import messages, packing
from fl5g_shared.federation.plan import TrainingPlan
from fl5g_shared.flows.batch import Flows
from fl5g_shared.training.dataset import Dataset
from tests.learning import Trial, changing_updates, generated, same_weights, shipped, untrained

BRIEF = TrainingPlan(steps=40)
NOTHING = Flows.of(0)


@pytest.fixture
def fleet(tmp_path):
    return Trial(tmp_path, shipped(), generated(1), generated(2), local=BRIEF)


def test_each_rounds_model_reaches_every_station_in_that_round(fleet):
    fleet.join("idle", NOTHING)
    for record in fleet.loop().run():
        assert fleet.versions() == [record.version] * 3
        assert (record.trained, record.skipped) == (["a", "b"], ["idle"])
    assert same_weights(fleet["idle"].model, fleet.store.global_model())


def test_a_run_ends_when_validation_levels_off_and_only_new_labels_start_another(fleet):
    assert fleet.loop().sync()
    assert fleet.settings.min_rounds <= len(fleet.run()) < fleet.settings.rounds
    assert not fleet.loop().sync()
    fleet["b"].rows = Dataset.of(generated(3, per_class=70))
    assert fleet.loop().sync()


def test_stations_without_labels_start_no_run(tmp_path):
    assert not Trial(tmp_path, shipped(), NOTHING, NOTHING).loop().sync()


def test_labels_that_come_in_the_last_round_are_still_new(tmp_path):
    fleet = Trial(tmp_path, shipped(), generated(1), NOTHING, local=BRIEF, rounds=3)
    for record in fleet.loop().run():
        if record.number == 2:
            fleet["b"].rows = Dataset.of(generated(2))
    assert fleet.loop().sync()


def test_a_station_that_sits_out_counts_towards_the_quorum(tmp_path):
    fleet = Trial(tmp_path, shipped(), generated(1), local=BRIEF, quorum=2, rounds=1)
    assert not fleet.loop().sync()
    assert [record.outcome for record in fleet.run()] == ["no quorum"]
    fleet.join("idle", NOTHING)
    assert fleet.loop().sync()
    assert [record.outcome for record in fleet.run()] == ["accepted"]


def test_a_late_joiner_gets_the_model_without_a_round(fleet):
    last = fleet.run()[-1]
    fleet.join("late", NOTHING)
    assert not fleet.loop().sync()
    assert fleet["late"].model.info.version == last.version
    assert read_history(fleet.state_dir).rounds[-1] == last


def test_the_ledger_tells_how_each_station_is_doing(fleet):
    records = fleet.run()
    station = fleet.record("a")
    assert (station.model_version, station.labels["SYNScan"]) == (records[-1].version, 60)
    assert station.accuracy > 0.9 and station.false_alarm_rate < 0.2
    assert station.last_contact and station.last_error is None
    assert read_history(fleet.state_dir).total_rounds == len(records)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (None, "no reply"),
        (messages.Failure("its trainer died"), "its trainer died"),
        (b"\xc1 garbage", "malformed"),
        (b"x" * (messages.MAX_MESSAGE_BYTES + 1), "over the limit"),
        (packing.pack({}, messages.FORMAT + 1), "upgrade this installation"),
        (messages.ErrorReply("disk \x1b[2Jfull"), r"disk \x1b[2Jfull"),
        (messages.StatusReply("", 0, False, messages.LabelCounts((0,) * 9, "")), "another request"),
    ],
    ids=["silent", "failed", "garbage", "oversized", "newer", "declined", "wrong kind"],
)
def test_a_bad_reply_costs_only_its_own_station(tmp_path, reply, reason):
    fleet = Trial(tmp_path, shipped(), generated(1), generated(2), local=BRIEF, rounds=1)
    fleet.tamper["b"] = lambda *_: reply
    (record,) = fleet.run()
    assert (record.outcome, record.trained) == ("accepted", ["a"])
    assert reason in record.failed["b"] and reason in fleet.record("b").last_error
    assert fleet.record("b").trained_revision == ""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda trained, _: trained * np.nan, "finite"),
        (lambda trained, _: trained[1:], "not those of"),
        (lambda trained, _: trained * 100, "too large"),
        (lambda trained, _: np.full_like(trained, 3e38), "too large"),
    ],
)
def test_unfit_updates_are_dropped_even_in_a_fleet_of_two(tmp_path, change, reason):
    fleet = Trial(tmp_path, shipped(), generated(1), generated(2), local=BRIEF, rounds=1)
    fleet.tamper["b"] = changing_updates(change)
    (record,) = fleet.run()
    assert (record.outcome, record.trained) == ("accepted", ["a"])
    assert reason in record.dropped["b"]


def test_the_coordinator_does_not_build_on_a_refused_model(fleet, monkeypatch):
    monkeypatch.setattr(validation, "wrong_labels_reason", lambda *_: "")  # leave it to the stations
    fleet.tamper["b"] = changing_updates(lambda trained, _: -trained * 0.9)
    records = fleet.run()
    assert [record.outcome for record in records] == ["refused"] * 3
    assert "would fall" in records[0].refusals["a"] and "refused version" in fleet.record("a").last_error
    trained_from = [request.model for request in fleet.requests if isinstance(request, messages.TrainRequest)]
    assert all(same_weights(model, shipped()) for model in (*trained_from, fleet["a"].model))
    assert not fleet.loop().sync()


def test_a_station_that_took_a_refused_model_is_brought_back(tmp_path):
    fleet = Trial(tmp_path, shipped(), generated(1), generated(2), local=BRIEF, rounds=1)

    def refuse_the_first(request, reply):
        first = isinstance(request, messages.DeployRequest) and request.model.info.version == 1
        return structs.replace(reply, refusal="worse here") if first else reply

    fleet.tamper["b"] = refuse_the_first
    assert [record.outcome for record in fleet.run()] == ["refused"]
    assert fleet.versions() == [2, 2] and same_weights(fleet["a"].model, shipped())


def test_a_pinned_station_keeps_its_model_and_has_no_vote(fleet):
    fleet["b"].pinned = True
    records = fleet.run()
    assert {record.outcome for record in records} == {"accepted"}
    assert fleet.versions() == [len(records), 0]
    fleet["b"].pinned = False
    fleet.loop().sync()
    assert fleet.versions() == [len(records)] * 2


def test_a_pinned_fleet_spends_no_round(fleet):
    fleet.store.pin()
    assert not fleet.loop().sync() and fleet.run() == []
    fleet.store.unpin()
    assert fleet.loop().sync()


def test_a_rollback_in_mid_round_wins_and_is_taken_though_it_scores_worse(tmp_path):
    fleet = Trial(tmp_path, untrained(), generated(1), generated(2), local=BRIEF)
    run = fleet.loop().run()
    assert next(run).version == 1

    def roll_back(_, reply):
        fleet.store.rollback(0)
        return reply

    fleet.tamper["a"] = roll_back
    assert [record.outcome for record in run] == ["overtaken"]
    fleet.tamper.clear()
    fleet.loop().sync()
    assert fleet.versions() == [2, 2] and same_weights(fleet["a"].model, untrained())


def test_a_version_offered_before_a_crash_is_not_used_again(fleet):
    def crash_on_delivery(request, reply):
        if isinstance(request, messages.DeployRequest):
            raise KeyboardInterrupt
        return reply

    fleet.tamper["a"] = crash_on_delivery
    with pytest.raises(KeyboardInterrupt):
        fleet.run()
    fleet.tamper.clear()
    assert fleet.loop().sync()
    assert next(fleet.loop().run()).version == 2


def test_versions_go_up_when_most_stations_are_ahead_but_not_on_one_stations_word(fleet):
    fleet["a"].model = shipped().issued("test", 500)
    fleet.loop().sync()
    assert fleet.store.checkpoint().last_version == 0
    fleet["b"].model = shipped().issued("test", 499)
    fleet.loop().sync()
    assert next(fleet.loop().run()).version == 501


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_restarted_run_ends_with_the_same_model(tmp_path, strategy):
    settings = {"local": BRIEF, "strategy": strategy, "rounds": 3}
    whole, broken = (
        Trial(tmp_path / name, untrained(), generated(1), generated(2), **settings) for name in "12"
    )
    records = whole.run()
    list(itertools.islice(broken.loop().run(), 2))
    assert [record.number for record in broken.run()] == [3]
    assert same_weights(whole.store.global_model(), broken.store.global_model())
    assert records[-1].accuracy > 0.7 > records[0].previous_accuracy


def test_only_fedprox_holds_stations_near_the_global_model(tmp_path):
    moved = {}
    for strategy in ("fedavg", "fedprox"):
        fleet = Trial(
            tmp_path / strategy, untrained(), generated(1), local=BRIEF, rounds=1, strategy=strategy
        )
        fleet.settings = structs.replace(fleet.settings, fedprox=type(fleet.settings.fedprox)(proximal_mu=10))
        fleet.run()
        moved[strategy] = np.abs(
            fleet.store.load(1).weights["hidden2.kernel"] - fleet.first.weights["hidden2.kernel"]
        )
    assert moved["fedprox"].mean() < moved["fedavg"].mean() / 5


def test_dropout_changes_training_and_fades_faster_than_the_rate(tmp_path):
    settings = {"local": BRIEF, "rounds": 2, "decay": 0.5}
    fleets = [Trial(tmp_path / str(n), untrained(), generated(1), dropout=n, **settings) for n in (0, 0.2)]
    for fleet in fleets:
        fleet.run()
    assert [one.dropout for one in fleet.requests if isinstance(one, messages.TrainRequest)] == [0.2, 0.05]
    assert not same_weights(*(fleet["a"].model for fleet in fleets))


def test_the_coordinator_needs_no_tensorflow():
    code = "import sys, fl5g_coordinator.training.rounds; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
