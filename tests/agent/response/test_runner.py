import json
import sys
import time

import msgspec
import psutil
import pytest

from fl5g_agent.response.runner import HELD_BACK, Responder
from fl5g_agent.response.schedule import Schedule, metadata
from fl5g_agent.settings import AgentSettings, HistorySettings, ResponseSettings
from fl5g_agent.store import responses
from fl5g_shared.cli import config
from fl5g_shared.errors import ConfigError
from tests.processes import wait_for


def alert(incident, phase, **fields):
    return {"alert": {"metadata": {"incident_id": [incident], "phase": [phase]}}, **fields}


def settings(command=("true",), **values):
    return config.load(ResponseSettings, None, {"command": command, **values})


def due(schedule, now):
    records = iter(lambda: schedule.next(now), None)
    return [(metadata(each, "incident_id"), metadata(each, "phase")) for each in records]


def outcomes(folder, incident):
    with responses.RESPONSES.reading(folder) as db:
        return [(each.phase, each.result, each.output) for each in responses.read(db, incident)]


def test_it_is_off_by_default():
    assert AgentSettings().response is None


@pytest.mark.parametrize("values", [{"command": "a | b"}, {"command": []}, {"timeout": 0}, {"repeat": "1ms"}])
def test_bad_settings_are_refused(values):
    with pytest.raises(ConfigError, match=next(iter(values))):
        settings(**values)


def test_the_rate_limit_delays_new_incidents_and_no_close():
    schedule = Schedule(settings(max_per_minute=1))
    assert [schedule.add(alert(name, "open"), 0) for name in "abc"] == [True, False, False]
    for name in "a", "b", "from before a crash":
        schedule.add(alert(name, "close"), 1)
    assert due(schedule, 59) == [("a", "open"), ("a", "close"), ("from before a crash", "close")]
    assert due(schedule, 60) == [("c", "open")]


def test_a_long_incident_is_repeated_with_its_latest_alert():
    schedule = Schedule(settings())
    schedule.add(alert("a", "open"), 0)
    schedule.add(alert("a", "update", src_ip="192.0.2.9"), 100)
    assert due(schedule, 299) == [("a", "open")]
    assert schedule.next(300) == alert("a", "open", src_ip="192.0.2.9")
    schedule.add(alert("a", "close"), 301)
    assert due(schedule, 9999) == [("a", "close")]


def test_the_command_gets_the_alert_and_its_arguments_as_they_are(tmp_path):
    command = [sys.executable, "-c", "import sys; print(sys.argv[1], input())", "$HOME;*"]
    with Responder(tmp_path, settings(command, max_per_minute=1), HistorySettings()) as responder:
        for each in alert("a", "open"), alert("b", "open"), alert("a", "update"), alert("a", "close"):
            responder.send(msgspec.json.encode(each))
    assert outcomes(tmp_path, "a") == [
        (phase, "done", f"$HOME;* {msgspec.json.encode(alert('a', phase)).decode()}")
        for phase in ("open", "close")
    ]
    assert outcomes(tmp_path, "b") == [("open", HELD_BACK, "")]


def test_a_stuck_command_is_killed_with_its_children_while_alerts_go_on(tmp_path):
    stuck = settings(["sh", "-c", "sleep 60 & echo $!; wait"], timeout=1)
    with Responder(tmp_path, stuck, HistorySettings()) as responder:
        responder.send(json.dumps(alert("a", "open")).encode())
        time.sleep(0.1)
        responder.send(json.dumps(alert("a", "update")).encode())
        assert responder.status()["runs"] == 0
        wait_for(lambda: responder.status()["runs"])
        assert "killed after 1 s" in responder.status()["error"]
    [(_, _, pid)] = outcomes(tmp_path, "a")
    wait_for(lambda: not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie", 5)


def test_a_missing_program_is_reported(tmp_path):
    with Responder(tmp_path, settings([str(tmp_path / "absent")]), HistorySettings()) as responder:
        responder.send(json.dumps(alert("a", "open")).encode())
    [(_, result, output)] = outcomes(tmp_path, "a")
    assert result.startswith("exit status") and "absent" in output
