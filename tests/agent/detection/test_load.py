"""Load must not blind detection, and a limit must hold at every timing."""

import numpy as np
import pytest

from fl5g_replay.scenarios.traffic import START, Traffic, generate, in_time_order
from fl5g_shared.flows.schema import BENIGN
from fl5g_shared.rules.allow import Rule
from tests.agent.detection.loads import FLOOD_TARGETS, SYN, scans_found
from tests.agent.incidents.staging import (
    ATTACKER,
    VICTIM,
    called,
    feed,
    in_phase,
    incidents,
    new_stage,
    scenario,
    shifted,
)

STREAM = {"state": "INT", "proto": "UDP", "dport": 9999, "sent": (30_000, 100), "lasting": 5}
WEB = {"state": "FIN", "handshake": True, "sent": (6, 140), "received": (6, 900)}


def made(*traffic):
    rng = np.random.default_rng(0)
    return in_time_order([generate(each, rng) for each in traffic])


def found(flows):
    return incidents(flows, called(flows, BENIGN))


@pytest.mark.parametrize("target", FLOOD_TARGETS)
def test_slow_scans_are_found_beside_a_flood(target):
    assert 49 <= scans_found(target, 1000, 400) <= 50


def test_a_flood_is_told_after_400_scanners():
    scans = Traffic(
        "11.0.0.0/8", "12.0.0.0/8", 401 * 30, 300, sources=401, targets=401, dport=(1, 1024), **SYN
    )
    alerts = found(made(scans, Traffic(ATTACKER, VICTIM, 1000, 5, start=305, **SYN)))
    assert [alert.victim for alert in alerts if alert.kind == "flood"] == [VICTIM]


@pytest.mark.parametrize("sources", [1, 6000])
@pytest.mark.parametrize(("network", "targets"), [("10.64.0.0/19", 6000), ("12.0.0.0/8", 10**7)])
def test_6000_victims_fold_and_what_comes_next_is_told(network, targets, sources):
    storm = Traffic("11.0.0.0/8", network, 6000, 30, sources=sources, targets=targets, **STREAM)
    flows = made(storm, Traffic(ATTACKER, VICTIM, 1, 1, start=40, **STREAM))
    engine, scan = new_stage(), shifted(scenario("syn-scan"), 45)
    opened = in_phase("open", feed(engine, flows, called(flows, BENIGN)) + feed(engine, scan))
    assert 3 <= len(opened) <= 300
    assert [(alert.kind, alert.victim) for alert in opened[-2:]] == [("flood", VICTIM), ("scan", VICTIM)]


def test_a_pulsing_flood_is_one_incident():
    bursts = (Traffic(ATTACKER, VICTIM, 600, 5, start=150 * n, **SYN) for n in range(6))
    (alert,) = found(made(*bursts, Traffic("10.45.0.0/16", VICTIM, 900, 900, sources=40, **WEB)))
    assert alert.totals.flows == 3600


@pytest.mark.parametrize("start", [0, 8])
def test_an_open_incident_never_counts_an_allowed_source(start):
    engine = new_stage([Rule("10.45.2.93", "source")])
    flows = made(
        Traffic(ATTACKER, VICTIM, 400, 10, **SYN), Traffic("10.45.2.93", VICTIM, 800, 10, start=start, **SYN)
    )
    (alert,) = in_phase("close", feed(engine, flows) + engine.close_all(0))
    assert (alert.totals.flows, alert.top_sources) == (400, (ATTACKER,))


@pytest.mark.parametrize(
    "name", ["syn-flood", "syn-flood-spoofed", "udp-flood-one-flow", "dns-reflection", "carpet-bombing"]
)
def test_early_reports_open_the_incident_and_are_not_counted_twice(name):
    flows, engine = scenario(name), new_stage()
    first = flows.take(np.flatnonzero(flows["StartTime"] < flows["StartTime"][0] + 4))
    (opened,) = engine.observe(first, called(first, BENIGN), "test", 0, 0, early=True)
    (closed,) = feed(engine, flows, called(flows, BENIGN)) + engine.close_all(0)
    assert closed.incident_id == opened.incident_id
    assert closed.totals == found(flows)[0].totals


@pytest.mark.parametrize(
    ("limit", "seconds", "target", "more"),
    [
        (200, 10, VICTIM, SYN),
        (20, 900, VICTIM, {**SYN, "dport": (1, 1024)}),
        (24, 900, "10.45.8.0/24", {**SYN, "targets": 254}),
        (111, 10, VICTIM, WEB),  # the first is like no other
        (41, 300, VICTIM, {**WEB, "dport": 22}),
    ],
)
@pytest.mark.parametrize("phase", [0, 0.33, 0.97])
def test_a_limit_holds_at_every_timing(limit, seconds, target, more, phase):
    for count, expected in (limit, 1), (limit - 1, 0):
        flows = made(Traffic(ATTACKER, target, count, seconds, **more))
        flows["StartTime"][:] = START + seconds * (phase + np.linspace(0, 0.999, count))
        assert len(found(flows)) == expected
