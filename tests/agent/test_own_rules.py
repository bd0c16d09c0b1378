"""`rules`, `explain` and `incidents`, on files and with a running agent."""

import json
import signal

import numpy as np
import pytest

from fl5g_replay.scenarios.ra_csv import write_csv
from fl5g_replay.scenarios.traffic import Traffic, generate
from tests.agent.incidents.staging import ATTACKER, VICTIM
from tests.agent.sending import pusher, status_when
from tests.processes import agent, run, status, wait_for

MINE = '[[rule]]\nname = "mine"\nkind = "flood"\nwhen = "pair.failures_1m >= 30"\n'


def ask(*words):
    return json.loads(run("fl5g-agent", *words, "--json").stdout)


@pytest.fixture
def flows(tmp_path):
    """20 unanswered flows, twice."""
    for seed, name in enumerate(("a.csv", "b.csv")):
        with (tmp_path / name).open("wb") as file:
            traffic = Traffic(ATTACKER, VICTIM, 20, 2, dport=7000, state="INT")
            write_csv(generate(traffic, np.random.default_rng(seed)), file, labels=False)
    return tmp_path / "a.csv", tmp_path / "b.csv"


def test_rules_on_files(tmp_path, flows):
    (rules := tmp_path / "rules.toml").write_text(MINE + 'ignores = ["a.csv"]\nmatches = ["b.csv"]')
    nearest = ask("explain", f"::ffff:{ATTACKER}", flows[0], "--rules", rules)["rules"][0]
    assert [nearest[key] for key in ("rule", "value", "limit", "role")] == ["mine", 20, 30, "source"]
    checked = run("fl5g-agent", "rules", "--rules", rules, "--json", check=False)
    assert [each["passed"] for each in json.loads(checked.stdout)[-1]["examples"]] == [False, True]
    assert checked.returncode == 1
    assert "mine matches" in checked.stderr
    rules.write_text(MINE.replace("30", "10"))
    assert '"rule":["mine"]' in run("fl5g-agent", "detect", flows[0], "--rules", rules).stdout


def test_a_running_agent_reloads_explains_and_gives_current_figures(tmp_path, flows):
    rules = tmp_path / "rules.toml"
    (config := tmp_path / "agent.toml").write_text("")
    state, here = tmp_path / "state", ("--state-dir", tmp_path / "state")
    with agent(state, "--config", config) as child, pusher(state) as push:
        rules.write_text(MINE.replace("failures", "flaws"))
        config.write_text(f'[incidents]\nrules = "{rules}"\nidle = "5m"')
        child.send_signal(signal.SIGHUP)
        assert "flaws" in wait_for(lambda: status(state)["rules"]["error"])
        assert "flaws" in run("fl5g-agent", "run", "--config", config, "--check", *here, check=False).stderr
        rules.write_text(MINE)
        wait_for(lambda: not status(state)["rules"]["error"])
        push.send(flows[0].read_bytes())
        status_when(state, classified=20)
        assert "67%" in run("fl5g-agent", "explain", VICTIM, *here).stdout
        push.send(flows[1].read_bytes())
        status_when(state, classified=40)
        (listed,) = wait_for(lambda: ask("incidents", "list", *here))
        assert (listed["flows"], listed["figures"]) == (40, "current")
        shown = ask("incidents", "show", listed["id"], *here)
        assert (shown["flows"], shown["record"]["alert"]["metadata"]["flows"]) == (40, ["30"])
        assert [each["id"] for each in ask("explain", ATTACKER, *here)["incidents"]] == [listed["id"]]
        assert status(state)["alerts"] == 1
