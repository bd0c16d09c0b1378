"""What each training mechanism gains: `python -m benchmarks.ablation DATA [--only NAME...] [--off A+B...]`.

With all on, each is switched off in turn, over three seeds. Figures are percentages, none from a test row.
The scenarios are those of tests/coordinator/test_no_harm.py, scored on a validation fifth of the sample.
"""

import argparse
import logging
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from benchmarks import workloads
from benchmarks.measuring import MEASURED_CORE, cost_of
from fl5g_coordinator.settings import LearningSettings
from fl5g_lab.labelled import live_rows
from fl5g_lab.study.datasets import read_stations
from fl5g_lab.study.design import StudyConfig
from fl5g_lab.study.profiles import prepare
from fl5g_lab.study.trials import trial
from fl5g_shared.cli import config
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.training.dataset import Dataset
from fl5g_shared.training.synthetic import synthetic_class
from tests.coordinator.test_no_harm import keep_alives, scores, telemetry
from tests.learning import Trial, shipped, untrained

SEEDS = 10, 11, 12
OFF = {
    "nothing": {},
    "steering": {"steering": 0},
    "whitening": {"whiten": False},
    "rehearsal": {"local.rehearsal": 0},
    "emphasis": {"local.emphasis": 0},
}
DETECT_FLOWS = 1_000_000


class Data:
    def __init__(self, folder):
        self.folder, self.files = folder, sorted(folder.glob("5g-nidd/*.csv"))
        rows = Flows.concat([live_rows([path]).flows for path in self.files])
        fifth = np.arange(len(rows)) % 5  # the last is the test part, and is left out
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(fifth < 3))
        self.parts = [rows.take(part) for part in np.array_split(shuffled, 5)]
        self.validation = rows.take(fifth == 3)
        self.ordinary = load_flows(sorted(folder.glob("flows/benign/*.csv"))).labelled(BENIGN)


def study(profile, data, settings, _folder):
    """Validation accuracy of FedAvg's best round in `fl5g compare`."""
    design = StudyConfig(tuple(map(str, data.files)), (profile,), learning=settings)
    prepared = prepare(profile, read_stations(design), None, design, settings.seed)
    prepared = replace(prepared, settings=structs.replace(prepared.settings, steering=settings.steering))
    return max(one.validation for one in trial("fedavg", prepared))


def fleet_of(folder, settings, model, *buffers):
    fleet = Trial(folder, model, *buffers)
    fleet.settings = settings
    return fleet


def false_alarm(kind, five_stations, data, settings, folder):
    """Like flows still flagged at another station, after 30 are marked at one."""
    rng, parts = np.random.default_rng(settings.seed), data.parts
    marked, later, busy = kind(30, rng), kind(300, rng), synthetic_class("Benign", rng, 10_000)
    full = [Flows.concat([*parts[:3], busy, marked]), Flows.concat([*parts[3:], busy])]
    fleet = fleet_of(folder, settings, shipped(), *([marked, *parts[:4]] if five_stations else full))
    fleet.run()
    return scores(fleet["b"].model, later).false_alarm_rate


def new_class(data, settings, folder):
    """Recall of SlowrateDoS at a station that has never seen it."""
    label = CLASSES.index("SlowrateDoS")
    both = Flows.concat(data.parts[:3]), Flows.concat(data.parts[3:])
    fleet = fleet_of(folder, settings, untrained(), *(rows.take(rows.label != label) for rows in both))
    fleet.run()
    fleet["a"].rows = Dataset.of(both[0])
    fleet.run()
    return scores(fleet["b"].model, data.validation).recall["SlowrateDoS"]


def only_labels(data, settings, folder):
    """Accuracy, with a marked false alarm counted as a tenth of the rows, when it is all that is labelled."""
    rng = np.random.default_rng(settings.seed)
    fleet = fleet_of(folder, settings, shipped(), telemetry(30, rng), Flows.of(0))
    fleet.run()
    later = telemetry(len(data.validation) // 9, rng)
    return scores(fleet["b"].model, Flows.concat([data.validation, later])).accuracy


def ordinary(data, settings, folder):
    """Ordinary flows flagged after a run on 5G-NIDD from the shipped model."""
    halves = Flows.concat(data.parts[:3]), Flows.concat(data.parts[3:])
    fleet = fleet_of(folder, settings, shipped(), *halves)
    fleet.run()
    return scores(fleet["a"].model, data.ordinary).false_alarm_rate


MEASURES = {
    "only-labels": only_labels,
    "live": partial(study, "live"),
    "full-buffer": partial(false_alarm, keep_alives, False),
    "new-class": new_class,
    "five-stations": partial(false_alarm, keep_alives, True),
    "paper": partial(study, "paper"),
    "ordinary": ordinary,
    "full-buffer-udp": partial(false_alarm, telemetry, False),
    "five-stations-udp": partial(false_alarm, telemetry, True),
}


def switch_off(measure, names, data):
    changes = {key: value for name in names.split("+") for key, value in OFF[name].items()}
    figures, began = [], time.process_time()
    for seed in SEEDS:
        settings = config.load(LearningSettings, None, {"steering": 1, **changes, "seed": seed})
        with tempfile.TemporaryDirectory() as folder:
            figures.append(100 * MEASURES[measure](data, settings, Path(folder)))
    each, seconds = " ".join(f"{figure:6.2f}" for figure in figures), time.process_time() - began
    print(f"{measure:18} without {names:19} {np.mean(figures):6.2f} ({each}) {seconds:4.0f} s", flush=True)


def int8_graph(data):
    """`detect` on generated flows, and the verdicts on real ones, with and without the 8-bit graph."""
    with tempfile.TemporaryDirectory() as folder:
        models = {"with": DEFAULT_MODEL, "without": Path(folder, "float.onnx")}
        models["without"].write_bytes(shipped().to_onnx())
        flows = workloads.saved(workloads.mixed(DETECT_FLOWS), Path(folder, "flows.csv"))
        detect = partial(cost_of, "fl5g-agent", "detect", flows, "--model", cores=[MEASURED_CORE])
        seconds = [[detect(model).cpu_seconds for model in models.values()] for _ in SEEDS]
        for name, times in zip(models, np.transpose(seconds), strict=True):
            print(f"detect {name} the 8-bit graph: CPU seconds {times.round(2)}")
        attacks = load_flows(sorted(data.folder.glob("flows/attacks/*.csv")))
        real = Flows.concat([*data.parts, data.validation, data.ordinary, attacks])
        one, other = (Model.load(model).classify(real).classes for model in models.values())
    print(f"verdicts that differ: {(one != other).sum()} of {len(real)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=["int8", *MEASURES], default=["int8", *MEASURES])
    parser.add_argument("--off", nargs="+", default=list(OFF))
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    data = Data(args.data)
    for measure in args.only:
        if measure == "int8":
            int8_graph(data)
            continue
        for names in args.off:
            if measure != "paper" or names not in ("rehearsal", "emphasis"):  # it has neither
                switch_off(measure, names, data)


if __name__ == "__main__":
    main()
