"""The life of an incident, and what it must not depend on."""

import json
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl5g_agent.detection.addresses import from_words, to_words
from fl5g_agent.detection.engine import MOST_ORIGINS
from fl5g_agent.incidents.eve import to_eve
from fl5g_replay.scenarios.station import benign_stream, station_stream
from fl5g_replay.scenarios.traffic import Traffic, generate, hosts, in_time_order
from fl5g_shared.cli.config import Duration
from fl5g_shared.flows.batch import COUNTS, NUMBERS, Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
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

YEAR = 365 * 86_400


def flood(flows, seconds, **more):
    traffic = Traffic(
        **{"source": ATTACKER, "target": VICTIM, "state": "REQ", **more}, flows=flows, seconds=seconds
    )
    return generate(traffic, np.random.default_rng(0))


def ordinary(size, seconds):
    return benign_stream(np.random.default_rng(0), size, seconds)


def without_addresses(flows):
    return replace(flows, src=pa.repeat("", len(flows)), dst=pa.repeat("", len(flows)))


@pytest.mark.parametrize("batch", [3, 97, 1000, 50_000])
def test_incidents_do_not_depend_on_how_the_input_is_cut(batch):
    def summary(batch):
        stage = new_stage(lookback=10_000)
        alerts = feed(stage, stream, batch=batch) + stage.close_all(0)
        told = [alert for alert in alerts if alert.phase != "update"]
        return [(a.phase, a.attack, a.victim, a.totals, a.first, a.last, a.reason) for a in told]

    station = station_stream(np.random.default_rng(2), 8000 if batch < 10 else 30_000)
    later = in_time_order([ordinary(3000, 600), scenario("slowloris"), shifted(scenario("ssh-sweep"), 300)])
    stream = Flows.concat([station, shifted(later, -YEAR), without_addresses(station.take(slice(3000)))])
    expected = summary(4096)
    assert len(expected) >= 2 * 11
    assert summary(batch) == expected


def test_it_opens_at_once_updates_rarely_and_closes_with_totals():
    attack, stage = flood(100_000, 3000), new_stage()
    alerts = feed(stage, in_time_order([attack, ordinary(5000, 3300)]), batch=500)
    assert [alert.phase for alert in alerts] == ["open", "update", "update", "update", "close"]
    assert len({alert.incident_id for alert in alerts}) == 1
    assert alerts[0].totals.flows < 500
    closing = alerts[-1]
    assert closing.totals.flows == closing.totals.packets_sent == closing.totals.bytes_sent / 60 > 99_500
    assert (closing.top_sources, closing.sources, closing.port, closing.proto) == ((ATTACKER,), 1, 80, "TCP")
    assert closing.last == attack["StartTime"].max()
    assert 64 < len(closing.samples) <= 256
    assert set(closing.samples.dst.to_pylist()) == {VICTIM}
    assert stage.status() | {"open": 0, "opened": 1, "closed": 1} == stage.status()


def test_it_closes_when_its_own_origin_goes_quiet():
    stage = new_stage(idle=Duration(30))
    (opening,) = feed(stage, flood(1000, 5), now=100)
    feed(stage, ordinary(100, 5), origin="another", now=125)
    assert stage.tick(129) == []
    (closing,) = stage.tick(131)
    assert (closing.phase, closing.incident_id) == ("close", opening.incident_id)
    assert closing.reason.startswith("The input went quiet")


def test_it_closes_even_if_flow_time_stands_still():
    stage, looped = new_stage(), ordinary(10, 1)
    feed(stage, flood(1000, 5))
    alerts = [alert for now in range(0, 700, 10) for alert in feed(stage, looped, now=now) + stage.tick(now)]
    assert [alert.phase for alert in alerts] == ["close"]


def test_an_attack_that_returns_is_a_new_incident():
    assert (
        len(incidents(in_time_order([flood(1000, 5), flood(1000, 5, start=400), ordinary(2000, 500)]))) == 2
    )


def test_the_same_file_replayed_alerts_every_time():
    stage, scan = new_stage(), scenario("syn-scan-100-ports")
    for _ in range(30):
        assert [alert.phase for alert in feed(stage, scan) + stage.close_all(0)] == ["open", "close"]


def test_a_hosts_usual_failures_do_not_hold_its_incident_open():
    usual = flood(9000, 900, source="10.47.0.0/16", sources=5000, sent=(2, 74), lasting=1)
    attack = flood(5000, 10, source="100.64.0.0/10", sources=5000, start=200)
    assert [alert.phase for alert in feed(new_stage(), in_time_order([usual, attack]))] == ["open", "close"]


def test_what_is_usual_for_a_host_raises_its_limit():
    """One-way reports from a fleet that grows: its full rate alerts only when it comes from nowhere."""

    def reports(step):
        fleet = {"source": "10.47.0.0/16", "sources": 60_000, "proto": "UDP", "state": "INT"}
        flows = flood(1, 1, **fleet).take(np.zeros(round(2000 * 1.3**step), int))
        flows["StartTime"][:] += 200 * step + np.linspace(0, 200, len(flows))
        return replace(flows, src=hosts("10.47.0.0/16", np.arange(len(flows))))

    assert incidents(Flows.concat([reports(step) for step in range(9)])) == []
    assert len(incidents(reports(8))) == 1


