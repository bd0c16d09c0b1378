"""`fl5g demo`."""

import argparse
import json
from pathlib import Path

from fl5g_shared.cli import command


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("demo", help="watch one station learn what another is taught")
    parser.add_argument(
        "files",
        metavar="STATION_FILE",
        type=Path,
        nargs="*",
        help="labelled flows, a file for each station, to learn from nothing (default: generated traffic)",
    )
    parser.add_argument("--json", action="store_true", help="print the summary on stdout, as JSON")
    parser.set_defaults(handler=demo)


def demo(args: argparse.Namespace) -> None:
    from fl5g_lab.demo import run_demo, summary_sections
    from fl5g_lab.teaching_demo import run_story
    from fl5g_shared.cli.display import show

    summary = run_demo(args.files) if args.files else run_story()
    if args.json:
        print(json.dumps(summary))
    else:
        show(summary_sections(summary))
