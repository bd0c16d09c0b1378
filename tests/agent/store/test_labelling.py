"""The operator's commands, through their real parser, on a state directory without an agent."""

import dataclasses
import time
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from fl5g_agent.incidents import allow
from fl5g_agent.store.buffer import read_buffer, summary
from fl5g_agent.store.labels import LABELS
from fl5g_shared.errors import Fl5gError
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.local import ambiguous
from fl5g_shared.training.synthetic import synthetic_class
from tests.agent.store.traffic import SOURCE, VICTIM, alert, counts, fill, flows, record, remember


def scanned(state_dir, basis, incident_id="abc123"):
    """A scan of 50 flows, of which the alert holds 10, amid flows that are no part of it."""
    start = time.time() - 30
    scan = flows(50, StartTime=np.linspace(start, start + 5, 50))
    remember(state_dir, scan, "SYNScan")
    remember(state_dir, flows(7, first=100, StartTime=start + 1))
    remember(state_dir, flows(8, first=200, StartTime=start + 1, DstAddr="198.51.100.8"), "SYNScan")
    remember(state_dir, flows(9, first=300, StartTime=start + 1), "UDPFlood")
    record(state_dir, alert(scan.take(np.arange(50) % 49 < 9), incident_id, basis))


@pytest.mark.parametrize(
    ("basis", "trained", "rules"),
    [("verdicts", {"Benign": 50}, 0), ("both", {"Benign": 50}, 1), ("shape", {}, 1)],
)
def test_a_dismissal_trains_or_allows_and_can_be_withdrawn(tmp_path, operator, basis, trained, rules):
    scanned(tmp_path, basis)
    label = operator("incidents dismiss abc")
    assert (label["matched"], counts(tmp_path)) == (50, trained)
    narrow = [(rule.address, rule.peer, rule.class_name) for rule in allow.load_rules(tmp_path)]
    assert narrow == [(VICTIM, SOURCE, "SYNScan")] * rules
    assert operator("incidents list")[0]["judgement"] == "dismissed"
    with pytest.raises(Fl5gError, match="already dismissed"):
        operator("incidents confirm abc")
    operator(f"label withdraw {label['id']}")
    assert (counts(tmp_path), allow.load_rules(tmp_path), operator("label list")) == ({}, (), [])


@pytest.mark.parametrize(("basis", "trained"), [("both", {"TCPConnectScan": 50}), ("shape", {})])
def test_confirming_trains_unless_shape_alone_raised_it(tmp_path, operator, basis, trained):
    scanned(tmp_path, basis)
    assert operator("incidents confirm abc123 --class tcp-connect-scan")["matched"] == 50
    assert counts(tmp_path) == trained
    assert bool(summary(tmp_path).revision) == bool(trained)


def test_an_incident_can_be_reviewed_after_its_history_has_gone(tmp_path, operator):
    record(tmp_path, alert(flows(12), victim=""))
    assert operator("incidents dismiss abc123")["matched"] == 12


def test_a_rule_stays_while_a_second_dismissal_or_its_author_needs_it(tmp_path, operator):
    alerts = [alert(flows(5, StartTime=1.7e9), name, "shape") for name in ("one", "two")]
    record(tmp_path, *alerts)
    operator("incidents dismiss one")
    operator("incidents dismiss two")
    assert [operator(f"label withdraw {number}")["allow_rule_removed"] for number in (1, 2)] == [False, True]
    own = allow.rule_for(alerts[1][1])
    allow.add_rules(tmp_path, [own])
    operator(f"label withdraw {operator('incidents dismiss one --for 1d')['id']}")
    assert allow.load_rules(tmp_path) == (own,)


def test_a_rule_can_be_asked_for_and_can_expire(tmp_path, operator):
    scanned(tmp_path, "verdicts")
    operator("incidents dismiss abc --for 2d")
    (rule,) = allow.load_rules(tmp_path)
    assert [rule.expired(time.time() + days * 86400) for days in (1, 3)] == [False, True]


