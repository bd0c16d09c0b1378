"""The host model in rounds, with all stations in one process."""

import numpy as np
import pytest
from msgspec import structs

from fl5g_coordinator.training.model_store import ModelStore
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import messages, station
from fl5g_shared.federation.plan import TrainingPlan
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.host import FIRST_OWN, HARMLESS, MOST_OWN, OwnClass
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.training.teaching import is_right
from tests.learning import Trial, changing_updates, generated, same_weights, shipped
from tests.teaching import alerts, attack, monitor, windows

NOTHING = Flows.of(0)
SCRAPER = OwnClass("Scraper", "abuse")
BRIEF = TrainingPlan(steps=40)


@pytest.fixture(scope="module")
def default():
    return Model.load(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def lesson(default):
    return windows(default, attack(0), CLASSES.index("HTTPFlood"))


def found(model):
    return sum(bool(alerts(model, attack(number))) for number in range(1, 8))


def blind(host):
    """Host weights that call nothing an attack."""
    bias = host.weights["output.bias"].copy()
    bias[0] += 30
    return host.weights | {"output.bias": bias}


def test_what_two_stations_of_twenty_are_taught_the_last_one_knows(tmp_path, default, lesson):
    fleet = Trial(tmp_path, shipped(), NOTHING, NOTHING)
    for number in range(18):
        fleet.join(f"idle{number}", NOTHING)
    monitors = [monitor(1, 60, 20), monitor(2, 120, 60), monitor(3, 100, 15)]
    assert found(default) == 0 and all(alerts(default, flows) for flows in monitors)
    fleet["a"].taught, fleet["b"].taught = lesson, windows(default, monitor(0), HARMLESS)
    assert fleet.loop().sync()
    records = fleet.run()
    print([(record.outcome, record.taught) for record in records])
    assert records[0].taught == ["a", "b"] and len(records) <= 6 and not fleet.loop().sync()
    assert same_weights(fleet["idle17"].model, shipped())
    taught = Model.load(fleet["idle17"].model.to_onnx())
    assert found(taught) >= 6 and not any(alerts(taught, flows) for flows in monitors)


@pytest.mark.parametrize("fault", ["dropped", "refused"])
def test_a_bad_flow_update_does_not_hold_the_host_model_back(tmp_path, lesson, fault):
    def refusing(request, reply):
        if isinstance(request, messages.DeployRequest) and not same_weights(request.model, shipped()):
            return structs.replace(reply, refusal="it is worse")
        return reply

    fleet = Trial(tmp_path, shipped(), generated(1), NOTHING, local=BRIEF, rounds=1)
    fleet["a"].taught = lesson
    poisoned = changing_updates(lambda trained, _: trained * np.nan)
    fleet.tamper = {"a": poisoned} if fault == "dropped" else {"b": refusing}
    (record,) = fleet.run()
    assert (record.outcome, record.taught) == ("accepted", ["a"]) and record.dropped | record.refusals
    assert same_weights(fleet["b"].model, shipped()) and is_right(fleet["b"].model.host, lesson)[-1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (blind, "would no longer find"),
        (lambda host: {name: array[1:] for name, array in host.weights.items()}, "not those of"),
        (lambda host: {name: array * 9 for name, array in host.weights.items()}, "too large"),
    ],
)
def test_a_bad_host_update_alone_is_dropped(tmp_path, change, reason):
    def tamper(request, reply):
        training = isinstance(reply, messages.TrainReply)
        return structs.replace(reply, host=change(request.model.host_in_use)) if training else reply

    fleet = Trial(tmp_path, shipped(), generated(1), local=BRIEF, rounds=1)
    fleet.tamper["a"] = tamper
    (record,) = fleet.run()
    assert (record.outcome, record.trained, record.taught) == ("accepted", ["a"], [])
    assert reason in record.dropped["a"] and reason in fleet.record("a").last_error
    assert fleet.store.global_model().host is None


def test_a_station_without_labels_refuses_a_blind_host_model(tmp_path):
    fleet = Trial(tmp_path, shipped(), NOTHING)
    offered = shipped().with_host(weights=blind(shipped().host_in_use)).issued("test", 1)
    reply = messages.decode_reply(
        station.answer(messages.encode(messages.DeployRequest(offered)), fleet["a"])
    )
    assert reply.host_refused and "would no longer find" in reply.refusal and fleet["a"].model.host is None


def test_an_own_class_arrives_without_a_round_is_in_alerts_and_survives_a_rollback(tmp_path, lesson):
    fleet = Trial(tmp_path, shipped(), NOTHING, NOTHING)
    fleet.store.add_class(SCRAPER)
    assert not fleet.loop().sync() and fleet["b"].model.host.classes == (SCRAPER,)
    fleet["a"].taught = lesson._replace(y=np.full_like(lesson.y, FIRST_OWN))
    fleet.run()
    (alert,) = alerts(Model.load(fleet["b"].model.to_onnx()), attack(1))
    assert (alert.own_class, alert.kind) == ("Scraper", "abuse")
    fleet.store.rollback(0)
    fleet.loop().sync()
    assert fleet["b"].model.host.classes == (SCRAPER,)
    assert same_weights(fleet["b"].model.host, shipped().host_in_use)


def test_a_station_that_took_a_version_without_its_host_model_gets_it_again(tmp_path):
    fleet = Trial(tmp_path, shipped(), NOTHING)
    fleet["a"].model = shipped().issued("test", fleet.store.add_class(SCRAPER))
    fleet.loop().sync()
    assert fleet["a"].model.host.classes == (SCRAPER,)


def test_the_class_commands(operator, home):
    assert "model 1" in operator("class", "add", "Scraper", "--kind", "abuse")
    assert operator("class", "list", "--json") == '[{"name": "Scraper", "kind": "abuse"}]\n'
    for name in "scraper", "httpflood", "Benign", "two words", "":
        with pytest.raises(Fl5gError, match=r"already|not a class name"):
            operator("class", "add", name, "--kind", "scan")
    for number in range(1, MOST_OWN):
        operator("class", "add", f"Own{number}", "--kind", "scan")
    with pytest.raises(Fl5gError, match="can have 8"):
        operator("class", "add", "Ninth", "--kind", "scan")
    with pytest.raises(Fl5gError, match="not this federation's"):
        ModelStore(home).reseed(shipped().with_host(classes=(OwnClass("Other", "scan"),)))
    with pytest.raises(Fl5gError, match="no earlier model"):  # all have the weights of version 0
        operator("model", "rollback")
