"""Round time, bytes and memory for fleets of real stations. `benchmarks.rounds` has 100 in one process.

Every station holds the same number of generated, labelled flows. Real stations share this host's cores, so
their round time grows with their number in a way that it would not on hosts of their own.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import report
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[2, 4, 8], help="a station takes about 1 GB")
    for count in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder:
            real_stations(count, Path(folder))


if __name__ == "__main__":
    main()