def test_a_range_takes_an_address_at_either_end_and_only_its_time(tmp_path, operator):
    now = time.time()
    remember(tmp_path, flows(3, StartTime=now - 60))
    remember(tmp_path, flows(4, StartTime=now - 60, SrcAddr="2001:db8::1", DstAddr=SOURCE))
    remember(tmp_path, flows(5, StartTime=now - 60, SrcAddr="00:11:22:33:44:55"))
    remember(tmp_path, flows(6, StartTime=now - 100))
    ranged = "label range --from 80s --class SYNFlood --dry-run --address"
    assert operator(ranged, "192.0.2.0/24")["matched"] == 7
    assert operator(ranged, SOURCE, "--peer", "2001:DB8:0::1")["matched"] == 4
    assert counts(tmp_path) == {}
    operator("label range --from 80s --class SYNFlood --address", SOURCE)
    assert counts(tmp_path) == {"SYNFlood": 7}


def test_replayed_flows_are_found_by_their_own_time_and_by_arrival(tmp_path, operator):
    remember(tmp_path, flows(3, StartTime=1_300_000_000))
    remember(tmp_path, flows(4))
    assert operator("label normal --dry-run --from 2011-03-12 --to 2011-03-14")["matched"] == 3
    assert operator("label normal --dry-run --from 5m")["matched"] == 7


def test_an_operator_wins_over_labelled_input_and_is_never_evicted_by_it(tmp_path, operator):
    wrong = flows(20, "UDPFlood", StartTime=time.time())
    fill(tmp_path, wrong, flows(5, "UDPFlood", SrcAddr="192.0.2.9"), origin="sensor")
    remember(tmp_path, wrong.take(slice(10)))
    before = summary(tmp_path).revision
    operator("label range --from 1h --class Benign --address", SOURCE)
    assert counts(tmp_path) == {"Benign": 20, "UDPFlood": 5}
    assert summary(tmp_path).revision != before
    fill(tmp_path, flows(20_000, "Benign", first=1000), origin="sensor", per_class=100)
    assert operator("label list")[0]["kept"] == 10
    operator("label withdraw 1")
    assert counts(tmp_path)["UDPFlood"] == 25


def test_the_later_label_wins_but_a_normal_period_spares_a_confirmed_attack(tmp_path, operator):
    scanned(tmp_path, "verdicts")
    operator("label range --from 1h --class UDPScan --address", VICTIM)
    operator("incidents confirm abc")
    assert operator("label normal --from 1h")["matched"] == 74
    assert counts(tmp_path) == {"Benign": 8, "SYNScan": 50, "UDPScan": 16}


def test_a_normal_period_warns_of_incidents_and_does_not_sweep_up_a_replayed_data_set(
    tmp_path, operator, caplog
):
    scanned(tmp_path, "verdicts")
    fill(tmp_path, flows(30, "UDPFlood"), origin="trial")
    remember(tmp_path, flows(30), origin="trial")
    with pytest.raises(Fl5gError, match="'trial', which has sent labelled attacks"):
        operator("label normal --from 1h")
    operator("label normal --from 1h --origin sensor")
    assert counts(tmp_path) == {"Benign": 74, "UDPFlood": 30}
    assert "abc123" in caplog.text
    assert operator("buffer purge trial") == {"origin": "trial", "labelled": 30, "remembered": 30}


def test_large_labels_are_bounded_and_leave_a_small_one_whole(tmp_path, operator):
    scanned(tmp_path, "verdicts")
    operator("incidents dismiss abc")
    remember(tmp_path, flows(12_000, first=1000))
    for _ in range(3):
        assert operator("label normal --from 1h")["matched"] == 12_074
    small, *large = (label["kept"] for label in operator("label list"))
    assert small == 50
    assert 7000 < sum(large) < 10_000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("label normal --from 3d --to 2d", "no stored flow matches.*what arrived from"),
        ("label range --from 1h --address 10.0.0.1 --class Benign", "no stored flow matches"),
        ("label normal --from 1h --to 2h", "ends before it starts"),
        ("label withdraw 4", "no label 4"),
        ("incidents dismiss nothing", "no incident 'nothing'"),
        ("incidents show ab", "2 incidents begin with"),
        ("incidents confirm abc --class benign", "dismiss it instead"),
        ("incidents dismiss abd", "no flows to train on, and no address"),
        ("buffer purge nowhere", "no flow has the origin"),
    ],
)
def test_what_matches_nothing_fails_and_changes_nothing(tmp_path, operator, line, message):
    remember(tmp_path, flows(3))
    record(tmp_path, alert(flows(3), "abc"), alert(flows(3), "abd", "shape", victim=""))
    with pytest.raises(Fl5gError, match=message):
        operator(line)
    assert (operator("label list"), summary(tmp_path).revision) == ([], 0)


