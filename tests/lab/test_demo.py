import json
import os
import re
import signal
import subprocess

import httpx
import psutil

from fl5g_coordinator.status import read_status
from tests.processes import run, running, wait_for
from tests.records import row, text


def test_two_real_stations_learn_from_nothing(data):
    done = run("fl5g", "demo", *sorted(data.glob("5g-nidd/station*.csv")), "--json")
    stations = json.loads(done.stdout)["stations"]
    assert [station["sent"] for station in stations] == [3228, 2772]
    for station in stations:
        assert station["classified"] == station["sent"] and station["swaps"] >= 3
        assert station["accuracy_first"] < 0.5 and station["accuracy_last"] >= 0.95
    assert "ALERT" in done.stderr and "373 relabelled" in done.stderr


def test_teaching_one_station_makes_the_other_alert_and_the_console_stays_up(tmp_path):
    def incidents():
        headers = {"Authorization": f"Bearer {token}"}
        return (
            httpx.get(f"{address}/api/incidents", headers=headers, trust_env=False).raise_for_status().json()
        )

    log = tmp_path / "log"
    with (
        log.open("wb") as errors,
        running(
            "fl5g",
            "demo",
            "--json",
            "--console",
            env={"TMPDIR": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as demo,
    ):
        summary = demo.stdout.readline()
        assert summary, log.read_text()
        address, token = re.search(r"Open (\S+) .* (\S+)\n", story := log.read_text()).groups()
        wait_for(lambda: sum(one["kind"] == "scan" for one in incidents()) == 2)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.terminate()
        assert demo.communicate(timeout=60)[0] == b"" and demo.returncode == 0
    for station in json.loads(summary)["stations"]:
        assert (station["alerts_before"], station["alerts_after"]) == (0, 1)
        assert station["classified"] == station["sent"] and station["swaps"] >= 1
        assert station["accuracy_first"] > 0.9 and station["accuracy_last"] > 0.9
    assert story.index(token) < story.index("HTTP requests") < story.index("station2: ALERT")
    wait_for(lambda: not any(map(is_alive, children)), timeout=10)
    assert not list(tmp_path.glob("fl5g-demo-*"))


def test_generated_traffic_is_called_so_and_ctrl_c_leaves_nothing(tmp_path):
    with running("fl5g", "demo", env={"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE) as demo:
        assert b"generated" in demo.stderr.readline()
        while b"HTTP requests" not in (line := demo.stderr.readline()):
            assert line, "the demo ended early"
        children = psutil.Process(demo.pid).children(recursive=True)
        assert not read_status(next(tmp_path.glob("fl5g-demo-*/coordinator")))["console"]
        demo.send_signal(signal.SIGINT)
        assert b"Traceback" not in demo.communicate(timeout=60)[1]
    assert demo.returncode == 130 and len(children) >= 3
    wait_for(lambda: not any(map(is_alive, children)), timeout=10)
    assert not list(tmp_path.glob("fl5g-demo-*"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_file_without_labels_is_refused(tmp_path):
    (tmp_path / "flows.csv").write_bytes(text(row()))
    assert "no labels" in run("fl5g", "demo", tmp_path / "flows.csv", check=False).stderr


def test_a_pipe_is_refused_before_anything_starts(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "give a file" in run("fl5g", "demo", tmp_path / "pipe", check=False, timeout=60).stderr
