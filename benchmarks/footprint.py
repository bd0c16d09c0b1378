"""Start-up times, the idle agent, and memory over a hundred million flows."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.measuring import CORES, agent_on, best_of, peak_megabytes, report, status_of
from tests.processes import running

IDLE_SECONDS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100)
    millions = parser.parse_args().millions
    with tempfile.TemporaryDirectory() as scratch:
        folder, state = Path(scratch), Path(scratch) / "state"
        small = workloads.saved(workloads.mixed(1000), folder / "small.csv")
        large = workloads.saved(workloads.mixed(1_000_000), folder / "large.csv")
        with agent_on(CORES, state) as child:
            for name, command in {
                "fl5g --help": ["fl5g", "--help"],
                "fl5g-agent --help": ["fl5g-agent", "--help"],
                "fl5g-coordinator --help": ["fl5g-coordinator", "--help"],
                "fl5g-agent status": ["fl5g-agent", "status", "--state-dir", state],
                "detect, 1,000 rows": ["fl5g-agent", "detect", small],
            }.items():
                report(name, f"{best_of(5, *command).seconds:.2f} s")
            agent = psutil.Process(child.pid)
            report("idle agent", f"{agent.cpu_percent(IDLE_SECONDS):.2f}% of a core")
            with running("fl5g-replay", large, "--loop", "--state-dir", state):
                sizes = [megabytes_after(agent, state, share * millions * 1e6) for share in (0.1, 1)]
            peak = peak_megabytes(child.pid)
    report(f"memory after {millions // 10} million flows", f"{sizes[0]:.0f} MB")
    report(f"memory after {millions} million flows", f"{sizes[1]:.0f} MB", sizes[1] / sizes[0], "that")
    report("at its peak", f"{peak:.0f} MB")


def megabytes_after(agent, state, flows):
    while status_of(state)["classified"] < flows:
        time.sleep(0.2)
    return agent.memory_info().rss / 2**20


if __name__ == "__main__":
    main()
