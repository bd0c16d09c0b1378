import pytest

from fl5g_coordinator import audit
from fl5g_coordinator.fleet import incidents, queries
from fl5g_coordinator.fleet.incidents import IncidentStore
from fl5g_coordinator.fleet.queries import Filter
from fl5g_coordinator.fleet.stations import StationHealth
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.federation.sync import Health, IncidentReport, PolicyState, ReviewResult

NOW = 1_800_000_000.0


def report(name, age=0, attack="SYN flood", is_open=True, **more):
    kind = attack.split()[-1]
    return IncidentReport(name, kind, "SYNFlood", attack, "a-rule", NOW - age, NOW - age, is_open, **more)


def listed(folder, **only):
    with queries.reading(folder) as read:
        return sorted(each.report.id for each in read.incidents(Filter(**only), 1000))


def test_one_attack_at_several_stations_is_one_row(tmp_path):
    store = IncidentStore(tmp_path)
    store.add("a", [report("1", 600), report("2", 100), report("3", 90, "SYN scan")], NOW)
    store.add("b", [report("4", 30, is_open=False), report("5", 20, victim="10.0.0.1")], NOW)
    store.add("c", [report("6", 15, victim="10.0.0.1"), report("7", 10, victim="10.0.0.2")], NOW)
    with queries.reading(tmp_path) as read:
        attacks = read.attacks(Filter(), 10)
        timeline = read.timeline(Filter(), NOW - 1000, NOW, 2)
    assert [(each.first.report.id, each.stations, each.open) for each in attacks] == [
        ("7", ["c"], 1),
        ("5", ["b", "c"], 2),
        ("3", ["a"], 1),
        ("2", ["a", "b"], 1),
        ("1", ["a"], 1),
    ]
    assert timeline == [{"flood": 1}, {"flood": 5, "scan": 1}]
    assert listed(tmp_path, attack=attacks[3].number) == ["2", "4"]
    assert listed(tmp_path, station="b", is_open=False) == ["4"]
    assert listed(tmp_path, kind="scan", judged=False) == ["3"]


def test_the_store_is_bounded_at_the_cost_of_the_station_with_most(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_INCIDENTS", 100)
    store = IncidentStore(tmp_path)
    store.add("quiet", [report("old", 9000)], NOW)
    store.add("noisy", [report(f"n{age}", age) for age in range(500)], NOW)
    kept = listed(tmp_path)
    assert 90 <= len(kept) <= 100 and {"old", "n0"} <= set(kept) and "n100" not in kept
    store.prune(["quiet", "noisy"], NOW + incidents.KEEP_SECONDS - 1000)
    assert set(kept) - set(listed(tmp_path)) == {"old"}


def test_the_store_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_BYTES", 2**19)
    IncidentStore(tmp_path).add("a", [report(f"n{age}", age, reason="é" * 500) for age in range(500)], NOW)
    assert (tmp_path / "incidents.db").stat().st_size <= 2**19 and "n0" in listed(tmp_path)


def test_nothing_stays_open_after_a_restart_or_a_revocation_or_is_in_the_future(tmp_path):
    store = IncidentStore(tmp_path)
    store.add("a", [report("before", 100), report("after", 10), report("future", -9000)], NOW)
    store.add("b", [report("revoked")], NOW)
    store.request_review("b", "revoked", "dismiss", "kim", "", "", NOW)
    store.restarted("a", NOW - 50)
    store.prune(["a"], NOW)
    assert listed(tmp_path, is_open=True) == ["after", "future"] and not store.waiting_reviews("b")
    with queries.reading(tmp_path) as read:
        assert read.incident("a", "future").report.opened == NOW


def test_a_review_waits_across_a_restart_until_its_own_station_answers(tmp_path):
    store = IncidentStore(tmp_path)
    store.add("a", [report("1"), report("2", judgement="confirm")], NOW)
    review = store.request_review("a", "1", "confirm", "kim", "seen", "UDPFlood", NOW)
    for incident, refusal in ("1", "already waiting"), ("2", "already confirmed"), ("3", "no incident"):
        with pytest.raises(StateError, match=refusal):
            store.request_review("a", incident, "dismiss", "kim", "", "", NOW + 1)
    with pytest.raises(ConfigError, match="note"):
        store.request_review("a", "1", "dismiss", "kim", "x" * 501, "", NOW + 1)
    [entry] = audit.latest(tmp_path, 10)
    assert entry[2:] == ("kim", "incidents confirm", "a 1 as UDPFlood seen")
    again = IncidentStore(tmp_path)
    again.finish_reviews("b", [ReviewResult(review.number)])
    assert again.waiting_reviews("a") == (review,) and again.identity == store.identity
    again.finish_reviews("a", [ReviewResult(review.number)])
    assert not again.waiting_reviews("a")


def test_a_store_that_is_damaged_while_in_use_starts_afresh(tmp_path):
    store = IncidentStore(tmp_path)
    first = store.identity
    (tmp_path / "incidents.db").write_bytes(b"damaged" * 1000)
    with pytest.raises(StateError, match="set aside"):
        store.add("a", [report("1")], NOW)
    store.add("a", [report("1")], NOW)
    assert listed(tmp_path) == ["1"] and store.identity != first


def test_a_station_is_dropping_only_while_its_counter_rises():
    station = StationHealth()
    station.update(Health(1, received=1000, dropped=50), PolicyState(), NOW)
    assert not station.is_dropping(NOW)
    station.update(Health(1, received=2000, dropped=51), PolicyState(), NOW + 10)
    assert station.flows_per_second == 100 and station.is_dropping(NOW + 10) and station.is_up(NOW + 10)
    assert not station.is_dropping(NOW + 400) and not station.is_up(NOW + 400)
