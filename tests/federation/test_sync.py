"""Reports and reviews, between real agents and the real gateway, which runs in this process."""

import json
import time
from contextlib import ExitStack, contextmanager

import pytest

from fl5g_agent.federation.syncer import Syncer
from fl5g_agent.settings import AgentSettings
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.fleet import queries
from fl5g_coordinator.fleet.queries import Filter
from fl5g_coordinator.gateway import server
from fl5g_coordinator.gateway.app import Gateway
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_shared.net import Address
from tests.fleet import Fleet
from tests.teaching import monitor, recent


@contextmanager
def gateway(fleet):
    with ExitStack() as stack:
        (scratch := fleet.folder / "scratch").mkdir(exist_ok=True)
        coordinator = Coordinator(fleet.home, CoordinatorSettings(), scratch)
        port = stack.enter_context(server.listen_on(Address.parse(fleet.address)))
        certificate = pki.certificate_file(fleet.home)
        stack.enter_context(server.HttpsServer(Gateway(coordinator).app(), port, certificate))
        yield coordinator


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Each station has an incident from while the coordinator was away."""
    with Fleet(tmp_path_factory.mktemp("sync")) as fleet:
        for name, settings in ("a", ""), ("b", 'share = ["sources"]\naccept_reviews = false'):
            fleet.enroll(name)
            fleet.start_station(name, f"[federation]\nnice = 19\n{settings}")
            fleet.send(name, recent(monitor(0 if name == "a" else 1)))
            fleet.wait(lambda name=name: fleet.agent(name)["sync"]["waiting"])
        yield fleet


def reports(fleet):
    with queries.reading(fleet.home) as read:
        return {each.station: each.report for each in read.incidents(Filter(), 10)}


def both(fleet):
    return fleet.wait(lambda: len(found := reports(fleet)) == 2 and found)


def stored(fleet, name):
    return json.loads(fleet.at(name, "incidents", "list", "--json").stdout)[0]


def test_reports_wait_out_a_partition_and_name_only_what_the_station_allows(fleet):
    with gateway(fleet) as coordinator:
        found, a, b = both(fleet), stored(fleet, "a"), stored(fleet, "b")
        fleet.wait(lambda: coordinator.fleet.station("a").health.received == fleet.agent("a")["received"])
    assert (found["a"].id, found["a"].kind, found["a"].class_name) == (a["id"], "scan", a["class"])
    assert a["source"] in a["reason"] and "for one host" in found["a"].reason and found["a"].flows > 0
    assert found["b"].sources == (b["source"],) and not found["b"].victim
    state = b"".join(path.read_bytes() for path in fleet.home.rglob("*") if path.is_file())
    for hidden in a["source"], a["victim"].partition("/")[0], b["victim"].partition("/")[0]:
        assert hidden.encode() not in state


def test_a_coordinator_that_has_lost_its_store_is_sent_everything_again(fleet):
    with gateway(fleet):
        before = both(fleet)
    (fleet.home / "incidents.db").write_bytes(b"damaged" * 1000)
    with gateway(fleet):
        assert {each.id for each in both(fleet).values()} == {each.id for each in before.values()}


def test_a_review_is_carried_out_at_its_station_unless_that_refuses(fleet):
    def outcome(name):
        with queries.reading(fleet.home) as read:
            return [each.error for each in read.reviews(name, found[name].id)[:1]]

    with gateway(fleet) as coordinator:
        found = both(fleet)
        for name, report in found.items():
            ask = coordinator.fleet.incidents.request_review
            ask(name, report.id, "dismiss", "kim", "our monitor", "", time.time())
        fleet.wait(lambda: None not in outcome("a") + outcome("b"))
        assert outcome("a") == [""] and "takes no reviews" in outcome("b")[0]
        assert reports(fleet)["a"].judgement == "dismiss" and reports(fleet)["b"].judgement is None
        [label] = json.loads(fleet.at("a", "label", "list", "--json").stdout)
        assert (label["incident"], label["note"]) == (found["a"].id, "kim, at the console: our monitor")
        fleet.at("a", "label", "withdraw", label["id"])
        fleet.wait(lambda: reports(fleet)["a"].judgement is None)


def test_a_failed_review_quotes_nothing_from_the_stations_allow_rules(fleet):
    def errors():
        with queries.reading(fleet.home) as read:
            return [each.error for each in read.reviews("a", incident)[:1] if each.error]

    with gateway(fleet) as coordinator:
        incident, rules = both(fleet)["a"].id, fleet.folder / "a" / "allow.toml"
        rules.write_text('[[allow]]\naddress = "10.45.0,7"\ndirection = "source"')
        coordinator.fleet.incidents.request_review("a", incident, "dismiss", "kim", "", "", time.time())
        [error] = fleet.wait(errors)
        rules.unlink()
    assert "allow rules" in error and "10.45" not in error


def test_a_coordinator_that_cannot_store_still_hears_its_stations_and_loses_nothing(fleet):
    store = fleet.home / "incidents.db"
    with gateway(fleet):
        before = both(fleet)
    with gateway(fleet) as coordinator:
        with coordinator.fleet.incidents._lock:
            store.unlink()
            store.mkdir()
        coordinator.fleet.incidents.identity = "another"  # so that every station has news
        fleet.wait(lambda: "cannot store" in (fleet.agent("a")["sync"]["error"] or ""))
        assert coordinator.fleet.station("a").is_up(time.time())
        store.rmdir()
        assert {each.id for each in both(fleet).values()} == {each.id for each in before.values()}
        fleet.wait(lambda: fleet.agent("a")["sync"]["error"] is None)


def test_a_station_is_heard_once_it_has_started_even_if_its_incidents_cannot_be_read(fleet):
    fleet.enroll("c")
    (fleet.folder / "c" / "labels.db").write_bytes(b"damaged" * 1000)
    with gateway(fleet) as coordinator, Syncer(fleet.folder / "c", AgentSettings()) as syncer:
        fleet.wait(lambda: coordinator.fleet.station("a").policy)
        assert coordinator.fleet.station("c").policy is None
        syncer.wake()
        fleet.wait(lambda: "labels.db is damaged" in (syncer.status()["error"] or ""))
        assert coordinator.fleet.station("c").health.failing == ("reports",)
