import json
from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from fl5g_agent.incidents import allow
from fl5g_agent.incidents.eve import to_eve
from fl5g_replay.scenarios.traffic import in_time_order
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.rules.allow import Rule, read_rules
from tests.agent.incidents.staging import (
    ATTACKER,
    SCENARIOS,
    VICTIM,
    feed,
    incidents,
    new_stage,
    scenario,
    shifted,
)
from tests.processes import run


def command(state_dir, *args):
    return run("fl5g-agent", "allow", *args, "--state-dir", state_dir, check=False)


@pytest.mark.parametrize(
    ("rule", "silences"),
    [
        (Rule(ATTACKER, "source"), True),
        (Rule(ATTACKER, "victim"), False),
        (Rule("203.0.113.0/24", "victim"), True),
        (Rule("203.0.113.0/24", "source"), False),
        (Rule(VICTIM, "either"), True),
        (Rule("::/0", "either"), False),
        (Rule(f"::ffff:{ATTACKER}", "source"), True),
        (Rule(ATTACKER, "source", peer="::ffff:203.0.113.0/120"), True),
        (Rule(ATTACKER, "source", peer="::ffff:203.0.114.0/120"), False),
        (Rule(VICTIM, "victim", class_name="SYNFlood", peer="198.51.100.0/24", port=80), True),
        (Rule(VICTIM, "victim", class_name="UDPFlood"), False),
        (Rule(VICTIM, "victim", peer="192.0.2.1"), False),
        (Rule(VICTIM, "victim", port=443), False),
    ],
)
def test_a_rule_silences_and_counts_just_what_it_names(rule, silences):
    stage = new_stage([rule])
    assert len(feed(stage, scenario("syn-flood"))) == (0 if silences else 1)
    assert stage.status()["allowed_flows"] == (3000 if silences else 0)


@pytest.mark.parametrize("delay", [0, 10])
def test_an_allowed_source_does_not_hide_others(delay):
    both = in_time_order([scenario("syn-flood"), shifted(scenario("syn-flood-half-open"), delay)])
    (alert,) = feed(new_stage([Rule(ATTACKER, "source")]), both)
    assert ATTACKER not in alert.samples.src.to_pylist()


def test_an_allowed_scanner_may_not_flood():
    found = incidents(scenario("scan-then-flood"), rules=[Rule(ATTACKER, "source", class_name="SYNScan")])
    assert [alert.kind for alert in found] == ["flood"]


def test_a_new_rule_ends_an_incident_and_its_expiry_starts_one():
    stage, flood = new_stage(), scenario("syn-flood")
    assert [alert.phase for alert in feed(stage, flood.take(slice(1000)))] == ["open"]
    stage.allow([Rule(ATTACKER, "source", expires=datetime.fromtimestamp(20, UTC))])
    assert [alert.phase for alert in feed(stage, flood.take(slice(1000, 2000)), now=10)] == ["close"]
    assert [alert.phase for alert in feed(stage, flood.take(slice(2000, 3000)), now=20)] == ["open"]


@pytest.mark.parametrize("name", [name for name, each in SCENARIOS.items() if 0 < len(each.expect) < 3])
def test_the_rule_made_from_an_alert_silences_its_traffic(name):
    flows = scenario(name)
    assert incidents(flows, rules=[allow.rule_for(to_eve(alert, "")) for alert in incidents(flows)]) == []


