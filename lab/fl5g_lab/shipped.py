"""Rebuilds the built-in model and its figures: `python -m fl5g_lab.shipped DATA`.

DATA holds `5g-nidd/*.csv` and `flows/benign/*.csv`. A fixed part of each is for the final figures alone.
Choices are made with `--validate`, which never looks at that part.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_lab.connections import whole_connections
from fl5g_lab.labelled import benign_rows, live_rows
from fl5g_shared.cli import command
from fl5g_shared.cli.display import Section, show
from fl5g_shared.errors import InputError
from fl5g_shared.files import write_atomically
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN
from fl5g_shared.model.features import features
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.model.scores import Scores
from fl5g_shared.training.augment import VLAN_TAG
from fl5g_shared.training.dataset import vector_ids
from fl5g_shared.training.hiding import FORMATS, hide

ROW_PARTS, CAPTURE_PARTS, FOLDS = 5, 4, 4
ATTACKER_TTL, VICTIM_TTL = 63, 59


class SourceData(NamedTuple):
    """Labelled 5G-NIDD rows, and benign captures, which are only ever split whole."""

    rows: Flows
    captures: list[Flows]

    def split(self, part: int, row_parts: int, capture_parts: int) -> tuple["SourceData", "SourceData"]:
        """All but one part, and that part."""
        rows = np.arange(len(self.rows)) % row_parts == part % row_parts
        numbers = range(part % capture_parts, len(self.captures), capture_parts)
        kept = [capture for number, capture in enumerate(self.captures) if number not in numbers]
        left_out = [self.captures[number] for number in numbers]
        return SourceData(self.rows.take(~rows), kept), SourceData(self.rows.take(rows), left_out)


def training_and_test(data: Path) -> tuple[SourceData, SourceData]:
    stations, captures = sorted(data.glob("5g-nidd/*.csv")), sorted(data.glob("flows/benign/*.csv"))
    if not stations or len(captures) < 2 * CAPTURE_PARTS:
        raise InputError(f"{data} needs 5g-nidd/*.csv, and {2 * CAPTURE_PARTS} or more flows/benign/*.csv")
    everything = SourceData(live_rows(stations).flows, [benign_rows([path]) for path in captures])
    return everything.split(-1, ROW_PARTS, CAPTURE_PARTS)


def trials(model: Model, trained_on: SourceData, test: SourceData) -> dict[str, Scores]:
    """Scores on the test sample as it is, and as other sites and formats would have recorded it."""
    rows, benign = test.rows, Flows.concat(test.captures)
    unseen = ~np.isin(vector_ids(features(rows)), vector_ids(features(trained_on.rows)))
    attackers = {"sTtl": benign["sTtl"] * 0 + ATTACKER_TTL, "dTtl": benign["dTtl"] * 0 + VICTIM_TTL}
    tagged = {
        f"{side}Bytes": rows[f"{side}Bytes"] + VLAN_TAG * rows[f"{side}Pkts"] for side in ("Src", "Dst")
    }
    cases = {
        "5G-NIDD": rows,
        "5G-NIDD, vectors not in training": rows.take(unseen),
        "5G-NIDD, 5 hops away": changed(rows, sTtl=rows["sTtl"] - 5, dTtl=rows["dTtl"] - 5),
        "5G-NIDD, with a VLAN tag": changed(rows, **tagged),
        "5G-NIDD, twice the RTT": changed(rows, SynAck=rows["SynAck"] * 2, AckDat=rows["AckDat"] * 2),
        "5G-NIDD, half the window": changed(rows, SrcWin=rows["SrcWin"] / 2, DstWin=rows["DstWin"] / 2),
        "ordinary": benign,
        "ordinary, the attackers' TTLs": changed(benign, **attackers),
    }
    connections = Flows.concat([whole_connections(capture) for capture in test.captures])
    for name, hidden in FORMATS.items():
        cases[f"5G-NIDD, as {name}"] = hide(rows, *hidden)
        cases[f"ordinary, as {name}"] = hide(benign, *hidden)
        cases[f"ordinary connections, as {name}"] = hide(connections, *hidden)
    return {name: Scores.of(flows.label, model.classify(flows).classes) for name, flows in cases.items()}


def changed(flows: Flows, **columns: NDArray[np.float64]) -> Flows:
    flows = replace(flows, numbers=flows.numbers.copy())
    for name, values in columns.items():
        flows[name][:] = values
    return flows


def _build(sample: SourceData, seed: int) -> bytes:
    from fl5g_lab.training import train_live
    from fl5g_shared.training.export import export

    return export(*train_live(sample.rows, Flows.concat(sample.captures), seed))


def _folds(sample: SourceData, seed: int) -> Iterator[dict[str, Scores]]:
    for fold in range(FOLDS):
        training, validation = sample.split(fold, FOLDS, FOLDS)
        yield trials(Model.load(_build(training, seed)), training, validation)


def _rebuild(args: argparse.Namespace) -> int:
    training, test = training_and_test(args.data)
    if args.validate:
        folds = list(_folds(training, args.seed))
        results = {name: Scores.pooled(fold[name] for fold in folds) for name in folds[0]}
    else:
        write_atomically(args.out, _build(training, args.seed), 0o644)
        results = trials(Model.load(args.out), training, test)
    benign = {name: int(s.confusion[BENIGN].sum()) for name, s in results.items()}
    rows = [
        (name, s.rows, s.accuracy, s.macro_f1, s.attack_recall, benign[name], s.false_alarm_rate)
        for name, s in results.items()
    ]
    columns = ("", "rows", "accuracy", "macro F1", "attack recall", "benign rows", "flagged")
    title = "Validation folds" if args.validate else "Test sample"
    show([Section(title, rows, columns), Section("Recall on 5G-NIDD", results["5G-NIDD"].recall.items())])
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="fl5g_lab.shipped", description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--out", metavar="MODEL", type=Path, default=DEFAULT_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validate", action="store_true", help="cross-validate, and write nothing")
    parser.set_defaults(handler=_rebuild)
    command.run(parser)


if __name__ == "__main__":
    main()
