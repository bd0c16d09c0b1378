"""Each generated scenario raises just the incidents that its data file expects."""

from ipaddress import ip_address, ip_network

import numpy as np
import pytest

from fl5g_replay.scenarios.station import ATTACKS, benign_stream, station_stream
from fl5g_shared.flows.schema import BENIGN, CLASSES
from tests.agent.incidents.staging import SCENARIOS, called, incidents, inside, scenario

# What tells these from attacks is that their sources are innocent one by one, whatever the model thinks.
DESPITE_VERDICTS = [
    "popular-server",
    "resolver",
    "dead-server",
    "push-server",
    "download",
    "speed-test",
    "multicast",
]


def check(name, found):
    expected = sorted(SCENARIOS[name].expect, key=lambda each: each.signature)
    found = sorted(found, key=lambda alert: alert.attack.value.title)
    assert [alert.attack.value.title for alert in found] == [each.signature for each in expected]
    for alert, each in zip(found, expected, strict=True):
        assert ip_address(alert.victim) in ip_network(each.victim)


@pytest.fixture(scope="module")
def background():
    return benign_stream(np.random.default_rng(1), 20_000, 600)


@pytest.mark.parametrize("name", SCENARIOS)
def test_alone_where_the_model_calls_every_flow_benign(name):
    flows = scenario(name)
    check(name, incidents(flows, called(flows, BENIGN)))


@pytest.mark.parametrize("name", SCENARIOS)
def test_among_ordinary_traffic_with_the_shipped_model(name, background):
    check(name, incidents(inside(background, scenario(name, seed=1))))


@pytest.mark.parametrize("name", DESPITE_VERDICTS)
@pytest.mark.parametrize("verdict", ["HTTPFlood", "UDPScan"])
def test_look_alikes_stay_quiet_where_the_model_flags_every_flow(name, verdict):
    flows = scenario(name)
    assert incidents(flows, called(flows, CLASSES.index(verdict))) == []


def test_a_generated_station_alerts_once_for_each_class():
    found = incidents(station_stream(np.random.default_rng(0), 8000))
    assert sorted(alert.class_name for alert in found) == sorted(ATTACKS)