def test_the_rule_made_from_an_alert_is_narrow():
    (alert,) = incidents(scenario("syn-flood"))
    rule = allow.rule_for(to_eve(alert, ""))
    assert (rule.address, rule.peer, rule.port, rule.class_name) == (VICTIM, ATTACKER, 80, "SYNFlood")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("format = 3", "upgrade"),
        ("[[allow]]\naddress = '10.0.0.1/8'", "host bits"),
        ("[[allow]]\naddress = '10.0.0.1'\nclas = 'SYNScan'", "clas"),
        ("[[allow]]\naddress = '10.0.0.1'\nclass = 'Benign'", "not one of"),
        ("[[allow]]\naddress = '10.0.0.1'\nexpires = 2030-01-01T00:00:00", "timezone"),
        ("[[allow", "allow.toml"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(tmp_path, text, complaint):
    (tmp_path / "allow.toml").write_text(text)
    with pytest.raises(Fl5gError, match=complaint):
        allow.add_rules(tmp_path, [Rule(VICTIM)])
    assert (tmp_path / "allow.toml").read_text() == text


def test_rules_are_added_exported_imported_and_removed(tmp_path):
    here, there, note = tmp_path, tmp_path / "there", 'our "scanner"\n[[allow]] \x7f é 😀'
    there.mkdir()
    flags = ["--direction", "source", "--class", "synscan", "--for", "2h", "--note", note, "--json"]
    added = json.loads(command(here, "add", "10.1.0.0/16", *flags).stdout)
    (here / "exported").write_text(command(here, "export").stdout)
    command(there, "import", here / "exported")
    (rule,) = allow.load_rules(there)
    assert (rule.id, rule.class_name, rule.note) == (added["id"], "SYNScan", note)
    assert (there / "allow.toml").stat().st_mode & 0o777 == 0o600
    assert rule.id in command(there, "list").stdout
    assert [command(there, "remove", rule.id).returncode for _ in range(2)] == [0, 1]
    refused = command(there, "add", "example.org", "--direction", "victim")
    assert (refused.returncode, "Traceback" in refused.stderr, allow.load_rules(there)) == (1, False, ())


@pytest.mark.parametrize("delay", [0, 5, 1000])
def test_the_rule_made_from_a_ping_sweep_spares_a_port_scan_by_the_same_source(delay):
    sweep, scan = scenario("ping-sweep"), scenario("syn-scan")
    (dismissed,) = incidents(sweep)
    scan = replace(scan, src=pa.repeat(sweep.src[0], len(scan)), dst=pa.repeat(dismissed.victim, len(scan)))
    both = in_time_order([sweep, shifted(scan, delay)])
    found = incidents(both, rules=[allow.rule_for(to_eve(dismissed, ""))])
    assert [alert.attack.value.title for alert in found] == ["SYN scan"]


def test_rules_of_format_1_keep_their_ids_and_cover_their_whole_class(tmp_path):
    (tmp_path / "allow.toml").write_text(
        f"""format = 1
        allow = [
            {{address = "{ATTACKER}", direction = "source", class = "SYNScan"}},
            {{address = "::ffff:10.0.0.1", direction = "victim", peer = "2001:DB8::/32", port = 80}},
        ]"""
    )
    allow.add_rules(tmp_path, [])
    rules = allow.load_rules(tmp_path)
    assert [rule.id for rule in rules] == ["7e9b03ca", "0915266b"]
    assert incidents(in_time_order([scenario("ping-sweep"), scenario("syn-scan")]), rules=rules) == []


@pytest.mark.parametrize(
    ("written", "meant"),
    [("synflood", "SYNFlood"), ("slowrate", "SlowrateDoS"), ("Slowloris", "SlowrateDoS")],
)
def test_a_class_is_spelt_as_freely_in_a_file_as_in_a_flag(tmp_path, written, meant):
    (tmp_path / "rules.toml").write_text(f"[[allow]]\naddress = '{VICTIM}'\nclass = '{written}'")
    assert read_rules(tmp_path / "rules.toml") == (Rule(VICTIM, class_name=meant),)


def test_no_file_is_written_that_is_too_large_to_read(tmp_path):
    allow.add_rules(tmp_path, [Rule(VICTIM)])
    with pytest.raises(ConfigError, match="limit"):
        allow.add_rules(tmp_path, [Rule(ATTACKER, note="x" * (2 << 20))])
    assert allow.load_rules(tmp_path) == (Rule(VICTIM),)
