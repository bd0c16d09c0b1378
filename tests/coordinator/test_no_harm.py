"""Long learning runs on the real rows, with default settings. `-s` prints the figures in docs/learning.md."""

import numpy as np
import pytest

from fl5g_coordinator.training import validation
from fl5g_lab.labelled import live_rows
from fl5g_shared.federation import messages
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import BENIGN, CLASSES, Cause, Proto, State
from fl5g_shared.training.dataset import Dataset, Examples
from fl5g_shared.training.hiding import FORMATS, hide
from fl5g_shared.training.synthetic import synthetic_class
from fl5g_shared.training.validation import score
from tests.learning import Trial, changing_updates, shipped, untrained

POINT = 0.01


@pytest.fixture(scope="module")
def stations(data):
    return [live_rows([path]).flows for path in sorted(data.glob("5g-nidd/*.csv"))]


@pytest.fixture(scope="module")
def ordinary(data):
    return load_flows(sorted(data.glob("flows/benign/*.csv"))).labelled(BENIGN)


@pytest.fixture(scope="module")
def dealt(stations):
    """Five stations' rows, and the fifth of the sample that neither they nor the shipped model trained on."""
    rows = Flows.concat(stations)
    test = np.arange(len(rows)) % 5 == 4
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(~test))
    return [rows.take(part) for part in np.array_split(shuffled, 5)], rows.take(test)


def scores(model, flows):
    return score(model, Examples.of(flows))


def test_two_untrained_stations_reach_95_percent_in_three_rounds(tmp_path, stations):
    fleet = Trial(tmp_path, untrained(), *stations)
    records = fleet.run()
    print([f"{record.accuracy:.2%}" for record in records])
    assert [(record.outcome, record.refusals) for record in records[:3]] == [("accepted", {})] * 3
    assert records[0].previous_accuracy < 0.3 and records[2].accuracy >= 0.95
    assert len(records) < fleet.settings.rounds


def test_training_on_5g_nidd_does_not_bring_false_alarms_on_ordinary_traffic(tmp_path, stations, ordinary):
    """Nor does training on whole records undo what the model knows of other formats."""
    fleet = Trial(tmp_path, shipped(), *stations, min_rounds=10)
    fleet.run()
    before, after = (scores(model, ordinary).false_alarm_rate for model in (shipped(), fleet["a"].model))
    print(f"ordinary flows flagged: {before:.2%} -> {after:.2%}")
    assert fleet.versions() == [10, 10] and after <= 0.02
    assert fleet["a"].model.info.takes_partial
    for name, hidden in FORMATS.items():
        attacks, others = hide(Flows.concat(stations), *hidden), hide(ordinary, *hidden)
        before, after = (
            np.array([scores(model, attacks).attack_recall, scores(model, others).false_alarm_rate])
            for model in (shipped(), fleet["a"].model)
        )
        print(f"{name}: attack recall and ordinary flows flagged: {before.round(3)} -> {after.round(3)}")
        assert after[0] >= before[0] - 2 * POINT and after[1] <= before[1] + 2 * POINT


@pytest.mark.parametrize("name", ["UDPFlood", "SlowrateDoS"])
def test_a_station_learns_a_class_that_only_the_other_has_seen(tmp_path, dealt, name):
    parts, test = dealt
    label = CLASSES.index(name)
    teacher, pupil = Flows.concat(parts[:3]), Flows.concat(parts[3:])
    pupil = pupil.take(pupil.label != label)
    fleet = Trial(tmp_path, untrained(), teacher.take(teacher.label != label), pupil)
    fleet.run()
    assert scores(fleet["b"].model, test).recall[name] < 0.5
    fleet["a"].rows = Dataset.of(teacher)
    records = fleet.run()
    recall = scores(fleet["b"].model, test).recall[name]
    print(f"{name}: {recall:.1%} after {len(records)} rounds")
    assert recall >= 0.95 and not any(record.dropped for record in records)


def telemetry(size, rng):
    """Generated: small one-way datagrams from afar, much like a UDP scan."""
    columns = {"SrcBytes": rng.integers(50, 59, size), "sTtl": rng.integers(47, 51, size)}
    return Flows.of(size, Proto=Proto.UDP, State=State.INT, SrcPkts=1, Class=BENIGN, **columns)


def keep_alives(size, rng):
    """Generated: a few bytes now and then on a held connection, much like a slow attack."""
    packets = rng.integers(2, 4, size)
    sent = {
        "SrcPkts": packets,
        "SrcBytes": packets * rng.integers(76, 80, size),
        "Dur": rng.uniform(2, 5, size),
    }
    path = {"SynAck": 0.002, "AckDat": 0.013, "SrcWin": 64256, "DstWin": 65024, "sTtl": 63}
    kind = {"Proto": Proto.TCP, "State": State.CON, "Cause": Cause.STATUS, "Class": BENIGN}
    return Flows.of(size, DstPkts=packets, DstBytes=packets * 66, **sent, **path, **kind)


