import json
import os
import pty
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import UNLABELLED
from tests import records
from tests.processes import SCRIPTS, agent, run, running, status, wait_for
from tests.replay.receiving import receiving


@pytest.fixture
def endpoint(tmp_path):
    return f"ipc://{tmp_path}/s"


def flow_file(folder, count, name="flows.csv"):
    rows = (
        records.row(StartTime=1_700_000_000 + number / 100, SrcPkts=1 + number) for number in range(count)
    )
    (folder / name).write_bytes(records.text(*rows))
    return folder / name


@contextmanager
def replaying(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with running("fl5g-replay", *args, "--json", **options) as child:
        yield child


def summary(child, code=0):
    out, errors = child.communicate(timeout=60)
    assert child.returncode == code, errors
    return json.loads(out)


def test_a_replay_started_before_its_agent_is_classified_whole(tmp_path):
    with replaying(flow_file(tmp_path, 5000), "--state-dir", tmp_path / "state") as replay:
        assert b"no agent listens" in replay.stderr.readline()
        with agent(tmp_path / "state"):
            assert summary(replay)["sent"] == 5000
            wait_for(lambda: status(tmp_path / "state")["classified"] == 5000)


def test_flows_arrive_as_read_with_their_origin_and_released_labels(tmp_path, endpoint):
    plain, labelled = flow_file(tmp_path, 3), tmp_path / "BTS_1.csv"
    rows = records.row(**records.EMPTY_UDP) + ",Benign", records.row(Dur="soon") + ",Benign"
    labelled.write_bytes(records.text(*rows, header=records.HEADER + ",Attack Type"))
    with receiving(endpoint) as receiver, replaying(plain, labelled, "--to", endpoint) as replay:
        receiver.until(lambda: receiver.count == 4)
        assert summary(replay).items() >= {"sent": 4, "rejected": 1, "messages": 2}.items()
    assert records.same(receiver.flows, load_flows([plain, labelled]))
    assert receiver.batches[1].mislabelled().all()
    assert [(one.origin, one.number) for one in receiver.metadata] == [
        ("replay:flows.csv", 0),
        ("replay:BTS_1.csv", 1),
    ]


@pytest.mark.parametrize("address", ["ipc://{}/s", "tcp://127.0.0.1:*"])
def test_a_slow_agent_gets_every_flow(tmp_path, address):
    with (
        receiving(address.format(tmp_path)) as receiver,
        replaying(flow_file(tmp_path, 200), "--repeat", 60, "--to", receiver.endpoint) as replay,
    ):
        while receiver.count < 12_000:
            receiver.take()
            time.sleep(0.02)
        assert summary(replay)["sent"] == 12_000
    assert (np.diff(receiver.flows["StartTime"]) > 0).all(), "each pass is dated after the one before"


def test_an_agent_that_leaves_the_last_flows_unread_is_a_failure(tmp_path, endpoint):
    with replaying(flow_file(tmp_path, 200), "--repeat", 3, "--to", endpoint) as replay:
        with receiving(endpoint) as receiver:
            assert receiver.socket.poll(60_000)
            with pytest.raises(subprocess.TimeoutExpired):
                replay.wait(2)
        assert summary(replay, code=1)["interruptions"] == 1


@pytest.mark.parametrize("pace", [("--rate", 400), ("--rate", "recorded", "--speed", 4)])
def test_a_paced_replay_sends_small_messages(tmp_path, endpoint, pace):
    with (
        receiving(endpoint) as receiver,
        replaying(flow_file(tmp_path, 200), *pace, "--to", endpoint) as replay,
    ):
        receiver.until(lambda: receiver.count == 200)
        assert summary(replay)["messages"] > 1
    assert len(receiver.batches[0]) == 1
    assert receiver.flows["SrcPkts"].tolist() == list(range(1, 201))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_loop_outlasts_its_agent_and_reports_when_stopped(tmp_path, endpoint, stop):
    with replaying(flow_file(tmp_path, 10), "--loop", "--rate", 1000, "--to", endpoint) as replay:
        with receiving(endpoint) as first:
            first.until(lambda: first.count > 30)
        with receiving(endpoint) as second:
            second.take()
            replay.send_signal(stop)
            assert summary(replay, code=130)["interruptions"] == 1
    assert second.metadata[0].sender == first.metadata[0].sender
    assert second.metadata[0].number > first.metadata[-1].number


def test_a_pipe_is_sent_as_it_comes_and_can_be_interrupted(endpoint):
    with receiving(endpoint) as receiver, replaying("-", "--to", endpoint, stdin=subprocess.PIPE) as replay:
        replay.stdin.write(records.text(records.row()))
        replay.stdin.flush()
        receiver.take()
        replay.send_signal(signal.SIGINT)
        replay.wait(60)
        assert summary(replay, code=130)["sent"] == 1


def test_a_terminal_shows_progress(tmp_path, endpoint):
    screen, terminal = pty.openpty()
    with (
        receiving(endpoint),
        replaying(flow_file(tmp_path, 7), "--to", endpoint, stderr=terminal, env={"TERM": "xterm"}) as replay,
    ):
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", 0) as reader, suppress(OSError):  # a terminal ends with an error
            while text := reader.read(4096):
                shown += text
        assert summary(replay)["sent"] == 7
    assert b"100%" in shown and b"7 flows" in shown


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.csv"], "No such file"),
        (["notes.txt"], "notes.txt: "),
        (["-", "--loop"], "only once"),
        (["--rate", "0"], "not a positive number"),
        (["--to", "somewhere"], "is not an endpoint"),
        (["--to", "ipc://nobody", "--wait", "200ms"], "no agent came"),
    ],
)
def test_faults_are_reported_before_anything_is_sent(tmp_path, endpoint, args, message):
    (tmp_path / "notes.txt").write_text("no flows here\n")
    with receiving(endpoint) as receiver:
        done = run("fl5g-replay", "--to", endpoint, flow_file(tmp_path, 3), *args, check=False, cwd=tmp_path)
        assert done.returncode != 0 and message in done.stderr and "Traceback" not in done.stderr
        assert not receiver.socket.poll(0)


