"""The store of central policy, and its commands."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from fl5g_coordinator import audit
from fl5g_coordinator.fleet import policy
from fl5g_coordinator.fleet.policy import Conflict, PolicyStore
from fl5g_shared.errors import ConfigError, FormatError, StateError
from fl5g_shared.federation import sync
from fl5g_shared.rules.allow import Rule, parse_rules
from tests.processes import run

SCANNER, PROBE = Rule("192.0.2.5", "source"), Rule("198.51.100.0/24", "victim", port=5201)
MINE = '[[rule]]\nname = "mine"\nkind = "flood"\nwhen = "pair.failures_1m >= 30"\n'


@pytest.fixture
def store(tmp_path):
    return PolicyStore(tmp_path)


def allowed(store, station):
    return parse_rules(store.for_station(station).allow, "")


def test_a_station_gets_the_fleets_rules_and_then_its_groups(store, tmp_path):
    running = PolicyStore(tmp_path)
    assert running.for_station("a").version == 0
    store.add_allow("ann", [SCANNER])
    store.set_rules("ann", MINE)
    for group in "west", "city":
        store.add_to_group("bob", group, ["a"])
        store.set_rules("bob", f'[[rule]]\nname = "mine"\nabout = "{group}"', group)
    store.add_allow("bob", [PROBE, SCANNER], "west")
    assert (allowed(running, "a"), allowed(running, "b")) == ((SCANNER, PROBE), (SCANNER,))
    assert [text[-5:-1] for text in running.for_station("a").rules[1:]] == ["city", "west"]
    assert running.for_station("b").rules == (MINE,)
    assert running.for_station("b") is running.for_station("c")
    assert [(one.version, one.author) for one in store.history()][::6] == [(7, "bob"), (1, "ann")]
    entries = audit.latest(tmp_path, 10)
    assert (len(entries), entries[-1].who, entries[-1].action) == (7, "ann", "allow add")
    store.remove_from_group("ann", "west", ["a"])
    assert allowed(running, "a") == (SCANNER,)


def test_the_digest_follows_content_and_version(store, tmp_path):
    digests = [store.for_station("a").digest]
    for change in lambda: store.add_allow("ann", [SCANNER]), lambda: store.rollback("ann", 0):
        change()
        change()  # the second changes nothing
        digests.append(store.for_station("a").digest)
    assert (len(set(digests)), store.current().version, allowed(store, "a")) == (3, 2, ())
    assert PolicyStore(tmp_path).for_station("b").digest == digests[-1]
    for number in 1, 2:
        (tmp_path / f"policy/{number}.json").unlink()
    assert store.add_allow("ann", [PROBE]).version == 1
    assert store.for_station("a").digest not in digests


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[rule]", "line 1"),
        (MINE.replace("failures", "flaws"), "flaws"),
        (MINE + 'matches = ["/etc/passwd"]', "cannot name files"),
        (MINE + 'ignores = ["a.csv"]', "cannot name files"),
        (MINE + 'command = ["true"]', "unknown field `command`"),
        ('[response]\ncommand = ["true"]', "holds only"),
        ('[[rule]]\nname = "port-skan"\nenabled = false', "no shipped rule"),
        (MINE + "#" * policy.MAX_POLICY_BYTES, "over the limit"),
    ],
    ids=range(8),
)
def test_bad_rules_change_nothing(store, tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        store.set_rules("ann", text)
    assert (store.history(), audit.latest(tmp_path, 1)) == ([], [])


@pytest.mark.parametrize("address", ["0.0.0.0/0", "::/0", "::ffff:0:0/96"])
def test_an_allow_rule_cannot_cover_all_hosts(store, address):
    with pytest.raises(ConfigError, match="all hosts"):
        store.add_allow("ann", [SCANNER, Rule(address)])
    assert store.add_allow("ann", [Rule(address, "source", "192.0.2.1")]).version == 1


def test_groups_are_checked_together_and_against_the_fleets_rules(store):
    store.set_rules("ann", MINE)
    for group, change in ("one", 'class = "UDPFlood"'), ("two", 'kind = "scan"'):
        store.add_to_group("ann", group, [group])
        store.set_rules("ann", f'[[rule]]\nname = "mine"\n{change}', group)
    with pytest.raises(ConfigError, match=r"not of kind scan .*in one and two"):
        store.add_to_group("ann", "two", ["one"])
    with pytest.raises(ConfigError, match="group one: rule 'mine'"):
        store.set_rules("ann", "")


def test_concurrent_changes_are_all_kept_and_a_stale_edit_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "KEPT_VERSIONS", 5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: PolicyStore(tmp_path).add_allow("ann", [Rule(f"10.0.0.{n}")]), range(12)))
    assert len(allowed(store, "a")) == 12
    assert [one.version for one in store.history()] == [12, 11, 10, 9, 8]
    with pytest.raises(Conflict, match="version 12, not 11"):
        store.set_rules("bob", MINE, based_on=11)
    with pytest.raises(ConfigError, match="8 to 12 are kept"):
        store.rollback("bob", 7)
    assert len(store.rollback("bob", 8, based_on=12).fleet.allow) == 8


def test_a_policy_that_would_not_fit_a_sync_is_refused(store):
    note = "\x7f" * (policy.MAX_POLICY_BYTES // 12)  # each grows to 11 bytes on its way
    store.add_allow("ann", [Rule("10.0.0.1", note=note)])
    assert len(msgspec.json.encode(store.for_station("a"))) < sync.MAX_BYTES
    with pytest.raises(ConfigError, match="over the limit"):
        store.add_allow("ann", [Rule("10.0.0.2", note=note)])


@pytest.mark.parametrize(
    "damage", [lambda t: "", lambda t: t[:99], lambda t: t.replace('"allow"', '"allox"')]
)
def test_a_damaged_version_is_not_sent_or_backed_up_and_can_be_rolled_back(operator, home, tmp_path, damage):
    store = PolicyStore(home)
    for rule in SCANNER, PROBE:
        store.add_allow("ann", [rule])
    store.for_station("a")
    (path := home / "policy/2.json").write_text(damage(path.read_text()))
    for use in (
        lambda: store.for_station("a"),
        lambda: store.set_rules("ann", MINE),
        lambda: operator("backup", "--out", tmp_path / "backup"),
    ):
        with pytest.raises(StateError, match=r"2\.json"):
            use()
    assert "allow add" in operator("policy", "history")
    operator("policy", "rollback")
    assert (store.current().version, allowed(store, "a")) == (3, (SCANNER,))


def test_a_newer_format_is_left_alone(store, tmp_path):
    store.add_allow("ann", [SCANNER])
    (path := tmp_path / "policy/1.json").write_text(path.read_text().replace('"format": 1', '"format": 9'))
    with pytest.raises(StateError, match="newer release"):
        store.for_station("a")
    with pytest.raises(FormatError):
        store.rollback("ann")


def test_the_commands_and_a_backup(operator, home, tmp_path):
    def ask(*words):
        return json.loads(operator(*words, "--json"))

    added = ask("allow", "add", SCANNER.address, "--direction", "source", "--for", "2h", "--note", "ours")
    operator("group", "add", "west", "a", "b")
    (exported := tmp_path / "allow.toml").write_text(operator("allow", "export"))
    operator("allow", "import", exported, "--group", "west")
    operator("allow", "remove", added["id"])
    assert [(one["note"], one["group"]) for one in ask("allow", "list")] == [("ours", "west")]
    with pytest.raises(ConfigError, match="add --group west"):
        operator("allow", "remove", added["id"])
    with pytest.raises(ConfigError, match="no group 'east'"):
        operator("rules", "clear", "--group", "east")
    (rules := tmp_path / "rules.toml").write_bytes(MINE.replace("\n", "\r\n").encode("utf-8-sig"))
    operator("rules", "set", rules, "--group", "west")
    assert operator("rules", "show", "--group", "west") == MINE
    assert "stays at version 5" in operator("rules", "set", rules, "--group", "west")
    operator("group", "remove", "west", "b")
    assert ask("group", "list")[0]["stations"] == ["a"]
    operator("group", "remove", "west")
    assert ask("group", "list") == []
    assert ask("policy", "rollback")["version"] == 8
    assert MINE in operator("policy", "show")
    assert MINE not in operator("policy", "show", 4)

    operator("backup", "--out", tmp_path / "backup")
    (new := tmp_path / "new").mkdir()
    operator("restore", tmp_path / "backup", state_dir=new)
    assert PolicyStore(new).for_station("a") == PolicyStore(home).for_station("a")
    assert PolicyStore(new).history() == PolicyStore(home).history()


def test_an_export_is_utf_8_in_any_locale(operator, home):
    PolicyStore(home).add_allow("ann", [rule := Rule("10.0.0.1", note="Café")])
    variables = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = run("fl5g-coordinator", "allow", "export", "--state-dir", home, env=variables, encoding="utf-8")
    assert parse_rules(done.stdout, "") == (rule,)


def test_checking_rules_needs_no_compiler(tmp_path):
    program = f"""
import pathlib, sys
from fl5g_coordinator.fleet.policy import PolicyStore
PolicyStore(pathlib.Path({str(tmp_path)!r})).set_rules("ann", {MINE!r})
print({{"numba", "fl5g_agent"}} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
