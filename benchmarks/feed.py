"""What it costs to replay generated flows to an agent."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measuring import MEASURED_CORE, OTHER_CORE, agent_on, cost_of, report
from fl5g_shared.service import runtime
from tests.processes import running
from tests.replay.receiving import receiving

PACED_RATE = 50_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000, help="flows in a large input")
    args = parser.parse_args()
    runtime.tune_runtime()
    with tempfile.TemporaryDirectory() as scratch:
        time_replay(Path(scratch), args.size)


def cpu_seconds(child):
    process = psutil.Process(child.pid)
    return sum(sum(one.cpu_times()[:4]) for one in [process, *process.children()])


def time_replay(scratch, size):
    flows = workloads.mixed(size)
    small = workloads.saved(flows.take(slice(1000)), scratch / "small.csv")
    large = workloads.saved(flows, scratch / "large.csv")
    with agent_on([MEASURED_CORE], scratch) as agent:
        cost = cost_of("fl5g-replay", small, "--state-dir", scratch)
        report("replay, 1,000 rows", f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
        for passes in 1, 5:
            before = cpu_seconds(agent)
            cost = cost_of(
                "fl5g-replay", large, "--repeat", passes, "--state-dir", scratch, cores=[OTHER_CORE]
            )
            figure = f"{passes * size / cost.cpu_seconds:,.0f}/CPU s, {cost.megabytes:.0f} MB"
            ratio = (cpu_seconds(agent) - before) / cost.cpu_seconds
            report(f"replay, {size:,} rows x {passes}", figure, ratio, "the agent that it feeds")

    with (
        receiving(f"ipc://{scratch}/paced") as receiver,
        running("fl5g-replay", large, "--rate", PACED_RATE, "--to", receiver.endpoint),
    ):
        arrivals = []
        while receiver.count < min(size, 5 * PACED_RATE):
            receiver.socket.poll()
            arrivals.append(time.perf_counter())
            receiver.take()
    late = np.repeat(arrivals, list(map(len, receiver.batches))) - np.arange(receiver.count) / PACED_RATE
    median, tail = np.percentile(late - late.min(), [50, 99]) * 1000
    report(f"replay at {PACED_RATE:,}/s, behind schedule", f"p50 {median:.2f}, p99 {tail:.2f} ms")


if __name__ == "__main__":
    main()