@pytest.mark.parametrize("flags", [(), ("--no-labels",)])
def test_labels_are_announced_or_left_out(tmp_path, endpoint, flags):
    labelled = tmp_path / "trial.csv"
    labelled.write_bytes(records.text(records.row() + ",SYNScan", header=records.HEADER + ",Attack Type"))
    words = flow_file(tmp_path, 1), labelled, "--repeat", 2, "--to", endpoint, *flags
    with receiving(endpoint) as receiver, replaying(*words) as replay:
        receiver.until(lambda: receiver.count == 4)
        errors = replay.communicate(timeout=60)[1].decode()
    warnings = [line for line in errors.splitlines() if "will train" in line]
    assert ["trial.csv" in line and "--no-labels" in line for line in warnings] == ([] if flags else [True])
    assert (receiver.flows.label != UNLABELLED).sum() == (0 if flags else 2)


@pytest.mark.parametrize("digits", [30, 400])
def test_too_many_passes_are_refused_in_one_line(tmp_path, endpoint, digits):
    done = run("fl5g-replay", flow_file(tmp_path, 1), "--repeat", "9" * digits, "--to", endpoint, check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "--repeat" in line


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("flows.csv", "not a socket"),
        ("flows.csv/s", "not a directory"),
        ("shut", "permission denied"),
        ("closed/s", "permission denied"),
    ],
)
def test_a_socket_that_cannot_be_opened_is_not_blamed_on_the_agent(tmp_path, path, cause):
    (tmp_path / "closed").mkdir(mode=0)
    ordinary = ["setpriv", "--securebits", "+noroot", "--bounding-set", "-all"] if os.geteuid() == 0 else []
    with receiving(f"ipc://{tmp_path}/shut"):
        (tmp_path / "shut").chmod(0)
        words = [SCRIPTS / "fl5g-replay", flow_file(tmp_path, 1), "--wait=2", f"--to=ipc://{tmp_path}/{path}"]
        done = subprocess.run([*ordinary, *words], capture_output=True, text=True)
    (tmp_path / "closed").rmdir()
    assert done.returncode == 1 and cause in done.stderr and "no agent" not in done.stderr
