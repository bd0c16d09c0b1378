import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from fl5g_lab.study.trials import LocalStation
from fl5g_shared.federation import messages, packing
from fl5g_shared.federation.plan import TrainingPlan
from fl5g_shared.federation.station import answer
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, Proto
from fl5g_shared.model.model import load_live
from fl5g_shared.model.weights import Scaling
from fl5g_shared.training.dataset import Dataset
from tests.learning import generated, same_weights, shipped, untrained

MODEL = shipped().issued("test", 5)
DELIVERY = messages.encode(messages.DeployRequest(MODEL.issued("test", 6)))


def station_with(flows):
    return LocalStation(Dataset.of(flows), MODEL)


def ask(station, request):
    return messages.decode_reply(answer(messages.encode(request), station))


def changed(name, value):
    return MODEL.issued("test", 6).with_weights({**MODEL.weights, name: value})


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (changed("output.bias", np.full(9, np.nan, np.float32)), "finite"),
        (changed("output.bias", np.full(9, 1e9, np.float32)), "too large"),
        (changed("output.bias", np.zeros(10, np.float32)), "not those of"),
        (changed("extra", np.zeros(1, np.float32)), "not those of"),
        (structs.replace(MODEL, info=structs.replace(MODEL.info, features=("Seq",))), "features"),
        (structs.replace(MODEL, info=structs.replace(MODEL.info, profile="paper")), "profile"),
        (structs.replace(MODEL, scaling=Scaling((0.0,), (1.0,))), "scaling"),
    ],
)
def test_an_unfit_model_is_declined_even_if_forced(model, reason):
    station = station_with(generated(1))
    for request in (
        messages.DeployRequest(model, forced=True),
        messages.TrainRequest(model, TrainingPlan(), 0, 0),
    ):
        assert reason in ask(station, request).reason
    assert station.model is MODEL


@pytest.mark.parametrize("bias", [np.full(9, np.nan, np.float32), np.zeros(10, np.float32)])
def test_an_unfit_shift_is_declined(bias):
    request = messages.TrainRequest(MODEL, TrainingPlan(), 0, 0, shift=changed("output.bias", bias).weights)
    assert "the weights are not" in ask(station_with(generated(1)), request).reason


def test_a_forced_model_whose_outputs_overflow_is_declined_without_a_hold_out():
    scaling = Scaling(MODEL.scaling.mean, (1e-38,) * len(MODEL.scaling.mean))
    model = structs.replace(MODEL.issued("test", 6), scaling=scaling)
    assert "not finite" in ask(station_with(Flows.of(0)), messages.DeployRequest(model, forced=True)).reason


def test_a_plan_that_asks_too_much_is_declined():
    request = messages.TrainRequest(MODEL, TrainingPlan(steps=10**9), 0, 0)
    assert "steps" in ask(station_with(generated(1)), request).reason


def test_another_format_is_declined_with_who_must_upgrade():
    reply = messages.decode_reply(answer(packing.pack({}, messages.FORMAT + 1), station_with(Flows.of(0))))
    assert "format 2" in reply.reason and "upgrade" in reply.reason


def test_unknown_fields_from_a_later_release_are_ignored():
    request = packing.pack({"type": "Survey", "novelty": 1}, messages.FORMAT)
    assert messages.decode_reply(answer(request, station_with(Flows.of(0)))).version == 5


@given(st.one_of(st.integers(0, 200), st.integers(-3000, -2)), st.binary(min_size=1, max_size=4))
def test_a_damaged_request_still_gets_a_reply(place, junk):
    damaged = DELIVERY[:place] + junk + DELIVERY[place + len(junk) :]
    reply = messages.decode_reply(answer(damaged, station_with(Flows.of(0))))
    assert isinstance(reply, messages.ErrorReply | messages.DeployReply)


@pytest.mark.parametrize(("flows", "reason"), [(generated(1), "hold-out"), (Flows.of(0), "built-in")])
def test_a_clearly_worse_model_is_refused_unless_an_operator_chose_it(flows, reason):
    station, blind = station_with(flows), changed("output.bias", np.eye(9, dtype=np.float32)[BENIGN] * 500)
    receipt = ask(station, messages.DeployRequest(blind))
    assert reason in receipt.refusal and receipt.status.version == 5
    assert ask(station, messages.DeployRequest(blind, forced=True)).status.version == 6


def test_an_older_version_is_refused_but_another_federations_is_not():
    station = station_with(Flows.of(0))
    assert (
        "later version" in ask(station, messages.DeployRequest(MODEL.issued("test", 4), forced=True)).refusal
    )
    assert ask(station, messages.DeployRequest(MODEL.issued("other", 1))).status.federation == "other"


def test_a_full_disk_is_reported(monkeypatch):
    def install(_):
        raise OSError("no space left on device")

    station = station_with(Flows.of(0))
    monkeypatch.setattr(station, "install", install)
    assert "no space" in messages.decode_reply(answer(DELIVERY, station)).reason


def test_a_single_labelled_flow_is_enough_to_train_on():
    update = ask(
        station_with(generated(1).take(slice(1))), messages.TrainRequest(MODEL, TrainingPlan(steps=5), 0, 0)
    )
    assert update.examples == 1 and not same_weights(MODEL.with_weights(update.weights), MODEL)


def test_a_repeated_flow_is_never_held_out():
    sizes = np.repeat(np.arange(100, 200), 12)
    flows = Flows.of(len(sizes), Proto=Proto.UDP, SrcPkts=1, SrcBytes=sizes, Class=BENIGN)
    assert len(Dataset.of(flows).held_out.y) == 0
    assert len(Dataset.of(flows.take(np.arange(0, len(sizes), 12))).held_out.y) > 0


def test_a_snapshot_becomes_the_same_model_file():
    model = untrained().issued("test", 9)
    loaded = load_live(model.to_onnx())
    assert loaded.info == model.info and same_weights(loaded, model)


def test_only_training_and_export_need_tensorflow():
    code = "import sys, fl5g_shared.federation.station; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
