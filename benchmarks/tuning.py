"""Validation accuracy by round: `python -m benchmarks.tuning STATION_FILE... --try SETTINGS...`.

SETTINGS are such as `strategy=fedadam,fedadam.eta=0.05`. No test row's score is printed, and the test rows
are the same for every seed, so choices made here are free of them.
"""

import argparse
import json
import logging

import numpy as np

from fl5g_coordinator.settings import LearningSettings
from fl5g_lab.study.datasets import read_stations
from fl5g_lab.study.design import StudyConfig
from fl5g_lab.study.profiles import prepare
from fl5g_lab.study.trials import trial
from fl5g_shared.cli import config


def settings_from(text):
    pairs = (part.split("=") for part in text.split(","))
    return config.load(LearningSettings, None, {k: v if k == "strategy" else json.loads(v) for k, v in pairs})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--try", dest="tries", nargs="+", required=True)
    parser.add_argument("--profile", nargs="+", default=["paper", "live"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    sites = read_stations(StudyConfig(tuple(args.files), tuple(args.profile)))
    for text in args.tries:
        design = StudyConfig(tuple(args.files), learning=settings_from(text))
        for profile in args.profile:
            prepared = (prepare(profile, sites, None, design, seed) for seed in args.seeds)
            curves = [[one.validation for one in trial(design.learning.strategy, rows)] for rows in prepared]
            mean = " ".join(f"{100 * value:5.1f}" for value in np.mean(curves, axis=0))
            print(f"{profile:5} {mean}  best {100 * np.max(curves, axis=1).mean():.2f}  {text}", flush=True)


if __name__ == "__main__":
    main()