@pytest.mark.parametrize("disorder", ["shuffled", "reversed", "jumps", "wild", "time of day", "untimed"])
def test_one_flood_stays_one_incident_whatever_the_clock_does(disorder):
    rng = np.random.default_rng(0)
    stream = in_time_order([scenario("syn-flood-spoofed"), ordinary(5000, 20)])
    times, size = stream["StartTime"], len(stream)
    match disorder:
        case "shuffled":
            stream = stream.take(rng.permutation(size))
        case "reversed":
            stream = stream.take(np.arange(size)[::-1])
        case "jumps":
            times += np.resize([0, YEAR, -3600, -20 * YEAR], size // 3000 + 1).repeat(3000)[:size]
        case "wild":
            times[::50] = np.resize([0, 4e9, 1e300, -5, np.nan, np.inf], len(times[::50]))
        case "time of day":
            times[:] = (times - 5) % 86_400
        case "untimed":
            times[:] = np.nan
    assert [(alert.kind, alert.victim) for alert in incidents(stream)] == [("flood", VICTIM)]


def test_origins_do_not_share_evidence():
    stage, scan = new_stage(), scenario("syn-scan")
    parts = [scan.take(slice(start, start + 15)) for start in range(0, 300, 15)]
    assert [alert for n, part in enumerate(parts) for alert in feed(stage, part, origin=str(n))] == []


def test_verdicts_lower_the_limit_and_the_alert_says_so():
    pings = flood(600, 600, proto="ICMP", state="ECO", sent=(1, 42), received=(1, 42))
    assert incidents(pings, called(pings, BENIGN)) == []
    (alert,) = incidents(pings, called(pings, CLASSES.index("ICMPFlood")))
    assert (alert.basis, alert.shape_suffices) == ("both", False)
    (alert,) = incidents(fast := flood(1000, 5), called(fast, BENIGN))
    assert (alert.basis, alert.shape_suffices) == ("shape", True)


def test_settings_move_the_limits():
    assert incidents(scenario("syn-flood"), flood_scale=20) == []
    assert incidents(scenario("syn-scan-100-ports"), scan_ports=150) == []
    assert incidents(scenario("ssh-sweep"), sweep_hosts=300) == []
    assert incidents(scenario("slowloris"), held_connections=150) == []


def test_memory_is_flat_with_a_million_sources():
    stage, size = new_stage(), 50_000
    spoofed = flood(size, 5, source="100.64.0.0/10", sources=size)
    verdicts, used = called(spoofed, BENIGN), []
    tracemalloc.start()
    for step in range(20):
        sources = hosts("11.0.0.0/8", np.arange(size) + step * size)
        feed(stage, replace(shifted(spoofed, 5 * step), src=sources), verdicts)
        feed(stage, replace(shifted(spoofed, 5 * step), src=sources, dst=sources[::-1]), verdicts)
        used.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
    tracemalloc.stop()
    assert max(used[10:]) < max(used[:10]) + 2**20
    (alert,) = stage.close_all(0)
    assert alert.totals.flows == 1_000_000
    assert alert.sources == pytest.approx(1_000_000, rel=0.1)


def test_the_origin_heard_from_longest_ago_is_forgotten_with_a_close():
    stage, row = new_stage(), ordinary(1, 1)
    feed(stage, flood(1000, 5))
    alerts = [alert for n in range(MOST_ORIGINS) for alert in feed(stage, row, origin=str(n))]
    assert len(in_phase("close", alerts)) == 1


@given(st.integers(0, 2**32))
def test_nonsense_in_any_column_breaks_nothing(seed):
    rng, flows = np.random.default_rng(seed), station_stream(np.random.default_rng(seed), 4000)
    for name in NUMBERS:
        odd = [0, 1, 0.5, 70_000, 1e18] if name in COUNTS else [np.nan, -1, 0, 0.5, 70_000, 1e18]
        rows = rng.random(len(flows)) < rng.choice([0, 0, 0.1, 1])
        flows[name][rows] = rng.choice(odd, np.count_nonzero(rows))
    stage = new_stage()
    alerts = feed(stage, flows, called(flows, rng.integers(len(CLASSES), size=len(flows)))) + stage.close_all(
        0
    )
    assert 2 * len(in_phase("open", alerts)) == len(alerts) - len(in_phase("update", alerts))
    json.dumps([to_eve(alert, "station") for alert in alerts], allow_nan=False)


def test_an_empty_batch_is_nothing():
    assert new_stage().observe(Flows.of(0), called(Flows.of(0), BENIGN), "test", 0, 0) == []


@given(
    st.lists(
        st.ip_addresses().map(str)
        | st.ip_addresses().map(lambda a: a.exploded.upper())
        | st.ip_addresses(v=4).map("::ffff:{}".format)
        | st.text("0123456789.:af", max_size=12),
        min_size=1,
    ),
    st.integers(0, 3),
)
def test_addresses_are_read_as_the_standard_library_reads_them(texts, skipped):
    for text, words in zip(
        texts, to_words(pa.array(["x"] * skipped + texts)[skipped:]).tolist(), strict=True
    ):
        with suppress(ValueError):
            address = ip_address(text)
            assert from_words(*words) == (getattr(address, "ipv4_mapped", None) or address) or not int(
                address
            )
