"""What every benchmark needs: pinned processes, their cost, and one way to print a figure."""

import os
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fl5g_shared.service import status_socket
from tests.processes import SCRIPTS, running, wait_for

CORES = sorted(os.sched_getaffinity(0))
MEASURED_CORE, OTHER_CORE = CORES[-1], CORES[0]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def cost_of(program, *args, cores=CORES, **options):
    """Run one of our commands to its end. GNU time is between, or its peak memory would start at ours."""
    command = ["taskset", "-c", ",".join(map(str, cores)), "time", "-f", "%U %S %M", SCRIPTS / program, *args]
    began = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options
    )
    seconds = time.perf_counter() - began
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    user, system, kilobytes = map(float, done.stderr.split()[-3:])
    return Cost(seconds, user + system, kilobytes / 1024)


def best_of(times, program, *args, **options):
    return min((cost_of(program, *args, **options) for _ in range(times)), key=lambda cost: cost.seconds)


@contextmanager
def on_core(core):
    os.sched_setaffinity(0, [core])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


@contextmanager
def agent_on(cores, state_dir, *args):
    command = [
        "-c",
        ",".join(map(str, cores)),
        "fl5g-agent",
        "run",
        "--state-dir",
        state_dir,
        "--metrics",
        "",
    ]
    with running("taskset", *command, *args, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        wait_for((state_dir / "control.sock").exists)
        status_of(state_dir)
        yield child


def peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def status_of(state_dir):
    return status_socket.ask(state_dir, "agent")


def report(what, figure, ratio=None, to=""):
    print(f"{what:<52}{figure:>24}" + (f"  {ratio:6.2f} x {to}" if ratio else ""), flush=True)
