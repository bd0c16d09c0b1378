"""One fleet, with each role in a network namespace of its own, taken through its life in order."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fl5g_agent.federation.supervisor import OOM_SCORE_ADJ
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.net import free_port
from fl5g_shared.training.export import untrained
from tests.federation.hosts import COORDINATOR, Hosts
from tests.fleet import QUICK_ROUNDS, Fleet, descendant, ended

INTERVAL = 3600
EXAMPLES = Path(__file__).parents[2] / "examples"
OWN = "own_strategy:Damped"

pytestmark = pytest.mark.needs("ip")


@pytest.fixture
def hosts():
    with Hosts("a", "b", "late") as hosts:
        yield hosts


@pytest.fixture
def fleet(hosts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    (folder / "untrained.onnx").write_bytes(untrained())
    (folder / "elsewhere").mkdir()
    outside = dict.fromkeys(["HOME", "TMPDIR"], str(folder / "elsewhere"))
    proxies = dict.fromkeys(["HTTPS_PROXY", "HTTP_PROXY"], f"http://{hosts.addresses['late']}:3128")
    options = {"address": f"{COORDINATOR}:8443", "model": folder / "untrained.onnx", "within": hosts.within}
    with Fleet(folder, config=f"interval = {INTERVAL}\n{QUICK_ROUNDS}", **options) as fleet:
        fleet.enroll("a")
        fleet.start_coordinator(env=outside | proxies | {"PYTHONPATH": str(EXAMPLES)})
        fleet.start_station("a", env=outside | proxies)
        fleet.start_station("b", env=outside | proxies)
        fleet.enroll("b")  # with both ends running
        fleet.wait_online("a", "b")
        yield fleet


def same_weights(one, other):
    one, other = Model.load(one).weights, Model.load(other).weights
    return all((one[name] == other[name]).all() for name in one)


def reload(fleet, learning=""):
    fleet.config.write_text(f"interval = 1\n{QUICK_ROUNDS}{learning}")
    fleet.processes["coordinator"].send_signal(signal.SIGHUP)


def first_labels_train_the_fleet_though_more_come_during_the_run(fleet):
    assert (fleet.status()["rounds"], fleet.status()["training"]) == (0, False)
    fleet.label("a", seed=1, per_class=20)
    fleet.wait(lambda: fleet.status()["rounds"])
    fleet.label("a", seed=2, per_class=300)
    fleet.wait(lambda: sum(fleet.station("a")["labels"].values()) == 9 * 320)
    fleet.wait(lambda: not fleet.station("a")["new_labels"])
    status = fleet.settle("a", "b")
    a, b = status["stations"]["a"], status["stations"]["b"]
    assert a["accuracy"] > 0.95 and a["false_alarm_rate"] < 0.2 and a["last_contact"] > time.time() - 60
    assert (status["history"][-1]["trained"], status["history"][-1]["sat_out"]) == (["a"], ["b"])
    assert not any(b["labels"].values()) and len(fleet.swaps("b")) >= 3


def the_trainer_gives_way_and_the_detector_stays_light(fleet):
    agent = fleet.processes["a"]
    trainer = descendant(agent, "federation.trainer")
    assert Path(f"/proc/{trainer.pid}/oom_score_adj").read_text().strip() == OOM_SCORE_ADJ
    mapped = " ".join(region.path for region in psutil.Process(agent.pid).memory_maps())
    assert not any(f"/{package}/" in mapped for package in ("tensorflow", "cryptography", "grpc", "pandas"))


def later_labels_wait_for_the_interval_and_no_labels_cost_no_round(fleet):
    rounds = fleet.status()["rounds"]
    fleet.label("a", seed=3)
    fleet.wait(lambda: fleet.station("a")["new_labels"])
    time.sleep(3)
    assert (fleet.status()["rounds"], fleet.status()["training"]) == (rounds, False)
    reload(fleet, 'strategy = "nowhere:Mine"')
    fleet.wait(lambda: "unchanged: the strategy nowhere:Mine" in (fleet.status().get("last_error") or ""))
    reload(fleet, f'strategy = "{OWN}"\narguments."{OWN}".rate = 0.9')
    fleet.wait(lambda: not fleet.station("a")["new_labels"])
    assert fleet.settle("a", "b")["rounds"] == rounds + 3
    time.sleep(3)
    assert (fleet.status()["rounds"], fleet.status()["training"]) == (rounds + 3, False)
    last = fleet.status()["history"][-3]
    assert (fleet.status()["strategy"], last["strategy"], last["outcome"]) == (OWN, OWN, "accepted")
    reload(fleet)


def a_late_joiner_gets_the_model_without_a_round(fleet, hosts):
    rounds, port = fleet.status()["rounds"], free_port()
    fleet.enroll("late")
    agent = fleet.start_station(
        "late", f'[federation]\nruntime_host = "127.0.0.9"\nruntime_port = {port}\nnice = 1'
    )
    assert fleet.settle("late")["rounds"] == rounds
    node = descendant(agent, "flower-supernode")
    listening = subprocess.check_output([*hosts.within("late"), "ss", "-Hltn"], text=True)
    assert [line.split()[3] for line in listening.splitlines()] == [f"127.0.0.9:{port}"]
    assert node.nice() == min(os.nice(0) + 1, 19)


def a_revoked_station_gets_no_model_and_says_why(fleet):
    before = fleet.agent("late")["model_version"]
    fleet.command("revoke", "late")
    fleet.command("model", "reseed", DEFAULT_MODEL)
    status = fleet.settle("a", "b", above=before)
    assert same_weights(fleet.folder / "b/models/current.onnx", DEFAULT_MODEL)
    fleet.wait(lambda: "revoked" in (fleet.agent("late")["federation"]["error"] or ""))
    assert fleet.agent("late")["model_version"] == before and "late" not in status["stations"]
    fleet.stop("late")


def the_fleet_rolls_back_while_one_station_is_pinned(fleet):
    fleet.at("b", "model", "rollback", "2")
    fleet.wait(lambda: fleet.agent("b")["model_version"] == 2 and fleet.station("b")["pinned"])
    before = fleet.status()["model_version"]
    fleet.command("model", "pin", "1")
    rounds = fleet.settle("a", above=before)["rounds"]
    fleet.at("a", "model", "export", "1", "--out", fleet.folder / "first.onnx")
    assert same_weights(fleet.folder / "a/models/current.onnx", fleet.folder / "first.onnx")
    assert fleet.agent("b")["model_version"] == 2
    fleet.label("a", seed=4)
    fleet.at("b", "model", "unpin")
    fleet.wait(lambda: fleet.station("a")["new_labels"])
    assert fleet.settle("a", "b")["rounds"] == rounds


def a_killed_trainer_and_a_killed_coordinator_do_not_end_a_run(fleet):
    rounds = fleet.status()["rounds"]
    fleet.command("model", "unpin")
    fleet.wait(lambda: fleet.status()["rounds"] > rounds)
    family = psutil.Process(fleet.processes["coordinator"].pid).children(recursive=True)
    family.append(descendant(fleet.processes["a"], "flower-supernode"))
    descendant(fleet.processes["a"], "federation.trainer").kill()
    fleet.processes["coordinator"].kill()
    fleet.wait(lambda: all(map(ended, family)))
    fleet.start_coordinator()
    fleet.wait_online("a", "b")
    fleet.wait(lambda: not fleet.station("a")["new_labels"])
    fleet.settle("a", "b")
    assert fleet.swaps("a") == sorted(set(fleet.swaps("a")))


def a_restored_coordinator_serves_the_admitted_and_uses_no_version_again(fleet):
    backup = fleet.folder / "backup.tar.gz"
    fleet.command("backup", "--out", backup)
    saved = fleet.status()["model_version"]
    fleet.command("model", "rollback", saved)
    latest = fleet.settle("a", "b", above=saved)["model_version"]
    fleet.stop("coordinator")
    shutil.rmtree(fleet.home)
    fleet.command("restore", backup, "--admit", "a")
    fleet.command("renew")
    fleet.start_coordinator()
    fleet.settle("a", above=latest)
    fleet.wait(lambda: "fl5g-coordinator admit b" in (fleet.agent("b")["federation"]["error"] or ""))
    assert fleet.agent("b")["model_version"] == latest and not fleet.agent("b")["federation"]["connected"]
    fleet.command("admit", "b")
    fleet.settle("a", "b", above=latest)
    kept = json.loads(fleet.at("a", "model", "list", "--json").stdout)
    assert {saved, latest, kept["in_use"]} <= {model["version"] for model in kept["models"]}


def ctrl_c_leaves_no_process(fleet):
    roles = [fleet.processes[name] for name in ("a", "b", "coordinator")]
    family = [child for role in roles for child in psutil.Process(role.pid).children(recursive=True)]
    assert len(family) >= 5
    for role in roles:
        role.send_signal(signal.SIGINT)
    assert [role.wait(60) for role in roles] == [0, 0, 0]
    fleet.wait(lambda: all(map(ended, family)), timeout=10)


def nothing_was_contacted_but_the_configured_peers(fleet, hosts):
    assert {name: hosts.strays(name) for name in hosts.pids} == {name: {} for name in hosts.pids}
    to_neighbour = f"import socket; socket.socket().connect_ex(('{hosts.addresses['b']}', 9))"
    subprocess.run([*hosts.within("a"), sys.executable, "-c", to_neighbour], check=True)
    assert hosts.strays("a"), "an attempt would have gone unseen"


def nothing_was_written_outside_the_state_directories(fleet):
    assert list((fleet.folder / "elsewhere").rglob("*")) == []


@pytest.mark.timeout(900)
def test_a_fleet_through_its_life(fleet, hosts):
    """One test, since each step starts from what the last one left."""
    first_labels_train_the_fleet_though_more_come_during_the_run(fleet)
    the_trainer_gives_way_and_the_detector_stays_light(fleet)
    later_labels_wait_for_the_interval_and_no_labels_cost_no_round(fleet)
    a_late_joiner_gets_the_model_without_a_round(fleet, hosts)
    a_revoked_station_gets_no_model_and_says_why(fleet)
    the_fleet_rolls_back_while_one_station_is_pinned(fleet)
    a_killed_trainer_and_a_killed_coordinator_do_not_end_a_run(fleet)
    a_restored_coordinator_serves_the_admitted_and_uses_no_version_again(fleet)
    ctrl_c_leaves_no_process(fleet)
    nothing_was_contacted_but_the_configured_peers(fleet, hosts)
    nothing_was_written_outside_the_state_directories(fleet)
