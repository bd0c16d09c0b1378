"""Each generated scenario raises just the incidents that its data file expects."""

from dataclasses import replace
from ipaddress import IPv6Address, ip_address, ip_network

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from fl5g_replay.scenarios.station import ATTACKS, benign_stream, station_stream
from fl5g_replay.scenarios.traffic import Scenario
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
VARIED = [
    "camera",
    "quic-upload-seen-one-way",
    "quic-acks-seen-one-way",
    "quic-clients-seen-one-way",
    "modbus-one-device",
    "modbus-many-devices",
    "dead-broker",
    "nat-gateway",
    "syn-flood-brief",
    "udp-flood-after-a-request",
    "udp-flood-from-port-443",
    "reflection-victim-ends-in-255",
    "echo-reply-flood",
    "carpet-bombing",
    "password-guessing",
    "pfcp-flood",
    "slowloris",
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


def over_ipv6(flows):
    """Each source gets a /64 of its own, and each /24 of victims shares one."""

    def moved(addresses, shift):
        numbers = (int(ip_address(each)) for each in addresses.to_pylist())
        return pa.array([str(IPv6Address(0x20010DB8 << 96 | n >> shift << 64 | n & 255)) for n in numbers])

    flows["SrcBytes"][:] += 20 * flows["SrcPkts"]
    flows["DstBytes"][:] += 20 * flows["DstPkts"]
    return replace(flows, src=moved(flows.src, 0), dst=moved(flows.dst, 8))


@pytest.mark.parametrize("name", VARIED)
@pytest.mark.parametrize("rate", [0.5, 2])
def test_over_ipv6_out_of_order_and_at_another_rate(name, rate):
    def scaled(traffic):
        if traffic.lasting < 5:
            return msgspec.structs.replace(traffic, seconds=traffic.seconds / rate)
        sent, received = ((rate * packets, size) for packets, size in (traffic.sent, traffic.received))
        return msgspec.structs.replace(traffic, sent=sent, received=received)

    rng = np.random.default_rng(2)
    flows = over_ipv6(Scenario(tuple(map(scaled, SCENARIOS[name].traffic))).flows(rng))
    flows = flows.take(np.argsort(flows["StartTime"] + rng.uniform(0, 5, len(flows))))
    found = incidents(flows, called(flows, BENIGN))
    assert [each.attack.value.title for each in found] == [each.signature for each in SCENARIOS[name].expect]
