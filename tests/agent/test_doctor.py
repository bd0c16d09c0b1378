import json
import os
import shutil
import time
from collections import namedtuple

import pytest

from fl5g_agent import doctor as checks
from fl5g_agent.doctor import check_contact, check_running
from fl5g_agent.federation.client import Contact
from fl5g_shared.federation import check_in
from fl5g_shared.federation.check_in import CheckInReply, Version
from tests.fleet import Fleet
from tests.processes import agent, run, status, wait_for

DAY = 86400


def doctor(state_dir, *args, **options):
    """Findings by check. Whatever they are, each fault has a fix, and a failure shows in the exit status."""
    done = run("fl5g-agent", "doctor", "--state-dir", state_dir, "--json", *args, check=False, **options)
    findings = json.loads(done.stdout)
    assert all(bool(one["fix"]) == (one["result"] != "ok") for one in findings)
    assert done.returncode == any(one["result"] == "fail" for one in findings)
    return {one["check"]: one for one in findings}


def failed(findings):
    return {check for check, one in findings.items() if one["result"] == "fail"}


@pytest.fixture
def state_dir(tmp_path):
    (tmp_path / "state").mkdir(mode=0o700)
    return tmp_path / "state"


def test_a_station_is_well_once_flows_arrive(tmp_path, state_dir):
    with agent(state_dir, "--metrics", "", "--alerts", tmp_path / "eve.json"):
        assert failed(doctor(state_dir)) == {"flows"}
        run("fl5g", "generate", "--out", tmp_path / "flows.csv", "--flows", 2000)
        run("fl5g-replay", tmp_path / "flows.csv", "--state-dir", state_dir, "--rate", "max")
        wait_for(lambda: status(state_dir)["classified"])
        assert failed(doctor(state_dir)) == set()
        assert "OK   flows" in run("fl5g-agent", "doctor", "--state-dir", state_dir).stdout

        now, later = status(state_dir), time.time() + 3600
        assert {one.check for one in check_running(now, later) if one.result == "fail"} == {"flows"}
        now["outputs"]["error"] = "the webhook is down"
        now["rejected"] = now["received"]
        now["origins"]["n3\x1b"] = {"last_flow": None, "last_heard": 0, "health": {"error": "link down"}}
        found = {one.check: one for one in check_running(now, time.time())}
        assert [found[check].result for check in ("outputs", "records", "sensor")] == ["fail", "warn", "fail"]
        assert "link down" in str(found["sensor"]) and "\x1b" not in str(found["sensor"])


def test_every_fault_is_reported_in_one_run(tmp_path, state_dir):
    (tmp_path / "agent.toml").write_text("colour = 1")
    for damaged in state_dir / "models/current.onnx", state_dir / "federation/kit.json":
        damaged.parent.mkdir()
        damaged.write_text("damaged")
    state_dir.chmod(0o777)
    found = doctor(state_dir, "--config", tmp_path / "agent.toml")
    assert failed(found) == {"configuration", "permissions", "model", "agent", "coordinator"}
    assert "colour" in found["configuration"]["detail"]


def test_a_missing_state_directory_is_reported_and_not_made(tmp_path):
    assert failed(doctor(tmp_path / "absent")) == {"permissions"}
    assert not (tmp_path / "absent").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_file_that_root_left_behind_is_named(state_dir):
    (state_dir / "allow.toml").touch()
    shutil.chown(state_dir, "nobody")
    finding = checks.permissions(state_dir)
    assert finding.result == "fail" and "allow.toml" in finding.detail and "chown" in finding.fix


@pytest.mark.parametrize(
    ("folder", "file", "result"),
    [(0o700, 0o644, "ok"), (0o755, 0o600, "warn"), (0o755, 0o644, "fail"), (0o500, 0o600, "fail")],
)
def test_modes(state_dir, folder, file, result):
    (state_dir / "history").touch()
    (state_dir / "history").chmod(file)
    state_dir.chmod(folder)
    assert checks.permissions(state_dir).result == result


@pytest.mark.parametrize(("free", "result"), [(5e9, "ok"), (5e8, "warn"), (1e6, "fail")])
def test_disk(state_dir, monkeypatch, free, result):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
    assert checks.disk(state_dir).result == result


def test_a_read_only_disk(state_dir, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: namedtuple("Mount", "f_flag")(os.ST_RDONLY))
    assert checks.disk(state_dir).result == "fail"


@pytest.mark.parametrize(
    ("offset", "days", "newer", "faults"),
    [
        (1, 200, 0, {}),
        (30, 200, 0, {"clock": "fail"}),
        (-600, 3, 0, {"clock": "fail", "certificate": "warn"}),
        (0, 200, 1, {"release": "fail"}),
    ],
)
def test_clock_certificate_and_release(offset, days, newer, faults):
    answer = CheckInReply(Version("9", check_in.this_version().format + newer), time=0)
    findings = check_contact(Contact(answer, offset, days * DAY), now=0)
    assert {one.check: one.result for one in findings if one.result != "ok"} == faults


def test_a_coordinator_that_is_down_then_up_then_revokes(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.enroll("north")
        assert "cannot reach" in doctor(tmp_path / "north")["coordinator"]["detail"]
        fleet.start_coordinator()
        found = doctor(tmp_path / "north")
        assert [found[check]["result"] for check in ("coordinator", "certificate", "clock")] == ["ok"] * 3
        fleet.command("revoke", "north")
        assert "revoked" in doctor(tmp_path / "north")["coordinator"]["detail"]
