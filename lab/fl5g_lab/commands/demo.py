"""`fl5g demo`."""

import argparse
import json
import sys
from contextlib import suppress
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
    parser.add_argument(
        "--console", action="store_true", help="serve the web console, and keep the fleet up until Ctrl-C"
    )
    parser.set_defaults(handler=demo)


def demo(args: argparse.Namespace) -> None:
    from fl5g_lab.console_demo import keep_running
    from fl5g_lab.demo import run_demo, stage, summary_sections
    from fl5g_lab.teaching_demo import run_story
    from fl5g_shared.cli.display import show

    def announce(line: str) -> None:
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

    with stage(announce if args.console else None) as (fleet, events, screen):
        summary = (
            run_demo(fleet, events, screen, args.files) if args.files else run_story(fleet, events, screen)
        )
        screen.stop()
        if args.json:
            print(json.dumps(summary), flush=True)
        else:
            show(summary_sections(summary))
        if args.console:
            with suppress(KeyboardInterrupt):
                events.log("the fleet stays up, with generated traffic and attacks, until Ctrl-C")
                announce(fleet.invitation)
                keep_running(fleet, [station["name"] for station in summary["stations"]], events)
