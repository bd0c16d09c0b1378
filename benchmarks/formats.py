"""Other tools' formats: what `detect` costs for each, and whether it finds the same as in Argus's."""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.measuring import MEASURED_CORE, best_of, report
from fl5g_lab.manifest import ATTACK_ROLES, ORDINARY_ROLES, read_manifest
from fl5g_replay.scenarios.station import background_traffic
from fl5g_shared.errors import InputError
from fl5g_shared.flows.reader import load_flows, read_flows
from tests.agent.incidents import staging
from tests.formats import WRITERS, found_as, found_in

SIZES = (10_000, 2_000_000)
TRIES = 2
SUBSCRIBERS, SEEDS = 2000, 3


def speed(folder, names, sizes):
    """The same traffic in each. A format may hold it in more or fewer rows than Argus."""
    for size in sizes:
        flows = workloads.mixed(size)
        argus = _seconds_a_row("Argus CSV", workloads.saved(flows, folder / "argus"))
        for name in names:
            WRITERS[name](flows, folder / "other")
            _seconds_a_row(name, folder / "other", argus)


def _seconds_a_row(name, path, argus=None):
    rows = sum(len(batch.flows) for batch in read_flows(path))
    cost = best_of(TRIES, "fl5g-agent", "detect", path, cores=[MEASURED_CORE])
    figure = f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB"
    report(f"{name}, {rows:,} rows", figure, argus and cost.seconds / rows / argus, "Argus CSV, a row")
    return cost.seconds / rows


def quality(folder, names, data):
    entries = read_manifest(data / "recorded/manifest.csv")
    attacks, ordinary = (
        {entry.path.name: load_flows([entry.path]) for entry in entries if entry.role in roles}
        for roles in (ATTACK_ROLES, ORDINARY_ROLES)
    )
    attacks |= {path.name: load_flows([path]) for path in sorted(data.glob("flows/attacks/*.csv"))}
    captures = staging.ordinary_captures(data)
    crowds = {
        f"crowd {seed} in {seconds} s": background_traffic(
            captures, np.random.default_rng(seed), SUBSCRIBERS, seconds
        )
        for seed in range(SEEDS)
        for seconds in (3600, 300)
    }
    for what, cases in (
        ("attacks as in Argus's", attacks),
        ("silent captures", ordinary),
        ("silent crowds", crowds),
    ):
        expected = {case: found_in(flows) if cases is attacks else set() for case, flows in cases.items()}
        for name in names:
            differing = []
            for case, flows in cases.items():
                try:
                    found = found_as(name, flows, folder)
                except InputError as error:
                    found = {str(error)}
                if found != expected[case]:
                    differing.append(f"    {case}: {sorted(found)}, and not {sorted(expected[case])}")
            report(f"{name}: {what}", f"{len(cases) - len(differing)} of {len(cases)}")
            print(*differing, sep="\n", end="\n" * bool(differing), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(WRITERS), help=", ".join(WRITERS))
    parser.add_argument("--data", type=Path, help="measure detection on this folder of real data, not speed")
    parser.add_argument("--rows", type=int, nargs="+", default=SIZES)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.data:
            quality(Path(scratch), arguments.formats, arguments.data)
        else:
            speed(Path(scratch), arguments.formats, arguments.rows)
