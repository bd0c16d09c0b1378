"""The shipped rules' examples, and an operator's rules file."""

import json
import re
from pathlib import Path

import pytest

from fl5g_agent.detection.rules import RuleSet
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_shared.errors import ConfigError
from tests.agent.incidents.staging import feed, new_stage, scenario

EXAMPLES = [
    (rule.name, name, name in rule.matches)
    for rule in RuleSet(IncidentSettings()).rules
    for name in rule.matches + rule.ignores
]
MINE = '[[rule]]\nname = "mine"\nkind = "flood"\n'
GOOD = MINE + 'when = "pair.flows_1s > 5"\n'


def rules_of(tmp_path, text):
    (path := tmp_path / "rules.toml").write_text(text)
    return {rule.name: rule for rule in RuleSet(IncidentSettings(rules=path)).rules}


@pytest.mark.parametrize(("rule", "example", "matches"), EXAMPLES)
def test_each_example_holds_with_only_its_rule(rule, example, matches):
    engine = new_stage()
    engine.rules = RuleSet(IncidentSettings(), only=rule)
    assert {alert.rule for alert in feed(engine, scenario(example))} == ({rule} if matches else set())


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ("__import__('os').getcwd()", "not a comparison"),
        ("len(pair.flows_1s) > 5", "not a sum"),
        ("pair.flows_1s > 9 ** 9 ** 9", "not a sum"),
        ("pair.flows_1s.__class__ > 5", "not a counter"),
        ("import os", "invalid syntax"),
        ("", "not a comparison"),
        ("(" * 400 + "pair.flows_1s > 5" + ")" * 400, "nested"),
        ("pair.flows_1s > " + "-" * 950 + "5", "nested too deeply"),
        ("pair.flows_1s > " + "5" * 2000, "length <= 1000"),
        (" and ".join(["(pair.flows_1s > 1 or pair.flows_2s > 1)"] * 20), "more than 16 ways"),
        ("pair.flaws_1s > 5", "'flaws' is not one of flows"),
        ("peer.flows_1s > 5", "'peer' is not one of"),
        ("pair.flows_61m > 5", "over 60 minutes"),
        ("pair.flows_1s == 5", "must compare with"),
        ("pair.flows_1s < 5", "comes first"),
        ("pair.flows_1s > 5 / 0", "division by zero"),
        ("pair.flows_1s > 1e999", "finite"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_condition_is_named_in_one_line(tmp_path, when, cause):
    with pytest.raises(ConfigError, match=f"rules.toml: rule '?mine.*{cause}") as raised:
        rules_of(tmp_path, f"{MINE}when = {json.dumps(when)}")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GOOD + GOOD, "twice"),
        (GOOD + "firm = true\nlearnable = true", "opposite"),
        (GOOD + 'class = "SYNScan"', "not of kind flood"),
        (GOOD.replace("flood", "abuse") + 'class = "nonsense"', "not one of"),
        (GOOD + "enable = false", "unknown field `enable`"),
        ('[[rule]]\nname = "prot-scan"\nenabled = false', "prot-scan"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        rules_of(tmp_path, text)


def test_the_manuals_example_adds_tunes_and_switches_off(tmp_path):
    page = (Path(__file__).parents[3] / "docs/detection.md").read_text()
    rules = rules_of(tmp_path, re.search("```toml\n(.*?)```", page, re.DOTALL)[1])
    assert (rules["busy-client"].kind, rules["password-guessing"].kind) == ("flood", "abuse")
    assert rules["password-guessing"].when.endswith(">= 15")
    assert not rules["answered-sweep"].enabled


def test_learnable_is_the_opposite_of_firm(tmp_path):
    rules = rules_of(tmp_path, GOOD + 'learnable = false\n[[rule]]\nname = "reflection"\nlearnable = true')
    assert (rules["mine"].firm, rules["reflection"].firm) == (True, False)


def test_with_every_rule_off_nothing_opens(tmp_path):
    off = "".join(f'[[rule]]\nname = "{name}"\nenabled = false\n' for name in rules_of(tmp_path, ""))
    rules_of(tmp_path, off)
    engine = new_stage()
    engine.rules = RuleSet(IncidentSettings(rules=tmp_path / "rules.toml"))
    assert feed(engine, scenario("syn-flood")) == []