@pytest.mark.parametrize("kind", [telemetry, keep_alives])
@pytest.mark.parametrize("setting", ["in a full buffer", "the only labels", "among five stations"])
def test_a_false_alarm_marked_at_one_station_stops_at_another(tmp_path, dealt, kind, setting):
    (parts, test), rng = dealt, np.random.default_rng(0)
    marked, later, busy = kind(30, rng), kind(300, rng), synthetic_class("Benign", rng, 10_000)
    buffers = {
        "in a full buffer": [Flows.concat([*parts[:3], busy, marked]), Flows.concat([*parts[3:], busy])],
        "the only labels": [marked, Flows.of(0)],
        "among five stations": [marked, *parts[:4]],
    }
    fleet = Trial(tmp_path, shipped(), *buffers[setting])
    records = fleet.run()
    before, after = (scores(model, later).false_alarm_rate for model in (shipped(), fleet["b"].model))
    recall = scores(fleet["b"].model, test).attack_recall
    print(f"flagged: {before:.0%} -> {after:.0%} in {len(records)} rounds; attack recall {recall:.2%}")
    assert before > 0.9 and after <= 0.02 and recall >= 0.99
    assert not any(record.dropped for record in records)


def test_the_one_station_in_five_with_a_new_class_survives_review(tmp_path, dealt, monkeypatch):
    parts, test = dealt
    without = [part.take(part.label != CLASSES.index("SYNFlood")) for part in parts]
    fleet = Trial(tmp_path, untrained(), *without)
    fleet.run()
    fleet["e"].rows = Dataset.of(parts[4])
    monkeypatch.setattr(validation, "outliers", lambda _: ["e"])
    assert not any(record.dropped for record in fleet.run())
    assert any(isinstance(request, messages.EvaluateRequest) for request in fleet.requests)
    assert scores(fleet["a"].model, test).recall["SYNFlood"] >= 0.95


@pytest.mark.parametrize("source", ["5G-NIDD's Benign", "ordinary", "UDPFlood"])
def test_twenty_rounds_of_one_class_erase_nothing(tmp_path, dealt, ordinary, source):
    parts, test = dealt
    rows = ordinary if source == "ordinary" else Flows.concat(parts)
    rows = rows.take(rows.label == (CLASSES.index(source) if source in CLASSES else BENIGN))
    half = np.arange(len(rows)) % 2 == 0
    fleet = Trial(tmp_path, shipped(), rows.take(half), rows.take(~half), min_rounds=10)
    outcomes = [record.outcome for record in fleet.run() + fleet.run()]
    before, after = scores(shipped(), test), scores(fleet["a"].model, test)
    print(f"attack recall {before.attack_recall:.2%} -> {after.attack_recall:.2%}", end="; ")
    print(f"accuracy {before.accuracy:.2%} -> {after.accuracy:.2%}")
    assert outcomes == ["accepted"] * 20
    assert after.attack_recall >= before.attack_recall - POINT and after.accuracy >= before.accuracy - POINT
    assert scores(fleet["a"].model, ordinary).false_alarm_rate <= 0.02


UPDATES = {
    "NaN": lambda trained, _: trained * np.nan,
    "100x": lambda trained, given: given + 100 * (trained - given),
}
LABELS = {
    "every label flipped": lambda labels: (labels + 1) % len(CLASSES),
    "one attack called Benign": lambda labels: np.where(labels == CLASSES.index("HTTPFlood"), BENIGN, labels),
}


@pytest.fixture(scope="module", params=[untrained, shipped])
def honest(request, tmp_path_factory, dealt):
    """A first model, and the accuracy that five honest stations reach from it."""
    fleet = Trial(tmp_path_factory.mktemp("honest"), request.param(), *dealt[0])
    assert not any(record.dropped for record in fleet.run())
    return fleet.first, scores(fleet["a"].model, dealt[1]).accuracy


@pytest.mark.parametrize("poison", [*UPDATES, *LABELS])
def test_one_poisoned_station_in_five_costs_at_most_a_point(tmp_path, dealt, honest, poison):
    (parts, test), (first, expected) = dealt, honest
    last = parts[4].labelled(LABELS[poison](parts[4].label)) if poison in LABELS else parts[4]
    fleet = Trial(tmp_path, first, *parts[:4], last)
    if poison in UPDATES:
        fleet.tamper["e"] = changing_updates(UPDATES[poison])
    records = fleet.run()
    accuracy = scores(fleet["a"].model, test).accuracy
    dropped = sum("e" in record.dropped for record in records)
    print(f"accuracy {accuracy:.2%}, against {expected:.2%}; dropped in {dropped} of {len(records)} rounds")
    assert accuracy >= expected - POINT
    assert {name for record in records for name in record.dropped} == {"e"}
