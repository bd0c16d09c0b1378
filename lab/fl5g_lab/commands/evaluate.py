"""`fl5g evaluate`"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fl5g_lab.commands.train import add_ordinary_flag
from fl5g_shared.cli import command
from fl5g_shared.cli.display import Section, percent, show
from fl5g_shared.errors import ConfigError
from fl5g_shared.service import runtime


def add_to(commands: command.Commands) -> None:
    summary = "score a model on labelled flow files, or its incidents on a manifest of captures"
    parser = commands.add_parser("evaluate", help=summary, description=summary)
    parser.add_argument("files", metavar="FILE", type=Path, nargs="*", help="flows with labels")
    parser.add_argument(
        "--model", metavar="MODEL", type=Path, help="an .onnx file (default: the built-in model)"
    )
    parser.add_argument(
        "--manifest", metavar="CSV", type=Path, help="score incidents on the captures that this file lists"
    )
    add_ordinary_flag(parser)
    parser.add_argument(
        "--as-released",
        action="store_true",
        help="leave 5G-NIDD's mislabelled flood as Benign, as the paper profile always does",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> int:
    if args.manifest and (args.files or args.ordinary or args.as_released):
        raise ConfigError("--manifest takes no other files, nor --as-released")
    if not args.files and not args.ordinary and not args.manifest:
        raise ConfigError("name at least one file to score")
    runtime.tune_runtime()
    from fl5g_lab.manifest import is_manifest

    if len(args.files) == 1 and not args.ordinary and is_manifest(args.files[0]):
        args.manifest = args.files[0]
    result = _score_incidents(args) if args.manifest else _score(args)
    if args.json:
        print(json.dumps(result))
    else:
        show(_incident_sections(result) if args.manifest else _sections(result))
    return 0


def _score_incidents(args: argparse.Namespace) -> dict[str, Any]:
    from fl5g_lab.incident_scores import score_manifest
    from fl5g_lab.manifest import read_manifest
    from fl5g_shared.model.model import DEFAULT_MODEL, load_live

    entries = read_manifest(args.manifest)
    return score_manifest(entries, load_live(args.model or DEFAULT_MODEL), args.gtpu_ports)


def _incident_sections(result: dict[str, Any]) -> Iterator[Section]:
    totals, detectors = result["totals"], ("rules alone", "host model alone", "both")
    rows = [
        (file["file"], *(_outcome(file[name]) for name in totals))
        for file in result["files"]
        if any(_outcome(file[name]) for name in totals)
    ]
    if rows:
        yield Section("Files with an attack or an incident", rows, ("file", *detectors))
    figures = {
        "attacks found": "found",
        "attacks missed": "missed",
        "false incidents": "false",
        "incidents of a wrong kind": "wrong_kind",
        "median seconds to alert": "median_seconds",
        "most seconds to alert": "longest_seconds",
    }
    rows = [(name, *(each[key] for each in totals.values())) for name, key in figures.items()]
    yield Section(f"Incidents in {len(result['files'])} files", rows, ("", *detectors))
    if result["skipped_roles"]:
        yield Section("Not scored", list(result["skipped_roles"].items()), ("role", "files"))


def _outcome(result: dict[str, Any]) -> str:
    after = "" if result["seconds"] is None else f" in {result['seconds']:.1f} s"
    parts = {
        f"found{after}": result["found"],
        "missed": result["found"] is False,
        f"{result['false']} false": result["false"],
        f"{result['wrong_kind']} of a wrong kind": result["wrong_kind"],
    }
    return ", ".join(text for text, applies in parts.items() if applies)


def _score(args: argparse.Namespace) -> dict[str, Any]:
    from fl5g_lab.labelled import benign_rows, live_rows, paper_rows
    from fl5g_lab.paper import PaperEncoding
    from fl5g_shared.flows.batch import Flows
    from fl5g_shared.flows.reader import Skipped
    from fl5g_shared.model.model import DEFAULT_MODEL, Model, load_live
    from fl5g_shared.model.scores import Scores

    path = args.model or DEFAULT_MODEL
    model, skipped = Model.load(path), Skipped()
    if (profile := model.info.profile) == "paper":
        if args.ordinary:
            raise ConfigError("--ordinary is for models of the live profile")
        rows, relabelled = paper_rows(args.files, skipped), 0
        x = PaperEncoding(model.info.features, model.scaling).encode(rows)
        scores = Scores.of(rows.labels, model.probabilities(x).argmax(axis=1))
    else:
        model = load_live(path)
        flows, relabelled = live_rows(args.files, correct=not args.as_released, skipped=skipped)
        flows = Flows.concat([flows, benign_rows(args.ordinary, skipped, args.gtpu_ports)])
        scores = Scores.of(flows.label, model.classify(flows).classes)
    return {"profile": profile, "relabelled": relabelled, "skipped": skipped.rows, **scores.to_dict()}


def _sections(result: dict[str, Any]) -> Iterator[Section]:
    figures = {
        "accuracy": "accuracy",
        "balanced accuracy": "balanced_accuracy",
        "macro F1": "macro_f1",
        "attack recall": "attack_recall",
        "false-alarm rate": "false_alarm_rate",
    }
    counts = [(key, result[key]) for key in ("profile", "rows", "skipped", "relabelled")]
    yield Section("Scores", [*counts, *((name, percent(result[key])) for name, key in figures.items())])
    numbers = [str(number + 1) for number in range(len(result["classes"]))]
    rows = [
        (f"{number} {name}", percent(result["recall"].get(name)), *verdicts)
        for number, name, verdicts in zip(numbers, result["classes"], result["confusion"], strict=True)
    ]
    yield Section("Confusion matrix: labels down, verdicts across", rows, ("label", "recall", *numbers))