def test_tables_are_readable_and_keep_outside_text_harmless(tmp_path, operator):
    scanned(tmp_path, "both")
    fill(tmp_path, flows(2, "Benign"), origin="[bold]\x1b[2J")
    assert "Matched 50 flows" in operator("incidents dismiss abc --note", "a\x1b[31m", as_json=False)
    for line, expected in [
        ("incidents list", "dismissed"),
        ("incidents show abc", "made up"),
        ("label list", r"a\x1b[31m"),
        ("buffer show", r"[bold]\x1b[2J"),
    ]:
        assert expected in operator(line, as_json=False)


@pytest.mark.parametrize("line", ["incidents dismiss abc --note", "incidents show", "buffer purge"])
def test_an_argument_in_another_encoding_is_refused_and_changes_nothing(tmp_path, operator, line):
    scanned(tmp_path, "both")
    with pytest.raises(Fl5gError, match="not UTF-8"):
        operator(line, b"caf\xe9".decode(errors="surrogateescape"))
    assert not counts(tmp_path) and not allow.load_rules(tmp_path)


def test_an_open_incident_counts_however_old_its_last_alert(tmp_path, operator, caplog):
    scan = flows(5, StartTime=time.time())
    record(tmp_path, alert(scan, "ongoing", phase="open"), alert(scan, "over"))
    since = f"{time.time():.6f}"
    remember(tmp_path, flows(5))
    assert [incident["id"] for incident in operator("incidents list --since", since)] == ["ongoing"]
    operator("label normal --from", since)
    assert caplog.text.rstrip().endswith(": ongoing")


def many_sources(state_dir):
    made, eve = alert(flows(5, StartTime=1.7e9), basis="shape")
    eve["alert"]["metadata"]["top_sources"].append("192.0.2.2")
    record(state_dir, (made, eve))


@pytest.mark.parametrize(
    ("flags", "days"), [((), 1), (("--for", "1w"), 7), (("--for", "48 hours"), 2), (("--permanent",), None)]
)
def test_a_rule_for_any_source_expires_unless_a_permanent_one_is_asked_for(tmp_path, operator, flags, days):
    many_sources(tmp_path)
    printed = operator("incidents dismiss abc", *flags, as_json=False)
    (rule,) = allow.load_rules(tmp_path)
    assert (rule.expires and round((rule.expires.timestamp() - time.time()) / 86400, 2)) == days
    until = rule.expires.astimezone().isoformat() if days else "it is removed"
    assert f"SYN scan (1550005) from any source to {VICTIM}, on any port, until {until}." in printed


def test_a_rule_for_one_source_lasts(tmp_path, operator):
    scanned(tmp_path, "shape")
    assert f"from {SOURCE} to {VICTIM}, on any port, until it is removed" in operator(
        "incidents dismiss abc", as_json=False
    )


def test_a_new_rule_names_every_signature_that_it_silences(operator):
    adding = "allow add 10.9.0.5 --direction source --class"
    printed = operator(adding, "SYNScan", as_json=False)
    assert all(title in printed for title in ("SYN scan", "ACK or FIN scan", "TCP host sweep", "Ping sweep"))
    assert "silences Ping sweep (1550016) from" in operator(
        adding, "SYNScan", "--signature", "1550016", as_json=False
    )
    with pytest.raises(Fl5gError, match="no UDPScan alert has the signature"):
        operator(adding, "UDPScan", "--signature", "1550016")


@pytest.mark.parametrize(
    ("line", "warned"),
    [("0.0.0.0/0", True), ("::/0", True), ("::ffff:0:0/96", True), ("0.0.0.0/0 --peer 10.0.0.1", False)],
)
def test_a_rule_for_all_hosts_draws_a_warning(operator, caplog, line, warned):
    operator(f"allow add {line} --direction source")
    assert ("silences every source" in caplog.text) == warned


def test_the_warning_for_all_victims_does_not_call_them_sources(operator, caplog):
    operator("allow add 0.0.0.0/0 --direction victim")
    assert "silences every source that sends to 0.0.0.0/0" in caplog.text


@pytest.mark.parametrize(
    "flags", [("--for", "2 hours"), ("--for", "1w"), ("--class", "slowrate"), ("--class", "Slowloris")]
)
def test_a_rule_takes_durations_and_classes_as_operators_write_them(operator, flags):
    rule = operator("allow add 10.9.0.5 --direction source", *flags)
    assert "expires" in rule or rule["class"] == "SlowrateDoS"


