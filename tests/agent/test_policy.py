"""Central policy at a station: what it takes, keeps and shows."""

import json

import pytest

from fl5g_agent import commands
from fl5g_agent.federation import client, policy
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.settings import AgentSettings, FederationSettings
from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.kit import Kit
from fl5g_shared.federation.sync import Policy, PolicyState
from fl5g_shared.rules.allow import Rule, export_rules

SCANNER = Rule("192.0.2.5", "source")
MINE = '[[rule]]\nname = "mine"\nkind = "flood"\nwhen = "pair.failures_1m >= 30"\n'
FIRST = Policy(1, "first", export_rules([SCANNER]), (MINE,))
DEFAULTS = AgentSettings()


def join(home, federation="ours"):
    client.kit_file(home).parent.mkdir(parents=True, exist_ok=True)
    Kit(federation, "a", "127.0.0.1:1", "", "", "token").write(client.kit_file(home))


@pytest.fixture
def home(tmp_path):
    join(home := tmp_path / "home")
    policy.receive(home, DEFAULTS, FIRST)
    return home


@pytest.fixture
def operator(home, capsys):
    def do(*words):
        words = [*map(str, words), "--state-dir", str(home)]
        args = command.parser_for("fl5g-agent", "", commands).parse_args(words)
        args.handler(args)
        return capsys.readouterr().out

    return do


@pytest.mark.parametrize(
    ("allow", "rules", "cause"),
    [
        ("[[allow]]\naddress = 'nowhere'", "", "nowhere"),
        ("[[allow]]\naddress = '::/0'", "", "all hosts"),
        ("format = 99", "", "newer release"),
        ("", MINE.replace("failures", "flaws"), "flaws"),
        ("", MINE + "matches = ['a.csv']", "cannot name files"),
        ("", "[response]\ncommand = ['true']", "holds only"),
    ],
)
def test_a_bad_policy_leaves_the_last_in_force(home, allow, rules, cause):
    policy.receive(home, DEFAULTS, Policy(2, "second", allow, (rules,)))
    told = policy.state(home, DEFAULTS)
    assert (told.digest, told.version, cause in told.error, len(told.error) <= 500) == (
        "second",
        1,
        True,
        True,
    )
    loader = policy.PolicyLoader(home, accepts=True)
    assert (loader.reload(), loader.central.allow) == (True, (SCANNER,))
    assert cause in loader.status()["error"]
    policy.receive(home, DEFAULTS, Policy(0, "restored"))
    assert policy.state(home, DEFAULTS) == PolicyState("restored", 0)
    assert (loader.reload(), loader.central.allow, loader.status()["error"]) == (True, (), None)


def test_a_clash_with_own_rules_tells_nothing_local_and_is_tried_again(home, tmp_path):
    (own := tmp_path / "secret.toml").write_text('[[rule]]\nname = "mine"\nfleet = true\nclass = "UDPFlood"')
    settings = AgentSettings(incidents=IncidentSettings(rules=own))
    second = Policy(2, "second", "", (MINE.replace("flood", "scan"),))
    policy.receive(home, settings, second)
    told = policy.state(home, settings)
    assert (told.digest, told.version) == ("second", 1)
    assert "own rules" in told.error and "secret" not in told.error and "mine" not in told.error
    own.write_text("")
    assert policy.state(home, settings).digest == ""
    policy.receive(home, settings, second)
    assert policy.state(home, settings) == PolicyState("second", 2)


def test_a_station_that_refuses_drops_it_and_can_change_its_mind(home):
    refusing = AgentSettings(federation=FederationSettings(accept_policy=False))
    assert policy.state(home, refusing) == PolicyState(accepts=False)
    policy.receive(home, refusing, FIRST)
    assert policy.state(home, refusing) == PolicyState("first", 0, accepts=False)
    assert policy.in_force(home) == policy.Central()
    assert policy.state(home, DEFAULTS) == PolicyState()


def test_another_federations_policy_is_not_applied(home):
    loader = policy.PolicyLoader(home, accepts=True)
    loader.reload()
    join(home, "theirs")
    assert (loader.reload(), loader.central) == (True, policy.Central())
    assert policy.state(home, DEFAULTS) == PolicyState()


@pytest.mark.parametrize(("good", "bad"), [("{", ""), ("[[allow]]", "[[allow")])
def test_a_damaged_copy_is_asked_for_again(home, operator, good, bad):
    loader = policy.PolicyLoader(home, accepts=True)
    loader.reload()
    (path := policy.policy_file(home)).write_text(path.read_text().replace(good, bad))
    assert (loader.reload(), loader.central.allow, bool(loader.status()["error"])) == (
        False,
        (SCANNER,),
        True,
    )
    assert policy.state(home, DEFAULTS).digest == ""
    assert operator("allow", "list", "--json") == "[]\n"
    policy.receive(home, DEFAULTS, FIRST)
    assert policy.state(home, DEFAULTS) == PolicyState("first", 1)


def test_commands_tell_the_fleets_rules_from_the_stations(home, operator, tmp_path):
    def rules():
        return {
            each["name"]: each for each in json.loads(operator("rules", "list", "--rules", own, "--json"))
        }

    operator("allow", "add", "10.0.0.1", "--direction", "victim")
    listed = json.loads(operator("allow", "list", "--json"))
    assert [(one["address"], one["from"]) for one in listed] == [
        ("10.0.0.1", "station"),
        ("192.0.2.5", "fleet"),
    ]
    assert SCANNER.address not in operator("allow", "export")
    with pytest.raises(ConfigError, match="is the fleet's"):
        operator("allow", "remove", SCANNER.id)

    (own := tmp_path / "own.toml").write_text('[[rule]]\nname = "mine"\nenabled = false\n')
    with pytest.raises(ConfigError, match="fleet = true"):
        rules()
    own.write_text(own.read_text() + "fleet = true")
    assert (rules()["mine"]["from"], rules()["mine"]["enabled"]) == (["fleet", "station"], False)
    assert rules()["port-scan"]["from"] == ["shipped"]

    operator("leave")
    assert "mine" not in rules() and not policy.policy_file(home).exists()
    assert "no rule for these entries to change: mine" in operator("rules", "--rules", own)
    assert len(json.loads(operator("allow", "list", "--json"))) == 1
