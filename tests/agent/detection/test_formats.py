"""The same traffic gives the same incidents, whichever tool recorded it."""

import csv
import logging
import shutil

import numpy as np
import pytest

from fl5g_lab.manifest import read_manifest
from fl5g_replay.scenarios.station import background_traffic
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import NO_VERDICT, Handshake, Missing, Proto, State
from tests.agent.incidents import staging
from tests.agent.incidents.staging import ATTACKER, VICTIM, called, feed, incidents, new_stage
from tests.formats import WRITERS, found_as, found_at, found_in
from tests.writers import nfdump

PARTIAL = int(Missing.TTL | Missing.WINDOW | Missing.TIMING | Missing.CAUSE)
# What a format does not hold. docs/formats.md has the reasons.
UNTOLD = {
    ("eve", "doup-icmp-blacknurse.pcapng.gz"),
    ("ra-defaults", "abastin-http-slowloris.pcapng.gz"),
    ("nfdump-later", "abastin-http-slowloris.pcapng.gz"),
}


@pytest.fixture(scope="module")
def attacks(data):
    entries = [each for each in read_manifest(data / "recorded/manifest.csv") if each.role == "attack"]
    return {each.path: (flows := load_flows([each.path]), found_in(flows)) for each in entries}


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "zeek-json"])
def test_recorded_attacks_have_the_kind_and_victim_of_their_argus_records(attacks, name, tmp_path):
    for path, (flows, expected) in attacks.items():
        if (name, path.name) not in UNTOLD:
            assert expected and found_as(name, flows, tmp_path) == expected, path.name


@pytest.mark.needs("nfpcapd", "nfdump")
def test_so_have_they_through_nfpcapd(attacks, tmp_path):
    for path, (_, expected) in attacks.items():
        nfdump.from_capture(path, tmp_path / "flows")
        assert found_at(tmp_path / "flows") == expected, path.name


def test_a_crowd_is_silent_in_every_format(data, tmp_path):
    crowd = background_traffic(staging.ordinary_captures(data), np.random.default_rng(0), 1000, 300)
    assert {name: found for name in WRITERS if (found := found_as(name, crowd, tmp_path))} == {}


def test_real_exports_give_the_attacks_that_their_notes_name(data):
    for row in csv.DictReader((data / "recorded/manifest.csv").read_text().splitlines()):
        if row["role"] == "flows" and ("nfdump" not in row["file"] or shutil.which("nfdump")):
            found = found_at(data / "recorded" / row["file"])
            named = {(row["kind"], row["victim"] or f"from {row['source']}")} if row["kind"] else set()
            # Bot-IoT's data theft begins with guessing an SSH password.
            assert {each for each in found if each[0] != "abuse"} == named, row["file"]


def whole(size, start, **columns):
    tcp = {"Proto": Proto.TCP, "Sport": 40_000 + np.arange(size), "Dport": 80}
    ends = {"SrcAddr": ATTACKER, "DstAddr": VICTIM, "StartTime": 1.7e9 + np.asarray(start)}
    return Flows.of(size, **tcp | ends | {"Missing": PARTIAL} | columns)


def unjudged(flows):
    return [(each.kind, each.rule) for each in incidents(flows, called(flows, NO_VERDICT))]


SYNS = {"State": State.REQ, "Handshake": Handshake.SYN, "SrcPkts": 1, "SrcBytes": 58}


def test_a_slow_scan_is_found_in_whatever_order_it_was_written():
    start = np.random.default_rng(0).permutation(30) * 120
    assert unjudged(whole(30, start, Dport=np.arange(1, 31), **SYNS)) == [("scan", "port-scan")]


def test_connections_that_began_long_ago_do_not_end_an_incident():
    engine, alerts = new_stage(), []
    for second in range(60):
        old = whole(40, second - 50.0 * np.arange(40), DstAddr="192.0.2.1", State=State.FIN, DstPkts=9)
        flows = Flows.concat([old, whole(300, second + np.arange(300) / 300, **SYNS)])
        alerts += feed(engine, flows, called(flows, NO_VERDICT))
    assert [each.phase for each in alerts] == ["open"]


@pytest.mark.parametrize(("answer", "found"), [(0, [("slow", "held-connections")]), (5000, [])])
def test_whole_connections_are_held_only_if_the_server_sent_next_to_nothing(answer, found):
    sizes = {"SrcPkts": 14, "DstPkts": 12, "SrcBytes": 14 * 66 + 400, "DstBytes": 12 * 66 + 8 + answer}
    ended = {"State": State.FIN, "Handshake": Handshake.COMPLETE, "Dur": 150}
    assert unjudged(whole(60, np.arange(60), **ended, **sizes)) == found


def test_one_record_for_many_pings_counts_as_many():
    pings = {"Proto": Proto.ICMP, "State": State.ECO, "SrcPkts": 6000, "SrcBytes": 6000 * 98}
    assert unjudged(whole(1, 0, Dur=60, **pings)) == [("flood", "one-source-flows")]
    assert unjudged(whole(1, 0, Dur=6000, **pings)) == []


def test_packets_of_unknown_duration_are_not_taken_for_a_burst():
    stream = {"Proto": Proto.UDP, "Dport": 5004, "SrcPkts": 6000, "SrcBytes": 6000 * 1000}
    assert unjudged(whole(1, 0, **stream)) and not unjudged(
        whole(1, 0, Missing=PARTIAL | Missing.DURATION, **stream)
    )


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({}, "have no verdicts or tunnels, so these rules cannot work: core-protocol-in-tunnel, flagged-c"),
        ({"Dport": np.nan}, "password-guessing, port-scan. A scan will look like a flood"),
        ({"SrcAddr": "", "DstAddr": ""}, "have no addresses or verdicts or tunnels, so no rule can work"),
        ({"Missing": 0}, None),
    ],
)
def test_the_rules_that_cannot_work_are_named_once(changed, said, caplog):
    engine, flows = new_stage(), whole(3, 0, **SYNS | changed)
    with caplog.at_level(logging.WARNING):
        for origin in "aab":
            feed(engine, flows, called(flows, NO_VERDICT), origin=origin)
    assert [said in message for message in caplog.messages] == [True] * bool(said)
