"""Half an hour of generated flows at 50,000 a second, with rounds and reloads, in real processes."""

import argparse
import json
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measuring import report
from fl5g_shared import wire
from fl5g_shared.training.synthetic import synthetic_flows
from tests.agent.sending import pusher
from tests.fleet import Fleet
from tests.processes import running

RATE = 50_000
FILE_FLOWS = 1_000_000
LOOKS = 30
LOOKS_PER_RUN = 3
LABELS_PER_CLASS = 3000  # so that the buffer is full before half time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = 60 * parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch), config="") as fleet:
        path = workloads.saved(workloads.mixed(FILE_FLOWS), fleet.folder / "mixed.csv")
        fleet.enroll("station")
        fleet.start_coordinator("--interval", f"{seconds / LOOKS}s")
        fleet.start_station("station", config="[outputs.file]\nmax_megabytes = 1\nbackups = 1")
        options = ["--rate", RATE, "--repeat", round(seconds * RATE / FILE_FLOWS), "--json"]
        with running(
            "fl5g-replay", path, *options, "--state-dir", fleet.folder / "station", stdout=subprocess.PIPE
        ) as replay:
            labelled = watch(fleet, seconds)
            summary = json.loads(replay.communicate()[0])
        sent = summary["sent"] + labelled
        fleet.wait(lambda: fleet.agent("station")["received"] >= sent)
        agent = fleet.agent("station")
        report("sent", f"{sent:,} in {summary['seconds']:.0f} s")
        report("classified", f"{agent['classified']:,}")
        report("rejected, and messages lost", f"{agent['rejected']}, {agent['messages']['lost']}")
        report("rounds, swaps and reloads", f"{fleet.status()['rounds']}, {agent['swaps']}, {LOOKS}")
        report("alerts, and those dropped", f"{agent['alerts']}, {agent['outputs']['file']['dropped']}")
        assert agent["classified"] == sent


def watch(fleet, seconds):
    """Reload and take a look at intervals, now and then with new labels. Returns how many flows that sent."""
    began, labelled = time.monotonic(), 0
    print("minute   agent: MB files  disk MB   coordinator: MB files  disk MB   model")
    for look in range(LOOKS):
        if look % LOOKS_PER_RUN == 0:
            flows = synthetic_flows(np.random.default_rng(look), LABELS_PER_CLASS)
            with pusher(fleet.folder / "station") as push:
                push.send_multipart(wire.encode(flows, wire.Metadata("labelled")))
            labelled += len(flows)
        fleet.processes["station"].send_signal(signal.SIGHUP)
        time.sleep(max(0, began + seconds * (look + 1) / LOOKS - time.monotonic()))
        use = "".join(use_of(fleet, name) for name in ("station", "coordinator"))
        print(
            f"{(time.monotonic() - began) / 60:6.1f}{use}{fleet.agent('station')['model_version']:6}",
            flush=True,
        )
    return labelled


def use_of(fleet, name):
    process, disk = psutil.Process(fleet.processes[name].pid), 0
    for path in (fleet.folder / name).rglob("*"):
        with suppress(FileNotFoundError):
            disk += path.stat().st_size
    return f"{process.memory_info().rss / 2**20:14.0f}{process.num_fds():6}{disk / 2**20:9.1f}"


if __name__ == "__main__":
    main()
