"""Faults in mid-round, with default timings. Run with -s to see how long each recovery took."""

import errno
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest

from fl5g_agent.store.buffer import summary
from fl5g_shared.flows.schema import UNLABELLED
from fl5g_shared.training.synthetic import synthetic_flows
from tests.federation.hosts import COORDINATOR, Hosts
from tests.federation.relay import relayed_fleet
from tests.fleet import Fleet, descendant, ended

RECOVERY = 180
LONG_RUN = "[learning]\nrounds = 8\nmin_rounds = 8\n"
pytestmark = pytest.mark.timeout(900)


def in_mid_run(fleet, *names):
    """Rounds follow each other at once, so after the first one the fleet is always within a round."""
    fleet.start_coordinator()
    for name in names:
        fleet.enroll(name)
        fleet.start_station(name)
    fleet.wait_online(*names)
    for seed, name in enumerate(names):
        fleet.label(name, seed)
    fleet.wait(lambda: fleet.status()["rounds"])
    time.sleep(0.4)


def still_detects(fleet, name):
    fleet.send(name, synthetic_flows(np.random.default_rng(9), 10).labelled(UNLABELLED), origin="live")


def recovers(fleet, fault, *names):
    """A round that began after the fault must be trained by these stations, and its model must reach them."""
    since = time.time()

    def resumed():
        rounds = [one for one in fleet.status().get("history", []) if one["started"] > since]
        return any(one["outcome"] == "accepted" and set(names) <= set(one["trained"]) for one in rounds)

    fleet.wait(resumed, RECOVERY)
    print(f"\n{fault}: a whole round within {time.time() - since:.0f} s")
    fleet.wait(lambda: not any(fleet.station(name)["new_labels"] for name in names))
    fleet.settle(*names)
    for name in names:
        assert fleet.swaps(name) == sorted(set(fleet.swaps(name)))


@pytest.mark.parametrize(
    ("role", "word", "sent"),
    [
        ("coordinator", "flower-superlink", signal.SIGKILL),
        ("coordinator", "flwr-serverapp", signal.SIGKILL),
        ("a", "flower-supernode", signal.SIGKILL),
        ("a", "federation.trainer", signal.SIGKILL),
        ("a", "federation.trainer", signal.SIGTERM),
        ("coordinator", "flower-superlink", signal.SIGSTOP),
        ("a", "flower-supernode", signal.SIGSTOP),
        ("a", "federation.trainer", signal.SIGSTOP),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_rounds_resume_unaided_after_a_child_fails(tmp_path, role, word, sent):
    with Fleet(tmp_path, config=LONG_RUN) as fleet:
        in_mid_run(fleet, "a", "b")
        descendant(fleet.processes[role], word).send_signal(sent)
        still_detects(fleet, "a")
        recovers(fleet, f"{sent.name} to {word}", "a", "b")


def test_rounds_resume_after_the_coordinator_is_killed(tmp_path):
    with Fleet(tmp_path, config=LONG_RUN) as fleet:
        in_mid_run(fleet, "a", "b")
        fleet.processes["coordinator"].kill()
        still_detects(fleet, "a")
        fleet.start_coordinator()  # as its unit would
        recovers(fleet, "SIGKILL to the coordinator", "a", "b")


def test_a_killed_agent_keeps_its_labels_and_trains_on(tmp_path):
    with Fleet(tmp_path, config=LONG_RUN) as fleet:
        in_mid_run(fleet, "a", "b")
        still_detects(fleet, "a")
        fleet.label("a", seed=7)
        time.sleep(1)
        label = json.loads(
            fleet.at("a", "label", "normal", "--from", "1h ago", "--origin", "live", "--json").stdout
        )
        fleet.processes["a"].kill()
        fleet.start_station("a")
        held = summary(tmp_path / "a")
        assert sum(held.origins["generated"].values()) == 2 * 9 * 60
        assert [one["id"] for one in json.loads(fleet.at("a", "label", "list", "--json").stdout)] == [
            label["id"]
        ]
        assert held.operator["Benign"] == label["matched"] > 0
        fleet.at("a", "label", "withdraw", label["id"])
        recovers(fleet, "SIGKILL to the agent", "a", "b")


def test_rounds_resume_after_a_partition_of_two_minutes(tmp_path):
    with (
        Hosts("a", "b") as hosts,
        Fleet(tmp_path, address=f"{COORDINATOR}:8443", config=LONG_RUN, within=hosts.within) as fleet,
    ):
        in_mid_run(fleet, "a", "b")
        hosts.unplug("a")
        hosts.unplug("b")
        time.sleep(120)
        still_detects(fleet, "a")
        assert "cannot reach" in fleet.agent("a")["federation"]["error"] and not fleet.station("a")["online"]
        hosts.plug("a")
        hosts.plug("b")
        recovers(fleet, "partition", "a", "b")


def test_a_supernode_that_gives_up_without_exiting_is_restarted(tmp_path):
    with relayed_fleet(tmp_path, LONG_RUN) as (fleet, relay):
        in_mid_run(fleet, "a")
        node = descendant(fleet.processes["a"], "flower-supernode")
        relay.answer = lambda call: (500, b"") if "/fleet/" in call.path else relay.pass_on(call)
        time.sleep(12)
        assert not ended(node)
        relay.answer = relay.pass_on
        recovers(fleet, "HTTP 500", "a")
        assert ended(node)


def test_a_straggler_misses_the_deadline_and_the_rest_go_on(tmp_path):
    with Fleet(tmp_path, config=f'deadline = "25s"\n{LONG_RUN}') as fleet:
        in_mid_run(fleet, "a", "b")
        trainer = descendant(fleet.processes["a"], "federation.trainer")
        trainer.suspend()
        late = fleet.wait(lambda: [one for one in fleet.status()["history"] if "a" in one["failed"]])[0]
        trainer.resume()
        assert "deadline" in late["failed"]["a"] and late["outcome"] == "accepted" and "b" in late["trained"]
        recovers(fleet, "straggler", "a", "b")


def test_after_a_run_a_fresh_trainer_takes_the_place_of_the_one_with_tensorflow(tmp_path):
    with Fleet(tmp_path) as fleet:
        in_mid_run(fleet, "a")
        used = descendant(fleet.processes["a"], "federation.trainer")
        version = fleet.settle("a")["model_version"]
        fleet.wait(lambda: ended(used))
        fleet.wait_online("a")
        fresh = descendant(fleet.processes["a"], "federation.trainer")
        assert not any("tensorflow" in region.path for region in fresh.memory_maps())
        fleet.command("model", "rollback")
        fleet.settle("a", above=version)
        assert fleet.agent("a")["federation"]["restarts"] == 0


@contextmanager
def small_disk(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m,mode=700", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small disk needs CAP_SYS_ADMIN")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(path):
    with pytest.raises(OSError) as full, path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC


@pytest.mark.parametrize("role", ["a", "coordinator"])
def test_a_full_disk_is_reported_and_outlived(tmp_path, role):
    def error():
        said = fleet.agent("a")["federation"]["error"] if role == "a" else fleet.status()["last_error"]
        return os.strerror(errno.ENOSPC) in (said or "") or "disk is full" in (said or "")

    with small_disk(tmp_path / role), Fleet(tmp_path, config=LONG_RUN) as fleet:
        in_mid_run(fleet, "a")
        fill(tmp_path / role / "ballast")
        fleet.wait(error)
        still_detects(fleet, "a")
        assert fleet.agent("a")["model_version"] >= 1
        (tmp_path / role / "ballast").unlink()
        if role == "a":
            fleet.settle("a")
        else:
            recovers(fleet, "full disk", "a")
