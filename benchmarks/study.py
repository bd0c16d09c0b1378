"""`fl5g compare` on generated files of 5G-NIDD's size: `python -m benchmarks.study [SCALE] [OPTION...]`.

It times one strategy's 10 rounds. Options go to the command, in place of the usual ones. Accuracy on these
files means nothing.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import cost_of, report
from benchmarks.workloads import saved
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.training.synthetic import synthetic_class

CLASS_COUNTS = {
    "station1.csv": (406_959, 175_811, 76_121, 36_092, 10_022, 10_019, 7_887, 4_792, 613),
    "station2.csv": (70_778, 281_529, 64_691, 37_032, 10_030, 10_024, 8_019, 4_929, 542),
}
USUAL = ("--profile", "paper", "--one-profile", "--no-baselines")


def station(counts, scale, rng):
    sizes = zip(CLASSES, counts, strict=True)
    return Flows.concat([synthetic_class(name, rng, round(count * scale)) for name, count in sizes])


def main(scale="1", *options):
    rng, options = np.random.default_rng(0), options or USUAL
    with tempfile.TemporaryDirectory() as folder:
        files = [
            saved(station(counts, float(scale), rng), Path(folder, name), labels=True)
            for name, counts in CLASS_COUNTS.items()
        ]
        cost = cost_of(
            "fl5g", "compare", *files, "--out", Path(folder, "out"), "--strategy", "fedavg", *options
        )
    report("elapsed", f"{cost.seconds:.0f} s")
    report("CPU", f"{cost.cpu_seconds:.0f} s")
    report("peak memory", f"{cost.megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
