import csv
import fcntl
import itertools
import json
import os
import signal
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import msgspec
import numpy as np
import pytest

from fl5g_agent.store.buffer import summary
from fl5g_replay.scenarios.ra_csv import write_csv
from fl5g_replay.scenarios.station import station_stream
from fl5g_shared import wire
from fl5g_shared.files import write_atomically
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.net import free_port
from tests.agent.sending import pusher, status_when, subscriber
from tests.processes import agent, run, status, wait_for
from tests.records import EMPTY_UDP, HEADER, row, text


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    path = tmp_path_factory.mktemp("traffic") / "generated.csv"
    with path.open("wb") as file:
        write_csv(station_stream(np.random.default_rng(1), 6000), file, labels=True)
    return path


def numbered(number, sender="one"):
    return [text(row()), msgspec.json.encode(wire.Metadata("test", sender, number))]


def shipped_as(version):
    """The shipped model under another version number, without the cost of an export."""
    import onnx

    model = onnx.load(DEFAULT_MODEL)
    (info,) = (entry for entry in model.metadata_props if entry.key == "fl5g.info")
    info.value = json.dumps(json.loads(info.value) | {"version": version})
    return model.SerializeToString()


def test_run_and_detect_agree_however_the_input_is_cut(tmp_path, traffic):
    run("fl5g-agent", "detect", traffic, "--verdicts", tmp_path / "verdicts.csv")
    with (tmp_path / "verdicts.csv").open() as file:
        detected = list(csv.DictReader(file))
    header, *lines = traffic.read_bytes().splitlines(keepends=True)
    flows, rng = load_flows([traffic]), np.random.default_rng(2)
    with agent(tmp_path), subscriber(tmp_path, b"verdicts") as verdicts, pusher(tmp_path) as push:
        for largest in 2, 40, 5000:
            start = 0
            while start < len(lines):
                rows = slice(start, start := start + int(rng.integers(1, largest + 1)))
                if rng.random() < 0.8:
                    push.send(header + b"".join(lines[rows]))
                else:
                    push.send_multipart(wire.encode(flows.take(rows), wire.Metadata("arrow")))
            classes, confidence = [], []
            while len(classes) < len(lines):
                batch = verdicts()
                classes += batch["class"]
                confidence += batch["confidence"]
            assert classes == [verdict["class"] for verdict in detected]
            assert confidence == pytest.approx([float(one["confidence"]) for one in detected], abs=1e-4)


def test_100_swaps_under_load_lose_repeat_and_reorder_nothing(tmp_path, traffic):
    flows = load_flows([traffic]).take(np.random.default_rng(3).permutation(5000)[:499])
    expected = [CLASSES[code] for code in Model.load(DEFAULT_MODEL).classify(flows).classes]
    (tmp_path / "models").mkdir()
    done, sent = threading.Event(), []

    def load():
        with pusher(tmp_path) as push:
            while not done.wait(0.01):
                for rows in slice(0, 200), slice(200, None):
                    push.send_multipart(wire.encode(flows.take(rows), wire.Metadata("load")))
                sent.append(len(flows))

    with agent(tmp_path), subscriber(tmp_path, b"verdicts") as verdicts:
        (thread := threading.Thread(target=load)).start()
        batches = []
        try:
            for version in range(1, 101):
                write_atomically(tmp_path / "models/current.onnx", shipped_as(version))
                while not batches or batches[-1]["model_version"] != version:
                    batches.append(verdicts())
        finally:
            done.set()
            thread.join()
        while batches[-1]["first"] + len(batches[-1]["class"]) < sum(sent):
            batches.append(verdicts())
        assert status_when(tmp_path, classified=sum(sent))["swaps"] == 100
    assert [name for batch in batches for name in batch["class"]] == expected * len(sent)
    assert (np.diff([batch["model_version"] for batch in batches]) >= 0).all()


def test_useless_messages_are_counted_and_cost_no_others(tmp_path):
    with agent(tmp_path), pusher(tmp_path) as push:
        for body in (
            *(b"", b"\xfe\xfd", b"\xff\xff\xff\xff junk", b"a,b\n1,2\n"),
            *(bytes(wire.MAX_MESSAGE_BYTES + 1), text(row(), "bad row", row())),
        ):
            push.send(body)
            push.send(text(row()))
        push.send_multipart([text(row()), b"no envelope"])
        found = status_when(tmp_path, classified=9)
    assert (found["received"], found["rejected"]) == (15, 6)
    assert found["messages"] == {"total": 13, "empty": 1, "garbage": 3, "oversized": 1, "lost": 0}


def test_a_sender_that_hangs_up_at_once_loses_nothing(tmp_path):
    with agent(tmp_path):
        for burst in 1, 2, 3:
            with pusher(tmp_path) as push:
                for _ in range(2000):
                    push.send(text(row()))
            status_when(tmp_path, classified=2000 * burst)
        rival = ["--state-dir", tmp_path / "rival", "--listen", wire.flows_endpoint(tmp_path)]
        assert "listens there already" in run("fl5g-agent", "run", *rival, check=False).stderr


