from ipaddress import ip_address

import numpy as np

from fl5g_agent.detection.explain import explain
from fl5g_replay.scenarios.traffic import Traffic, generate
from tests.agent.incidents.staging import ATTACKER, VICTIM, feed, new_stage, shifted


def unanswered(source, victim, count):
    return generate(Traffic(source, victim, count, 1, dport=7000, state="INT"), np.random.default_rng(0))


def counters(engine, host):
    return {each["counter"]: each for each in explain(engine, ip_address(host))["counters"]}


def test_a_later_source_does_not_hide_a_victims_busiest():
    engine = new_stage()
    feed(engine, unanswered(ATTACKER, VICTIM, 50))
    feed(engine, shifted(unanswered("192.0.2.1", VICTIM, 1), 2))
    busiest = counters(engine, VICTIM)["pair_port.failures_10s"]
    assert (busiest["value"], busiest["flow"]) == (50, f"TCP {ATTACKER} > {VICTIM} port 7000")
    assert counters(engine, "192.0.2.2") == {}


def test_an_ipv6_source_is_its_network():
    engine = new_stage()
    feed(engine, unanswered("2001:db8:1::5", "2001:db8:2::7", 50))
    assert counters(engine, "2001:db8:1::6")["pair_port.failures_10s"]["value"] == 50
    assert counters(engine, "2001:db8:2::8") == {}
