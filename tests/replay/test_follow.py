"""The sensor on a log that grows and is rotated."""

import gzip
import json
import time
from contextlib import contextmanager

import numpy as np
import pytest

from fl5g_replay.sensor import followed
from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.sensor import CaptureSupervisor
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto, State
from fl5g_shared.service.children import in_background
from tests.processes import agent, run, running, status, wait_for
from tests.writers import eve, zeek

WRITERS = zeek.WRITERS | eve.WRITERS


class Log:
    """A generated SYN scan, written on demand. Its ports number the records, from 1."""

    def __init__(self, folder, form, size=3000):
        ports = np.arange(1, size + 1)
        ends = {"SrcAddr": "192.0.2.1", "DstAddr": "192.0.2.2", "Sport": 40000, "Dport": ports}
        syns = {"Proto": Proto.TCP, "State": State.REQ, "SrcPkts": 1, "SrcBytes": 58}
        WRITERS[form](Flows.of(size, StartTime=time.time() + ports / 1000, **ends, **syns), folder / "all")
        lines = (folder / "all").read_bytes().splitlines(keepends=True)
        self.header = b"".join(line for line in lines[:-1] if line.startswith(b"#"))
        self._lines = iter(line for line in lines if not line.startswith(b"#"))
        self.path = folder / "flows.log"

    def records(self, count):
        return b"".join(next(self._lines) for _ in range(count))

    def add(self, data, suffix=""):
        with self.path.with_name(self.path.name + suffix).open("ab") as file:
            file.write(data)

    def rename(self, suffix):
        self.path.rename(f"{self.path}{suffix}")


class Follower:
    def __init__(self, path, limit):
        self.health, self.backlog, self.ports = Health(), Backlog(limit), []
        settings = SensorSettings(follow=str(path), backlog_flows=limit)
        self.source = followed.FollowedSource(settings, self.health, self.backlog)

    def expect(self, first, last):
        """These records, each once and in order, are all that has come since the last call."""
        ports = []
        while len(ports) <= last - first:
            ports += self.backlog.take(20, 0).flows["Dport"].tolist()
        assert ports == list(range(first, last + 1))

    @contextmanager
    def following(self):
        supervisor = CaptureSupervisor(self.source, self.health)
        done = in_background(supervisor.run)
        try:
            yield self
        finally:
            supervisor.stop.set()
            done.result()
        assert not self.backlog.size


@pytest.fixture(params=WRITERS)
def log(request, tmp_path, monkeypatch):
    monkeypatch.setattr(followed, "POLL_SECONDS", 0.005)
    return Log(tmp_path, request.param)


def test_it_starts_at_the_end_and_follows_renames(log):
    old, half = log.records(10), log.records(1)
    log.add(log.header + old + half[:40])
    with Follower(log.path, 1000).following() as follower:
        log.add(half[40:] + log.records(4))
        follower.expect(11, 15)
        log.rename(".1")
        log.add(log.records(5), ".1")
        follower.expect(16, 20)
        log.add(log.header + log.records(5))
        follower.expect(21, 25)
        log.add(log.records(5), ".1")  # by a writer that has not reopened its log yet
        follower.expect(26, 30)
        log.add(b"damaged\n" + log.records(5))
        follower.expect(31, 35)
    assert (follower.health.records_dropped_by_sensor, follower.health.restarts) == (1, 0)


@pytest.mark.parametrize("after", ["appends", "leaves a hole", "begins again", "is gzipped"])
def test_copytruncate_loses_no_unread_line(log, after):
    log.add(log.header + log.records(10))
    follower = Follower(log.path, 1000)
    log.add(log.records(50))
    cut = log.records(1)
    log.add(cut if after == "begins again" else cut[:30])
    copied = log.path.read_bytes()
    name, copy = (".1.gz", gzip.compress(copied)) if after == "is gzipped" else (".1", copied)
    log.add(copy, name)
    start = {"begins again": log.header, "leaves a hole": bytes(len(copied)) + cut[30:]}.get(after, cut[30:])
    log.path.write_bytes(start + log.records(100))  # and so it is longer than it was
    with follower.following():
        follower.expect(11, 161)
    assert follower.health.records_dropped_by_sensor == 0


def test_records_wait_in_the_logs_while_the_agent_is_away(log):
    log.add(log.header)
    with Follower(log.path, 100).following() as follower:
        for turn in range(4):
            log.add(log.records(500))
            log.rename(".old")
            log.add(log.header)
            wait_for(lambda turn=turn: len(follower.source._logs) == turn + 2, every=0.005)
        assert follower.backlog.size <= 100
        follower.expect(1, 2000)


def test_renamed_files_are_closed_and_their_last_line_is_read(log, monkeypatch):
    monkeypatch.setattr(followed, "ROTATED_SECONDS", 0)
    log.add(log.header)
    with Follower(log.path, 100).following() as follower:
        log.add(log.records(1).rstrip())
        log.rename(".1")
        log.add(log.header or b"\n")
        follower.expect(1, 1)
        assert len(follower.source._logs) == 1


def test_it_is_down_while_the_file_is_absent_or_wrong_and_then_recovers(tmp_path):
    log = Log(tmp_path, "zeek-tsv")
    with Follower(log.path, 100).following() as follower:
        wait_for(lambda: "does not exist" in (follower.health.last_error or ""), every=0.01)
        log.add(b"#separator \\x09\n#fields\tts\tuid\tquery\n")
        wait_for(lambda: "only conn.log" in follower.health.last_error, every=0.01)
        assert follower.health.state == "down"
        log.rename(".1")
        log.add(log.header + log.records(3))
        follower.expect(1, 3)
        wait_for(lambda: follower.health.state == "capturing", every=0.01)


def test_a_wrong_path_or_file_ends_the_sensor(tmp_path):
    (tmp_path / "notes").write_text("no flows\n")
    for name, cause in {"a/b": "No such file", "notes": "no header", "": "directory"}.items():
        done = run("fl5g-sensor", "--follow", tmp_path / name, "--state-dir", tmp_path, check=False)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert cause in done.stderr


def test_a_scan_in_a_rotated_log_raises_an_alert(tmp_path):
    log, state, alerts = Log(tmp_path, "eve"), tmp_path / "state", tmp_path / "alerts"
    log.add(log.records(100))
    (tmp_path / "sensor.toml").write_text(f'follow = "{log.path}"\nname = "eve"\n')

    def health():
        return status(state).get("origins", {}).get("sensor:eve", {}).get("health") or {}

    with (
        agent(state, "--alerts", alerts),
        running("fl5g-sensor", "--config", tmp_path / "sensor.toml", "--state-dir", state),
    ):
        wait_for(health)
        log.add(log.records(1000))
        log.rename(".1")
        log.add(log.records(1900))
        wait_for(lambda: health()["flows"] == status(state)["classified"] == 2900)
        assert health()["state"] == "capturing"
        alert = json.loads(wait_for(alerts.read_text).splitlines()[0])
    assert (alert["src_ip"], alert["dest_ip"]) == ("192.0.2.1", "192.0.2.2")
    assert "scan" in alert["alert"]["signature"].lower()