def test_one_senders_large_message_stalls_no_sender(tmp_path, traffic):
    header, *lines = traffic.read_bytes().splitlines(keepends=True)
    with agent(tmp_path), pusher(tmp_path) as sensor, pusher(tmp_path) as importer:
        sent = 0
        for push, size in [*[(sensor, 1)] * 5, (importer, 12_000), (sensor, 1), (importer, 1)]:
            push.send(b"".join([header, *(lines * 2)[:size]]))
            assert status_when(tmp_path, classified=(sent := sent + size))["rejected"] == 0


def test_messages_near_the_size_limit_are_judged_whole_and_in_order(tmp_path, traffic):
    header, rows = traffic.read_bytes().split(b"\n", 1)
    flows = load_flows([traffic])
    expected = [CLASSES[code] for code in Model.load(DEFAULT_MODEL).classify(flows).classes]
    once = wire.to_ipc(flows.to_arrow())
    in_text, in_arrow = ((wire.MAX_MESSAGE_BYTES - len(header)) // len(body) for body in (rows, once))
    with agent(tmp_path), subscriber(tmp_path, b"verdicts") as verdicts:
        with pusher(tmp_path) as push:
            push.send(header + b"\n" + rows * in_text)
            push.send(wire.to_ipc(Flows.concat([flows] * in_arrow).to_arrow()))
        classes = []
        while len(classes) < len(flows) * (in_text + in_arrow):
            classes += verdicts()["class"]
    assert classes == expected * (in_text + in_arrow)


def test_sigterm_finishes_flows_and_flushes_alerts_and_buffer(tmp_path, traffic):
    with agent(tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        run("fl5g-replay", traffic, "--state-dir", tmp_path, "--rate", "max")
        child.terminate()
        alerts, log = child.communicate(timeout=60)
    total = len(load_flows([traffic]))
    assert child.returncode == 0
    assert f"{total} records received, {total} classified" in log.decode()
    metadata = [json.loads(line)["alert"]["metadata"] for line in alerts.splitlines()]
    opened, closed = ({m["incident_id"][0] for m in metadata if m["phase"] == [p]} for p in ("open", "close"))
    assert opened and opened == closed
    assert sum(summary(tmp_path).labels.values()) == total


@pytest.mark.parametrize("last", [row(), "bad row"], ids=["clean", "with a bad row"])
def test_sigterm_in_the_middle_of_a_parse_loses_no_flow(tmp_path, last):
    with agent(tmp_path, stderr=subprocess.PIPE) as child, subscriber(tmp_path, b"verdicts") as verdicts:
        with pusher(tmp_path) as push:
            push.send(text(*[row()] * 80_000, last))
        verdicts()
        for _ in range(50):
            child.terminate()
            time.sleep(0.001)
        log = child.communicate(timeout=60)[1].decode()
    assert "80001 records received" in log and "stopped" in log


def test_a_clean_restart_under_a_steady_sender_loses_at_most_the_message_in_hand(tmp_path):
    with pusher(tmp_path) as push:
        done, numbers = threading.Event(), itertools.count()

        def send():
            while not done.wait(0.02):
                push.send_multipart(numbered(next(numbers)))

        (thread := threading.Thread(target=send)).start()
        try:
            with agent(tmp_path):
                wait_for(lambda: status(tmp_path)["classified"])
            with agent(tmp_path):
                wait_for(lambda: status(tmp_path)["classified"])
                assert status(tmp_path)["messages"]["lost"] <= 1
                done.set()
        finally:
            done.set()
            thread.join()


def test_a_crash_shows_lost_messages_and_closes_its_incidents(tmp_path, traffic):
    with agent(tmp_path) as child, subscriber(tmp_path, b"alerts") as alerts, pusher(tmp_path) as push:
        push.send(traffic.read_bytes())
        incident = alerts()["alert"]["metadata"]["incident_id"][0]
        wait_for(lambda: incident in run("fl5g-agent", "incidents", "list", "--state-dir", tmp_path).stdout)
        for number in range(5):
            push.send_multipart(numbered(number))
        wait_for(lambda: status(tmp_path)["messages"]["total"] == 6)
        child.kill()
    with agent(tmp_path, "--alerts", tmp_path / "eve.json"), pusher(tmp_path) as push:
        for frames in numbered(8), numbered(0, "two"), numbered(9):
            push.send_multipart(frames)
        assert status_when(tmp_path, classified=3)["messages"]["lost"] == 3
    closing = [
        json.loads(line)["alert"]["metadata"] for line in (tmp_path / "eve.json").read_text().splitlines()
    ]
    assert closing and all(metadata["phase"] == ["close"] for metadata in closing)


def test_streamed_labels_are_corrected_and_counted(tmp_path):
    with agent(tmp_path), pusher(tmp_path) as push:
        push.send(text(row(**EMPTY_UDP) + ",Benign", row() + ",Benign", header=HEADER + ",Attack Type"))
        assert status_when(tmp_path, classified=2)["relabelled"] == 1
    assert {name: n for name, n in summary(tmp_path).labels.items() if n} == {"Benign": 1, "UDPFlood": 1}


def test_a_corrupt_model_leaves_the_last_good_one_in_use(tmp_path):
    (models := tmp_path / "models").mkdir()
    (models / "previous.onnx").write_bytes(shipped_as(4))
    (models / "current.onnx").write_bytes(shipped_as(5)[:-999])
    with agent(tmp_path), pusher(tmp_path) as push:
        assert "damaged" in status_when(tmp_path, model_version=4)["model"]["error"]
        write_atomically(models / "current.onnx", shipped_as(6))
        assert status_when(tmp_path, model_version=6)["model"]["error"] is None
        write_atomically(models / "current.onnx", b"rubbish")
        wait_for(lambda: "damaged" in run("fl5g-agent", "status", "--state-dir", tmp_path).stdout)
        push.send(text(row()))
        assert status_when(tmp_path, classified=1)["model_version"] == 6


def test_reload_takes_good_changes_and_survives_bad_ones(tmp_path):
    (config := tmp_path / "agent.toml").write_text("")
    with agent(tmp_path, "--config", config) as child:
        config.write_text("[outputs.file]\nmax_megabites = 1")
        child.send_signal(signal.SIGHUP)
        assert "max_megabites" in wait_for(lambda: status(tmp_path)["config"]["error"])
        assert "max_megabites" in run("fl5g-agent", "run", "--config", config, "--check", check=False).stderr
        config.write_text("[outputs.file]")
        child.send_signal(signal.SIGHUP)
        wait_for(lambda: "file" in status(tmp_path)["outputs"])
        (tmp_path / "allow.toml").write_text('[[allow]]\naddress = "nowhere"')
        assert "nowhere" in wait_for(lambda: status(tmp_path)["allow"]["error"])


def test_an_instance_in_a_deep_directory(tmp_path):
    deep = tmp_path / ("deep" * 40)
    assert run("fl5g-agent", "status", "--state-dir", deep, check=False).returncode == 1
    with agent(deep, "--metrics", "127.0.0.1:0") as child, pusher(deep) as push:
        assert "in use" in run("fl5g-agent", "run", "--state-dir", deep, check=False).stderr
        push.send(text(row()))
        address = status_when(deep, classified=1)["metrics"]
        with urllib.request.urlopen(f"http://{address}/metrics") as page:
            assert b'fl5g_flows_total{outcome="classified"} 1.0' in page.read()
        with agent(tmp_path / "beside", "--metrics", address):
            assert status(tmp_path / "beside")["metrics"] is None
        loaded = Path(f"/proc/{child.pid}/maps").read_text()
        assert not [
            name for name in ("pandas", "tensorflow", "grpc", "cryptography") if f"/{name}/" in loaded
        ]
    assert not status(deep)


@pytest.mark.parametrize(("listen", "cause"), [("tcp://0.0.0.0:5999", "CURVE"), ("5555", "not an endpoint")])
def test_endpoints_that_are_refused(tmp_path, listen, cause):
    assert cause in run("fl5g-agent", "run", "--state-dir", tmp_path, "--listen", listen, check=False).stderr


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--listen", "tcp://127.0.0.1", "not an endpoint"),
        ("--listen", "inproc://flows", "not an endpoint"),
        ("--publish", "tcp://127.0.0.1:99999", "not an endpoint"),
        ("--model", "missing.onnx", "missing.onnx"),
        ("--alerts", "missing/eve.json", "--alerts"),
        ("--alerts", "/", "--alerts"),
        ("--listen", "ipc:///missing/flows.sock", "`listen`"),
        ("--publish", f"ipc://{__file__}", "`publish`"),
        ("--listen", "tcp://*:5555", "CURVE"),
        ("--listen", "tcp://::1:5555", "brackets"),
    ],
)
def test_the_check_fails_on_what_would_stop_a_start(tmp_path, flag, value, cause):
    checked = run("fl5g-agent", "run", "--check", "--state-dir", tmp_path, flag, value, check=False)
    assert checked.returncode == 1 and cause in checked.stderr


def test_the_check_passes_before_the_first_start_and_beside_a_running_agent(tmp_path):
    state = tmp_path / "state"
    flags = ["--listen", wire.flows_endpoint(state), "--publish", f"tcp://127.0.0.1:{free_port()}"]
    flags += ["--alerts", state / "eve.json"]
    run("fl5g-agent", "run", "--check", "--state-dir", state, *flags)
    assert not state.exists()
    with agent(state, *flags), pusher(state) as push:
        run("fl5g-agent", "run", "--check", "--state-dir", state, *flags)
        push.send(text(row()))
        status_when(state, classified=1)


def test_a_stuck_reader_of_the_log_stalls_neither_detection_nor_the_exit(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    with (
        os.fdopen(reading, "rb"),
        os.fdopen(writing, "wb") as full,
        agent(tmp_path, stdout=full, stderr=full) as child,
        pusher(tmp_path) as push,
    ):
        push.send(text(row(), "bad row"))
        status_when(tmp_path, classified=1, rejected=1)
        child.terminate()
        assert child.wait(60) == 0
