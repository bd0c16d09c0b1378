"""`fl5g evaluate`"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fl5g_lab.commands.train import add_ordinary_flag
from fl5g_shared.cli import command
from fl5g_shared.cli.display import Section, percent, show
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
    command.add_label_map_flag(parser)
    parser.add_argument(
        "--as-released",
        action="store_true",
        help="leave 5G-NIDD's mislabelled flood as Benign, as the paper profile always does",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> int:
    runtime.tune_runtime()
    from fl5g_lab.tasks.evaluate import evaluate

    result = evaluate(
        args.files,
        model=args.model,
        manifest=args.manifest,
        ordinary=args.ordinary,
        as_released=args.as_released,
        gtpu_ports=args.gtpu_ports,
        label_map=args.label_map,
    )
    if args.json:
        print(json.dumps(result))
    else:
        show(_incident_sections(result) if "totals" in result else _sections(result))
    return 0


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


def _sections(result: dict[str, Any]) -> Iterator[Section]:
    figures = {
        "accuracy": "accuracy",
        "balanced accuracy": "balanced_accuracy",
        "macro F1": "macro_f1",
        "attack recall": "attack_recall",
        "false-alarm rate": "false_alarm_rate",
    }
    counts = [(key, result[key]) for key in ("profile", "rows", "skipped", "relabelled")]
    counts += [("no verdict", result["no_verdict"])] if result["no_verdict"] else []
    yield Section("Scores", [*counts, *((name, percent(result[key])) for name, key in figures.items())])
    if unknown := result["unknown_labels"]:
        commonest = list(result["commonest_unknown_labels"].items())
        yield Section(f"Not scored: {unknown:,} rows with unknown labels", commonest, ("label", "rows"))
    numbers = [str(number + 1) for number in range(len(result["classes"]))]
    rows = [
        (f"{number} {name}", percent(result["recall"].get(name)), *verdicts)
        for number, name, verdicts in zip(numbers, result["classes"], result["confusion"], strict=True)
    ]
    yield Section("Confusion matrix: labels down, verdicts across", rows, ("label", "recall", *numbers))
