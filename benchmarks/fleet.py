"""Round time, bytes and memory as a fleet grows: real stations on this host, then many in one process.

Every station holds the same number of generated, labelled flows. Real stations share this host's cores, so
their round time grows with their number in a way that it would not on hosts of their own.
"""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import report
from fl5g_coordinator.learning_settings import LearningSettings
from fl5g_coordinator.model_store import ModelStore
from fl5g_coordinator.round_loop import RoundLoop
from fl5g_lab.study.local_fleet import LocalFleet, LocalStation
from fl5g_shared.examples import Examples
from fl5g_shared.model import SHIPPED, load_live
from fl5g_shared.snapshot import Snapshot
from fl5g_shared.specimens import specimens
from tests.fleet import Fleet

PER_CLASS = 500
ROUNDS = 5
IDLE_SECONDS = 20
MB = 2**20


def children(process):
    return psutil.Process(process.pid).children(recursive=True)


def family(process):
    return [psutil.Process(process.pid), *children(process)]


def megabytes(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / MB


def idle_cost(groups):
    before = {what: sum(sum(one.cpu_times()[:2]) for one in group) for what, group in groups.items()}
    time.sleep(IDLE_SECONDS)
    for what, group in groups.items():
        share = (sum(sum(one.cpu_times()[:2]) for one in group) - before[what]) / IDLE_SECONDS
        report(f"  idle: {what}", f"{megabytes(group):.0f} MB, {share:.1%} of a core")


def real_stations(count, folder):
    names, peaks = [f"s{number}" for number in range(count)], []
    print(f"{count} real stations")
    with Fleet(
        folder, config=f"[learning]\nrounds = {ROUNDS}\nmin_rounds = {ROUNDS}\nquorum = {count}"
    ) as fleet:
        coordinator = fleet.start_coordinator()
        for name in names:
            fleet.enroll(name)
            fleet.start_station(name, config="")
        fleet.wait_online(*names)
        time.sleep(3)
        station = children(fleet.processes[names[0]])
        idle_cost({"coordinator": family(coordinator), "a station's trainer and SuperNode": station})
        fleet.command("model", "pin")  # until every station has its labels
        for seed, name in enumerate(names):
            fleet.label(name, seed, PER_CLASS)
        fleet.wait(lambda: all(fleet.station(name)["new_labels"] for name in names))
        before = fleet.status()["stations"]
        fleet.command("model", "unpin")

        def finished():
            peaks.append((megabytes(family(coordinator)), megabytes(station)))
            return fleet.status()["rounds"] >= ROUNDS

        fleet.wait(finished, timeout=1200)
        status = fleet.status()
    first, *later = status["history"]
    assert all(len(one["trained"]) == count for one in status["history"]), status["history"]
    report("  first round", f"{first['seconds']:.1f} s")
    report("  later rounds, median", f"{statistics.median(one['seconds'] for one in later):.1f} s")
    for key, way in (("bytes_sent", "to"), ("bytes_received", "from")):
        total = sum(status["stations"][name][key] - before[name][key] for name in names)
        report(f"  HTTP bodies {way} a station, each round", f"{total / count / ROUNDS / 1000:.0f} kB")
    for what, peak in zip(
        ("coordinator", "a station's trainer and SuperNode"), np.max(peaks, axis=0), strict=True
    ):
        report(f"  peak: {what}", f"{peak:.0f} MB")


class TimedFleet(LocalFleet):
    seconds = 0.0

    def ask(self, request, stations):
        began = time.perf_counter()
        replies = super().ask(request, stations)
        self.seconds += time.perf_counter() - began
        return replies


def in_one_process(count, folder):
    print(f"{count} stations in one process")
    first = Snapshot.of(load_live(SHIPPED)).issued("benchmark", 0)
    ModelStore(folder).create(first)
    labelled = (Examples.of(specimens(np.random.default_rng(seed), PER_CLASS)) for seed in range(count))
    fleet = TimedFleet({f"s{number}": LocalStation(rows, first) for number, rows in enumerate(labelled)})
    rounds = RoundLoop(folder, fleet, LearningSettings()).run()
    next(rounds)  # TensorFlow's import
    fleet.seconds = 0
    record = next(rounds)
    report("  a later round, stations taking turns", f"{record.seconds:.1f} s")
    report("  the coordinator's part of it", f"{record.seconds - fleet.seconds:.2f} s")
    report("  messages to a station, each round", f"{record.bytes_sent / count / 1000:.0f} kB")
    report("  messages from a station, each round", f"{record.bytes_received / count / 1000:.0f} kB")
    tracemalloc.start()
    next(rounds)
    report(
        "  peak allocated in a round, stations included", f"{tracemalloc.get_traced_memory()[1] / MB:.0f} MB"
    )
    tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=int, nargs="*", default=[2, 4, 8], help="each takes about 1 GB")
    parser.add_argument("--in-process", type=int, nargs="*", default=[100])
    args = parser.parse_args()
    for measure, counts in ((real_stations, args.real), (in_one_process, args.in_process)):
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                measure(count, Path(folder))


if __name__ == "__main__":
    main()
