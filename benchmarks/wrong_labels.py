"""What wrong labels at one station cost the others, with the round loop in one process."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import report
from fl5g_lab.incident_scores import flows_of, score_flows
from fl5g_lab.labelled import live_rows
from fl5g_lab.manifest import ATTACK_ROLES, read_manifest
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model.host import HARMLESS
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.training.dataset import Dataset, Examples
from fl5g_shared.training.validation import binary_recall, score
from tests.agent.incidents.staging import windows_of
from tests.learning import Trial, shipped

COUNTS = (2, 8, 64, 256)
FLOWS_DISMISSED = 500  # of each attack
NONE = Flows.of(0)


def sample(data):
    """5G-NIDD's rows: those to label, and the fifth that the shipped model did not train on."""
    rows = live_rows(sorted(data.glob("5g-nidd/*.csv"))).flows
    test = np.arange(len(rows)) % 5 == 4
    return rows.take(~test), Examples.of(rows.take(test))


def some(flows, count, rng):
    return flows.take(rng.permutation(len(flows))[:count])


def mislabelled(rows, name, count, rng):
    return some(rows.take(rows.label == CLASSES.index(name)), count, rng).labelled(BENIGN)


def fleet_of(folder, *buffers, **settings):
    return Trial(Path(tempfile.mkdtemp(dir=folder)), shipped(), *buffers, **settings)


def refused(records):
    return f"refused in {sum('a' in record.dropped for record in records)} of {len(records)} rounds"


def flow_labels(data, folder):
    (rows, test), rng = sample(data), np.random.default_rng(0)
    for name in CLASSES[1:]:
        for count in COUNTS:
            fleet = fleet_of(folder, mislabelled(rows, name, count, rng), NONE)
            records = fleet.run()
            recall = binary_recall(score(fleet["b"].model, test))[CLASSES.index(name)]
            report(f"{count} {name} flows labelled Benign", f"recall {recall:.0%}; {refused(records)}")


def false_alarms(data, folder):
    """The right labels that are most like wrong ones: just those ordinary flows that the model flags."""
    ordinary = load_flows(sorted(data.glob("flows/benign/*.csv"))).labelled(BENIGN)
    verdicts, test = shipped().classes(Examples.of(ordinary).x), sample(data)[1]
    groups = {name: verdicts == code for code, name in enumerate(CLASSES) if code != BENIGN}
    for name, rows in {"any attack": verdicts != BENIGN, **groups}.items():
        if rows.any():
            fleet = fleet_of(folder, ordinary.take(rows), NONE)
            records, model = fleet.run(), fleet["b"].model
            left = score(model, Examples.of(ordinary.take(rows))).false_alarm_rate
            figure = f"{left:.0%} still flagged; recall {score(model, test).attack_recall:.1%}"
            report(f"{rows.sum()} real false alarms as {name}", f"{figure}; {refused(records)}")


class Attacks:
    def __init__(self, data):
        entries = read_manifest(data / "recorded/manifest.csv")
        self.flows = {
            each: Flows.concat(list(flows_of(each))) for each in entries if each.role in ATTACK_ROLES
        }
        self.found = self.found_by(Model.load(DEFAULT_MODEL))

    def found_by(self, model):
        return [
            entry
            for entry, flows in self.flows.items()
            if score_flows(entry, [flows], model, ["both"])["both"]["found"]
        ]

    def dismiss(self, station, entries, rng):
        flows = [some(self.flows[entry], FLOWS_DISMISSED, rng) for entry in entries]
        station.rows = Dataset.of(Flows.concat(flows).labelled(BENIGN))
        x = np.concatenate([windows_of(self.flows[entry]) for entry in entries])
        station.taught = Examples(x, np.full(len(x), HARMLESS, np.int8))

    def report(self, what, fleet, runs):
        records = [record for _ in range(runs) for record in fleet.run()]
        found = self.found_by(Model.load(fleet["b"].model.to_onnx()))
        lost = ", ".join(entry.file for entry in self.found if entry not in found) or "none"
        report(what, f" {len(found)} of {len(self.flows)} found; lost: {lost}; {refused(records)}")


def dismissals(data, folder, runs):
    attacks, (rows, _), rng = Attacks(data), sample(data), np.random.default_rng(0)
    attacks.report("64 HTTPFlood flows", fleet_of(folder, mislabelled(rows, "HTTPFlood", 64, rng), NONE), 1)
    for others, count in ("no labels", 0), ("right flow labels", 1000):
        fleet = fleet_of(folder, NONE, *(some(rows, count, rng) for _ in range(4)))
        attacks.dismiss(fleet["a"], [each for each in attacks.flows if each.role == "attack"], rng)
        attacks.report(f"every attack dismissed; others have {others}", fleet, runs)


def single_dismissals(data, folder, runs, only):
    attacks, rng = Attacks(data), np.random.default_rng(0)
    for entry in attacks.flows:
        if entry.role == "attack" and only in entry.file:
            fleet = fleet_of(folder, *[NONE] * 5)
            attacks.dismiss(fleet["a"], [entry], rng)
            attacks.report(f"{entry.path.name} dismissed", fleet, runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=("flows", "false-alarms", "all-dismissed", "one-dismissed"))
    parser.add_argument("--runs", type=int, default=20, help="after a dismissal")
    parser.add_argument("--only", default="", help="for one-dismissed: part of a file's name")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        match arguments.part:
            case "flows":
                flow_labels(arguments.data, scratch)
            case "false-alarms":
                false_alarms(arguments.data, scratch)
            case "all-dismissed":
                dismissals(arguments.data, scratch, arguments.runs)
            case "one-dismissed":
                single_dismissals(arguments.data, scratch, arguments.runs, arguments.only)
