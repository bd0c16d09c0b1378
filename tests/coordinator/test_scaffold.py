import itertools

import msgspec
import numpy as np
import pytest
from msgspec import structs

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training.scaffold import control_variates, shifts
from fl5g_shared.federation import messages
from fl5g_shared.federation.plan import TrainingPlan
from tests.learning import Trial, generated, untrained

ON = LearningSettings(steering=1)


def updates(**stations):
    return {name: ({"w": np.float32([value])}, share) for name, (value, share) in stations.items()}


def plain(by_station):
    return {name: float(weights["w"][0]) for name, weights in by_station.items()}


def shifts_sent(fleet):
    return [one.shift is not None for one in fleet.requests if isinstance(one, messages.TrainRequest)]


def test_a_shift_undoes_the_differences_so_far_and_all_cancel_in_the_mean():
    first = control_variates(ON, {}, updates(a=(1, 3), b=(5, 1)))
    assert plain(shifts(ON, first)) == {"a": 1, "b": -3}
    second = control_variates(ON, first, updates(a=(2, 3), b=(6, 1)))
    assert plain(shifts(LearningSettings(steering=0.5), second)) == {"a": 1, "b": -3}


def test_a_station_that_is_gone_leaves_no_pull_behind():
    first = control_variates(ON, {}, updates(a=(0, 1), b=(0, 1), gone=(9, 1)))
    assert plain(control_variates(ON, first, updates(a=(1, 1), b=(1, 1)))) == {"a": 0, "b": 0}
    assert control_variates(ON, first, updates(a=(1, 1))) == {}


@pytest.mark.parametrize("settings", [{"strategy": "median"}, {"strategy": "trimmed-mean"}, {"steering": 0}])
def test_some_settings_steer_nobody(settings):
    assert (
        control_variates(LearningSettings(**{"steering": 1, **settings}), {}, updates(a=(1, 1), b=(5, 1)))
        == {}
    )


def test_shifts_last_for_one_run(tmp_path):
    fleet = Trial(
        tmp_path, untrained(), generated(1), generated(2), local=TrainingPlan(steps=40), rounds=2, steering=1
    )
    fleet.run(), fleet.run()
    assert shifts_sent(fleet) == [False, False, True, True] * 2
    assert not fleet.store.checkpoint().optimiser.variates


def test_a_run_goes_on_from_a_checkpoint_that_records_no_control_variates(tmp_path):
    fleet = Trial(
        tmp_path, untrained(), generated(1), generated(2), local=TrainingPlan(steps=40), rounds=3, steering=1
    )
    list(itertools.islice(fleet.loop().run(), 1))
    file = tmp_path / "models" / "checkpoint"
    format_number, checkpoint = msgspec.msgpack.decode(file.read_bytes())
    del checkpoint["optimiser"]["strayed"]
    file.write_bytes(msgspec.msgpack.encode((format_number, checkpoint)))
    assert [(record.number, record.outcome) for record in fleet.run()] == [(2, "accepted"), (3, "accepted")]


def test_a_station_that_never_gives_way_draws_the_others_only_so_far():
    def pull_after_ten_rounds(settings):
        variates = {}
        for _ in range(10):
            variates = control_variates(
                settings, variates, updates(a=(0, 1), b=(0, 1), c=(0, 1), stubborn=(4, 1))
            )
        return plain(shifts(settings, variates))["a"]

    assert pull_after_ten_rounds(LearningSettings(steering=1, safeguards=False)) == 10
    assert pull_after_ten_rounds(ON) < 2


@pytest.mark.parametrize("own_steps", [0, 1])
def test_a_station_that_ignores_its_shifts_weighs_about_its_share(tmp_path, own_steps):
    """Each of four pulls on a bias of its own, so the bias shows how far that station has moved the model."""
    step, plan = 0.01, TrainingPlan(steps=1)
    fleet = Trial(
        tmp_path, untrained(), *[generated(1, 10)] * 4, local=plan, rounds=10, min_rounds=10, steering=1
    )
    bias = next(name for name in fleet.first.weights if name.endswith("bias"))

    def station(place, pull, follows):
        def tamper(request, reply):
            if not isinstance(reply, messages.TrainReply):
                return reply
            shift = request.shift if follows and request.shift else {}
            weights = {name: array + shift.get(name, 0) for name, array in request.model.weights.items()}
            weights[bias][place] += pull
            return structs.replace(reply, weights=weights)

        return tamper

    fleet.tamper = {name: station(place, own_steps * step, True) for place, name in enumerate("abc")}
    fleet.tamper["d"] = station(3, step, False)
    assert [record.outcome for record in fleet.run()] == ["accepted"] * 10
    influence = (fleet.store.global_model().weights[bias] - fleet.first.weights[bias])[3] / (10 * step / 4)
    print(f"it moved the model {influence:.2f} times its share")
    assert 0.99 < influence < 1.1
    assert shifts_sent(fleet)[4:] == [True] * 4 + [True, True, True, False] * 8
