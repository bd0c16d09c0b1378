"""The host model's decisions, and what one labelled example teaches it. All traffic here is generated."""

import numpy as np
import pytest

from benchmarks.teaching import attack, monitor, taught
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_replay.scenarios.station import benign_stream
from fl5g_replay.scenarios.traffic import START
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model import host
from fl5g_shared.model.host import HARMLESS, HostModel, HostParameters, OwnClass
from fl5g_shared.training.export import export_host
from fl5g_shared.training.teaching import rejection_reason
from tests.agent.incidents.staging import SCENARIOS, feed, in_phase, inside, new_stage, scenario, shifted

REQUESTS = "like HTTP requests"


def opened(flows, model, batch=10_000):
    engine = new_stage()
    engine.decisions.model = model
    return in_phase("open", feed(engine, flows, batch=batch) + engine.close_all(0)), engine


def always(code):
    weights = {name: np.zeros_like(array) for name, array in HostModel.shipped().parameters.weights.items()}
    weights["output.bias"][code] = 20
    return HostParameters(weights, (OwnClass("Scraper", "abuse"),))


@pytest.fixture(scope="module")
def knows_requests():
    return taught(attack(REQUESTS, np.random.default_rng(0), 0), CLASSES.index("HTTPFlood"))


@pytest.fixture(scope="module")
def suppresses_all():
    return HostModel(export_host(always(HARMLESS)))


def test_the_shipped_model_changes_no_scenario():
    for name, each in SCENARIOS.items():
        found, _ = opened(scenario(name), HostModel.shipped())
        assert sorted(alert.attack.value.title for alert in found) == sorted(
            e.signature for e in each.expect
        ), name


def test_one_example_finds_its_like_at_other_addresses(knows_requests):
    rng = np.random.default_rng(1)
    assert rejection_reason(knows_requests.parameters) == ""
    for flows in (attack(REQUESTS, rng) for _ in range(7)):
        assert opened(flows, HostModel.shipped())[0] == []
        (alert,), _ = opened(flows, knows_requests)
        assert (alert.rule, alert.class_name, alert.victim) == (
            "host-model",
            "HTTPFlood",
            flows.dst[0].as_py(),
        )
        assert sum(name in alert.reason for name in host.HOST_FEATURES) >= 3


def test_it_does_not_depend_on_how_the_input_is_cut(knows_requests):
    rng = np.random.default_rng(2)
    flows = inside(benign_stream(rng, 3000, 300), attack(REQUESTS, rng))
    (one,), (other,) = (opened(flows, knows_requests, batch)[0] for batch in (7, 5000))
    assert (one.totals, one.victim) == (other.totals, other.victim)


def test_a_dismissed_monitor_quiets_its_like_and_stays_listed():
    rng = np.random.default_rng(3)
    model, other = taught(monitor(rng), HARMLESS), monitor(rng, hosts=140, period=60)
    assert len(opened(other, HostModel.shipped())[0]) == 1
    found, engine = opened(other, model)
    assert (found, rejection_reason(model.parameters)) == ([], "")
    assert (
        engine.status()["suppressed"] == sum(each["matches"] for each in engine.decisions.listed.values()) > 0
    )


@pytest.mark.parametrize(
    "name", ["syn-flood", "udp-flood-one-flow", "syn-scan-100-ports", "ssh-sweep", "ping-sweep"]
)
def test_no_model_hides_a_firm_rule_or_a_scan_that_never_comes_round_again(name, suppresses_all):
    found, _ = opened(scenario(name), suppresses_all)
    assert [alert.attack.value.title for alert in found] == [
        each.signature for each in SCENARIOS[name].expect
    ]


def after_an_idle_close(flows, model):
    """An engine that has suppressed the scan among these flows, and then closed a flood for lack of input."""
    engine = new_stage()
    engine.decisions.model = model
    (flood,) = in_phase("open", feed(engine, inside(flows, scenario("syn-flood-brief"), after=0)))
    assert engine.status()["suppressed"] and flood.kind == "flood"
    assert [alert.phase for alert in engine.tick(31)] == ["close"]
    return engine


@pytest.mark.parametrize("wait", ["wall clock", "flow time", "end of input"])
def test_an_idle_close_does_not_hide_a_suppressed_scan(suppresses_all, wait):
    rounds = monitor(np.random.default_rng(3))
    first = rounds.take(rounds["StartTime"] < START + 20)
    engine = after_an_idle_close(first, suppresses_all)
    if wait == "flow time":
        later = feed(engine, shifted(benign_stream(np.random.default_rng(0), 2000, 700), 60), now=40)
    else:
        later = engine.tick(601) if wait == "wall clock" else engine.close_all(40)
    (scan,) = in_phase("open", later)
    assert scan.kind == "scan" and scan.totals.flows >= IncidentSettings().sweep_hosts


def test_a_monitor_that_comes_round_after_an_idle_close_stays_suppressed(suppresses_all):
    rounds = monitor(np.random.default_rng(3))
    first = rounds["StartTime"] < START + 20
    engine = after_an_idle_close(rounds.take(first), suppresses_all)
    assert feed(engine, rounds.take(~first), now=40) + engine.close_all(700) == []


def test_a_learnable_rule_can_be_suppressed_but_no_station_takes_such_a_model(suppresses_all):
    assert opened(scenario("slowloris"), suppresses_all)[0] == []
    assert "suppress" in rejection_reason(suppresses_all.parameters)
    assert "ordinary" in rejection_reason(always(1))
    assert "no longer find" in rejection_reason(always(0))


def test_an_alert_carries_the_operators_own_class():
    (alert,), _ = opened(
        attack(REQUESTS, np.random.default_rng(4)), HostModel(export_host(always(host.FIRST_OWN)))
    )
    assert (alert.class_name, alert.kind) == ("Scraper", "abuse")
