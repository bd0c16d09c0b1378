import csv

import numpy as np
import pytest

from fl5g_lab.incident_scores import is_right
from fl5g_lab.manifest import network
from fl5g_replay.scenarios.station import background_traffic
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.rules.attacks import Attack
from tests.agent.incidents import staging
from tests.agent.incidents.staging import (
    CAPTURES,
    RECORDED,
    VICTIM,
    called,
    drawn,
    in_file,
    incidents,
    inside,
)


@pytest.fixture(scope="module")
def captures(data):
    return staging.ordinary_captures(data)


@pytest.fixture(scope="module")
def busy(captures):
    return background_traffic(captures, np.random.default_rng(0), 2000, 300)


@pytest.fixture(scope="module")
def nidd(data):
    return staging.nidd_rows(data)


def test_ordinary_captures_raise_nothing_alone_in_a_row_or_looped(captures):
    assert [alert for capture in captures for alert in incidents(capture)] == []
    assert incidents(Flows.concat(captures * 30)) == []


@pytest.mark.parametrize("seconds", [3600, 300])
def test_a_crowd_raises_nothing(captures, seconds):
    assert incidents(background_traffic(captures, np.random.default_rng(1), 2000, seconds)) == []


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_attack_is_one_incident_alone_in_a_crowd_and_without_verdicts(data, busy, name):
    attack = load_flows([data / f"flows/attacks/{name}.csv"])
    for found in (
        incidents(attack),
        incidents(inside(busy, attack)),
        incidents(attack, called(attack, BENIGN)),
    ):
        assert [(alert.kind, alert.victim) for alert in found] == [RECORDED[name]]
        assert found[0].totals.flows > 0.95 * len(attack)


@pytest.mark.parametrize(("name", "tool"), CAPTURES)
def test_without_addresses_a_capture_alerts_with_its_class(nidd, name, tool):
    (flows, tools), rng = nidd, np.random.default_rng(0)
    rows, attack_rows = CAPTURES[name, tool]
    attack = drawn(flows, (flows.label == CLASSES.index(name)) & (tools == tool), attack_rows, rng)
    stream = Flows.concat([attack, drawn(flows, flows.label == BENIGN, rows - attack_rows, rng)])
    (alert,) = incidents(stream.take(rng.permutation(rows)))
    assert (alert.class_name, alert.basis, alert.victim, alert.top_sources) == (name, "verdicts", "", ())


def test_without_addresses_benign_rows_are_silent(nidd):
    flows, _ = nidd
    assert incidents(drawn(flows, flows.label == BENIGN, 200_000, np.random.default_rng(0))) == []


@pytest.mark.parametrize("station", [1, 2])
def test_a_small_station_file_alerts_for_every_class(data, station):
    found = incidents(load_flows([data / f"5g-nidd/station{station}.csv"]))
    assert sorted(alert.class_name for alert in found) == sorted(CLASSES[1:])


@pytest.mark.parametrize(("name", "tool"), CAPTURES)
def test_given_addresses_and_times_a_capture_alerts_with_its_kind(nidd, name, tool):
    (flows, tools), rng = nidd, np.random.default_rng(0)
    attack = drawn(
        flows, (flows.label == CLASSES.index(name)) & (tools == tool), CAPTURES[name, tool][1], rng
    )
    ports = (1, 10_000) if name.endswith("Scan") else 80
    found = incidents(staging.with_addresses(attack, 600, ports, rng))
    assert {(alert.kind, alert.victim) for alert in found} == {(Attack.of_class(name).value.kind, VICTIM)}
    assert max(found, key=lambda alert: alert.totals.flows).class_name == name
    assert len(found) <= 3


def test_each_prepared_case_is_one_right_incident_or_none(data):
    with (data / "cases/expected.csv").open() as expected:
        for row in csv.DictReader(expected):
            found = in_file(data / "cases" / row["file"])
            victims = [network(each) for each in row["victim"].split()]
            assert len(found) == (row["kind"] != "none"), row
            assert all(is_right(each, row["kind"], victims) for each in found), row
