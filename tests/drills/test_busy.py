"""Rounds on two cores that eight busy loops also want, with default settings. Run with -s for the times."""

import os
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pytest

from fl5g_shared.flows.schema import UNLABELLED
from fl5g_shared.service import children
from fl5g_shared.training.synthetic import synthetic_flows
from tests.fleet import Fleet, descendant

LOOPS, MODEL_WITHIN, LIMIT = 8, 600, 1200
STATIONS = ("a", "b")
SPIN = "while :; do :; done"
pytestmark = pytest.mark.timeout(LIMIT)


@pytest.fixture(autouse=True)
def two_cores():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


def load(stack, sessions):
    """Where the kernel shares out time by session, loops in a session each take the most."""
    script = f"({SPIN}) & " * (LOOPS // sessions) + "wait"
    for _ in range(sessions):
        loops = children.spawn(["timeout", str(LIMIT), "sh", "-c", script], stdout=subprocess.DEVNULL)
        stack.callback(children.stop, loops)


@pytest.mark.parametrize("sessions", [LOOPS, 1], ids=["apart", "together"])
@pytest.mark.parametrize("loaded", ["from_the_start", "once_idle"])
def test_busy_stations_get_a_new_model_and_no_trainer_is_restarted(tmp_path, loaded, sessions):
    with Fleet(tmp_path, config="") as fleet, ExitStack() as loops:
        for name in STATIONS:
            fleet.enroll(name)
        if loaded == "from_the_start":
            load(loops, sessions)
        fleet.start_coordinator()
        for name in STATIONS:
            fleet.start_station(name, config="")
        if loaded == "once_idle":
            fleet.wait_online(*STATIONS)
            load(loops, sessions)
        labelled, said = time.monotonic(), set()
        for seed, name in enumerate(STATIONS):
            fleet.label(name, seed)

        def arrived():
            agents = {name: fleet.agent(name) for name in STATIONS}
            for name, agent in agents.items():
                federation = agent.get("federation", {})
                assert not federation.get("restarts"), federation
                errors = {name: federation.get("error"), "coordinator": fleet.station(name).get("last_error")}
                said.update(where for where, error in errors.items() if "starved" in (error or ""))
            return all(agent.get("model_version") for agent in agents.values()) or time.sleep(2)

        fleet.wait(arrived, MODEL_WITHIN)
        took, average = time.monotonic() - labelled, os.getloadavg()[0]
        fleet.send("a", synthetic_flows(np.random.default_rng(9), 10).labelled(UNLABELLED), origin="live")
        print(f"\na model {took:.0f} s after the labels, at load average {average:.1f}")
        print(f"starvation was named by: {sorted(said)}\n{fleet.log('coordinator')}")
        assert took < MODEL_WITHIN
        if sessions == LOOPS:
            assert said == {*STATIONS, "coordinator"}


def test_a_server_app_that_is_slow_to_start_keeps_its_run(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.enroll("a")
        coordinator = fleet.start_coordinator()
        fleet.start_station("a")
        fleet.label("a", seed=0)
        server_app = fleet.wait(lambda: descendant(coordinator, "flwr-serverapp"))
        server_app.suspend()
        time.sleep(40)
        server_app.resume()
        fleet.wait(lambda: fleet.status()["rounds"])
        assert "authentication failed" not in fleet.log("coordinator")
