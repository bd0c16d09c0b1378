"""Users' own Flower strategies, with all stations in one process."""

import os

import numpy as np
import pytest
from flwr.app import Array
from flwr.serverapp.strategy import FedAvg

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training import own_strategy
from fl5g_coordinator.training.history import read_history
from fl5g_coordinator.training.own_strategy import OwnStrategy, StrategyError, instance
from fl5g_coordinator.training.rounds import RoundLoop
from fl5g_shared.federation.plan import TrainingPlan
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from tests.learning import Trial, changing_updates, generated, same_weights, shipped, untrained
from tests.processes import run
from tests.teaching import attack, windows

BRIEF = TrainingPlan(steps=20)
FLOWERS = "flwr.serverapp.strategy"


class Changing(FedAvg):
    """Gives `change(mean)` in place of each array, and notes what it is asked."""

    def __init__(self, change=lambda array: array, note=lambda call: None):
        super().__init__()
        self.change, self.note = change, note

    def configure_train(self, server_round, arrays, config, grid):
        self.model = config["model"]
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        self.note((self.model, server_round, len(replies)))
        arrays, metrics = super().aggregate_train(server_round, replies)
        for name in list(arrays):
            arrays[name] = Array(self.change(arrays[name].numpy()))
        return arrays, metrics


def rounds(fleet, strategy):
    return list(RoundLoop(fleet.state_dir, fleet, fleet.settings, strategy=strategy).run())


def own(name, **arguments):
    path = f"{FLOWERS}:{name}"
    return OwnStrategy(path, lambda: instance(path, LearningSettings(arguments={path: arguments})), "flow")


def step(strategy, model, *updates):
    weights = [{"w": np.full(3, value, np.float32)} for value in (model, *updates)]
    return strategy.aggregate(weights[0], {str(n): (one, 1) for n, one in enumerate(weights[1:])})["w"][0]


def test_flowers_fedprox_by_its_path_gives_the_model_that_the_stock_one_gives(tmp_path):
    path, models = f"{FLOWERS}:FedProx", []
    for name in "fedprox", path:
        options = {"strategy": name, "arguments": {path: {"proximal_mu": 0.0001}}, "rounds": 2}
        fleet = Trial(tmp_path / name, untrained(), generated(1), generated(2), local=BRIEF, **options)
        assert [(one.outcome, one.strategy) for one in fleet.run()] == [("accepted", name)] * 2
        models.append(fleet.store.global_model())
    assert same_weights(*models)


def test_an_instance_keeps_its_state_until_its_weights_are_not_built_on():
    strategy = own("FedAvgM", server_momentum=0.5)
    assert [step(strategy, 0, 1), step(strategy, 1, 2), step(strategy, 1, 2)] == [1, 2.5, 2]


def test_a_wrapped_strategy_does_not_wait_for_a_second_station():
    options = {"noise_multiplier": 0.0, "clipping_norm": 3**0.5, "num_sampled_clients": 1}
    assert step(own("DifferentialPrivacyServerSideFixedClipping", strategy=FedAvg(), **options), 0, 9) == 1


def test_a_strategy_that_waits_for_more_stations_fails(monkeypatch):
    monkeypatch.setattr(own_strategy, "MAX_POLLS", 1)
    with pytest.raises(StrategyError, match="waits for more than the 2 stations"):
        step(own("FedAvg"), 0, 1, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda array: array.missing, "AttributeError"),
        (lambda array: exit(3), "SystemExit"),
        (lambda array: array * np.nan, "must be finite"),
        (lambda array: array[:1], "of shape"),
        (lambda array: array * 100, "too large"),
    ],
)
def test_a_failure_costs_a_round_and_the_labels_stay_new(tmp_path, change, cause):
    fleet = Trial(tmp_path, untrained(), generated(1), local=BRIEF, strategy="mine:Changing", rounds=1)
    assert [one.outcome for one in rounds(fleet, Changing(change))] == ["failed"]
    assert cause in read_history(tmp_path).rounds[0].error
    assert fleet.versions() == [0] and fleet.loop().sync()
    assert [one.outcome for one in rounds(fleet, Changing)] == ["accepted"]


def test_a_module_that_has_gone_costs_a_round(tmp_path):
    (record,) = Trial(tmp_path, untrained(), generated(1), strategy="gone:Mine").run()
    assert record.outcome == "failed" and "No module named 'gone'" in record.error


def test_it_combines_the_host_model_too_and_never_sees_a_dropped_update(tmp_path):
    stations, calls = (generated(1), generated(2), Flows.of(0)), []
    fleet = Trial(tmp_path, shipped(), *stations, local=BRIEF, strategy="mine:Changing", rounds=1)
    fleet["c"].taught = windows(Model.load(DEFAULT_MODEL), attack(0), CLASSES.index("HTTPFlood"))
    fleet.tamper["b"] = changing_updates(lambda trained, given: trained * 100)
    (record,) = rounds(fleet, Changing(note=lambda call: calls.append(call)))
    assert sorted(calls) == [("flow", 1, 1), ("host", 1, 1)]
    assert (record.outcome, record.taught, list(record.dropped)) == ("accepted", ["c"], ["b"])


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        (f"{FLOWERS}:Nothing", {}, "cannot be imported: AttributeError"),
        ("json:JSONDecoder", {}, "must be a subclass of"),
        (f"{FLOWERS}:FedAvg", {"speed": 1}, "cannot be made: TypeError.*'speed'"),
    ],
)
def test_what_is_no_strategy_is_named(name, arguments, cause):
    with pytest.raises(StrategyError, match=cause):
        instance(name, LearningSettings(arguments={name: arguments}))


def test_check_looks_where_the_server_app_will(tmp_path):
    (tmp_path / "mine.py").write_text(f"from {FLOWERS} import FedAvg as Mine")
    check = "fl5g-coordinator", "run", "--check", "--strategy"
    refused = run(*check, "mine:Mine", cwd=tmp_path, check=False)
    assert refused.returncode == 1 and refused.stderr.count("\n") == 1 and "PYTHONPATH" in refused.stderr
    assert not run(*check, "mine:Mine", env=os.environ | {"PYTHONPATH": str(tmp_path)}).stderr
    assert "not one of fedavg" in run(*check, "fedavgg", check=False).stderr
