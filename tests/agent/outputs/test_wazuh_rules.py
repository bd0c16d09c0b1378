"""The shipped rules name fields and values that alerts really have. No Wazuh is run."""

import functools
import re
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fl5g_shared.rules.attacks import Attack
from tests.agent.store.traffic import alert, flows

RULES = Path(__file__).parents[3] / "docs/wazuh/fl5g_rules.xml"


def levels(record):
    def value(name):
        return str(functools.reduce(dict.__getitem__, name.split("."), record))

    found = []
    for rule in ElementTree.parse(RULES).iter("rule"):
        if all(
            bool(re.search(field.text, value(field.get("name")))) != (field.get("negate") == "yes")
            for field in rule.iter("field")
        ):
            assert all(map(value, re.findall(r"\$\((.*?)\)", rule.findtext("description"))))
            found.append(int(rule.get("level")))
    return found


@pytest.mark.parametrize("attack", Attack)
def test_only_the_opening_of_an_incident_is_raised(attack):
    opening, closing = (alert(flows(1), phase=phase, attack=attack)[1] for phase in ("open", "close"))
    assert levels(opening) == [3, 3, 6 if attack.value.kind == "scan" else 10]
    assert levels(closing) == [3, 3]


@pytest.mark.parametrize("technique", ["T1599", "T1595.001"])
def test_a_technique_that_a_rule_names_is_raised(technique):
    for attack, level in (Attack.ABUSE, 10), (Attack.SYN_SCAN, 10 if technique == "T1599" else 6):
        opening = alert(flows(1), phase="open", attack=attack)[1]
        opening["alert"]["metadata"]["mitre_technique_id"] = [technique]
        assert levels(opening) == [3, 3, level]


def test_the_steps_read_the_file_that_an_installed_agent_writes():
    docs = RULES.parents[1]
    installed = tomllib.loads((docs.parent / "systemd/agent.toml").read_text())["outputs"]["file"]["path"]
    assert re.findall("<location>(.*)</location>", (docs / "siem.md").read_text()) == [installed]