@pytest.mark.parametrize(
    "line",
    ["allow add 10.9.0.5 --direction source --for", "incidents dismiss abc --for", "label normal --from"],
)
def test_minutes_or_months_is_not_guessed(tmp_path, operator, line):
    scanned(tmp_path, "both")
    with pytest.raises(Fl5gError, match="minutes or months"):
        operator(line, "3M")


def test_ports_and_label_numbers_are_printed_as_they_are_typed(tmp_path, operator):
    scanned(tmp_path, "both")
    with LABELS.writing(tmp_path) as db:
        db.execute("INSERT INTO sqlite_sequence VALUES ('labels', 1233)")
    operator("incidents confirm abc")
    operator("allow add 10.9.0.5 --direction source --port 5201")
    for line, number in ("incidents show abc", "1234"), ("label list", "1234"), ("allow list", "5201"):
        assert number in operator(line, as_json=False).split()


def test_a_range_that_ends_at_a_time_of_day_ends_on_the_day_of_its_start(tmp_path, operator):
    for hour in 9, 20:
        remember(tmp_path, flows(hour, StartTime=datetime(2020, 5, 28, hour, 10).timestamp()))
    assert operator("label normal --dry-run --to 09:30 --from", "2020-05-28 09:00")["matched"] == 9
    with pytest.raises(Fl5gError, match="ends before it starts"):
        operator("label normal --to 08:30 --from", "2020-05-28 09:00")


@pytest.mark.parametrize(("stored", "asked"), [(SOURCE, f"::ffff:{SOURCE}"), (f"::ffff:{SOURCE}", SOURCE)])
def test_a_range_takes_a_mapped_address_for_its_ipv4_form(tmp_path, operator, stored, asked):
    remember(tmp_path, flows(3, SrcAddr=stored))
    assert operator("label range --from 1h --class SYNScan --address", asked)["matched"] == 3


@pytest.mark.parametrize("line", ["label normal --from 1h", "incidents dismiss abc"])
def test_benign_flows_that_will_not_be_learnt_are_counted(tmp_path, operator, line):
    scan = synthetic_class("TCPConnectScan", np.random.default_rng(1), 200)
    scan = dataclasses.replace(scan, src=pa.repeat(SOURCE, 200), dst=pa.repeat(VICTIM, 200))
    scan["StartTime"][:] = time.time() - np.arange(200) / 10
    remember(tmp_path, scan, "SYNScan")
    record(tmp_path, alert(scan))
    printed = operator(line, as_json=False)
    left_out = ambiguous(Examples.of(read_buffer(tmp_path))).sum()
    assert left_out > 0
    assert f"{left_out} Benign flows will not be learnt" in printed and "allow add" in printed
    assert operator("buffer show")["unlearnt"] == left_out


def test_a_label_names_the_one_that_it_overrules(tmp_path, operator):
    remember(tmp_path, flows(500))
    ranged = f"label range --from 1h --address {SOURCE} --class"
    assert "overrule" not in operator(ranged, "SYNScan", as_json=False)
    for flags in ["--dry-run"], []:
        assert "overrules label 1 (SYNScan) on 500 flows" in operator(ranged, "Benign", *flags, as_json=False)
    assert [(label["kept"], label["overruled"]) for label in operator("label list")] == [(500, 500), (500, 0)]
    operator("label withdraw 2")
    assert operator("label normal --from 1h")["overruled_by"] == [{"label": 1, "flows": 500}]


def test_a_later_label_wins_the_flows_that_it_covers_but_did_not_sample(tmp_path, operator):
    ranged = f"label range --from 1h --address {SOURCE} --class"
    remember(tmp_path, flows(500))
    operator(ranged, "SYNScan")
    remember(tmp_path, flows(8000, first=500))
    operator(ranged, "Benign")
    assert counts(tmp_path) == {"Benign": 5000}


def test_conflicts_in_labelled_input_are_counted(tmp_path, operator):
    fill(tmp_path, flows(50, "SYNScan"), flows(30, "Benign"), flows(10, "SYNScan", first=40))
    assert operator("buffer show")["conflicts"] == 60
    assert "60 flows conflict" in operator("buffer show", as_json=False)
    remember(tmp_path, flows(50))
    operator("label range --from 1h --class SYNScan --address", SOURCE)
    assert operator("buffer show")["conflicts"] == 0
