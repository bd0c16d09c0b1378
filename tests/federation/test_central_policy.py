"""Central policy between a real coordinator and a real agent."""

import json

import numpy as np

from fl5g_replay.scenarios.ra_csv import write_csv
from fl5g_replay.scenarios.traffic import Traffic, generate
from tests.agent.sending import pusher
from tests.fleet import Fleet

RULE = '[[rule]]\nname = "few-failures"\nkind = "flood"\nwhen = "pair.failures_1m >= 30"\n'
SETTINGS = "[federation]\nnice = 19\n[incidents]\nrules_only = true\n"


def test_rules_take_effect_wait_for_an_absent_station_and_roll_back(tmp_path):
    def alerts_on(number, source):
        """The rules that open an incident for 40 unanswered flows, which no shipped rule minds."""
        victim, expected = f"10.{number}.0.1", fleet.agent("a")["classified"] + 40
        with (path := tmp_path / "flows.csv").open("wb") as file:
            traffic = Traffic(source, victim, 40, 2, dport=7000, state="INT")
            write_csv(generate(traffic, np.random.default_rng(number)), file, labels=False)
        with pusher(tmp_path / "a") as push:
            push.send(path.read_bytes())
            fleet.wait(lambda: fleet.agent("a")["classified"] == expected)
        found = json.loads(fleet.at("a", "explain", victim, "--json").stdout)
        return [each["rule"] for each in found["incidents"]]

    def in_force(version):
        return fleet.wait(lambda: (found := fleet.agent("a")["policy"])["version"] == version and found, 60)

    with Fleet(tmp_path) as fleet:
        fleet.enroll("a")
        (rules := tmp_path / "rules.toml").write_text(RULE)
        fleet.start_coordinator()
        fleet.command("group", "add", "west", "a")
        fleet.command("rules", "set", rules, "--group", "west")
        fleet.start_station("a", SETTINGS)  # it was absent for those
        assert in_force(2)["detection_rules"] == ["few-failures"]
        assert alerts_on(1, "192.0.2.5") == ["few-failures"]

        fleet.command("allow", "add", "192.0.2.5", "--direction", "source")
        assert in_force(3)["allow_rules"] == 1
        assert (alerts_on(2, "192.0.2.5"), alerts_on(3, "192.0.2.6")) == ([], ["few-failures"])
        assert "few-failures" in fleet.at("a", "status").stdout

        fleet.stop("a")
        fleet.stop("coordinator")
        fleet.command("policy", "rollback")
        fleet.start_station("a", SETTINGS)
        assert fleet.agent("a")["policy"]["version"] == 3
        assert (alerts_on(4, "192.0.2.5"), alerts_on(5, "192.0.2.6")) == ([], ["few-failures"])

        fleet.start_coordinator()
        in_force(4)
        assert alerts_on(6, "192.0.2.5") == ["few-failures"]
        fleet.command("policy", "rollback", 0)
        in_force(5)
        assert alerts_on(7, "192.0.2.7") == []
