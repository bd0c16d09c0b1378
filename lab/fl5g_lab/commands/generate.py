"""`fl5g generate`"""

import argparse
import logging
from pathlib import Path

from fl5g_lab.tasks.generate import DEFAULT_FLOWS, generate
from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.service import runtime

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    summary = "write generated, labelled flow records with attacks among them"
    parser = commands.add_parser("generate", help=summary, description=summary)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="a new CSV file; - is stdout")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--flows", metavar="N", type=int, default=DEFAULT_FLOWS, help="(default: %(default)s)")
    what.add_argument("--scenario", metavar="NAME", help="one attack or look-alike, such as slowloris")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="(default: %(default)s)")
    parser.set_defaults(handler=_generate)


def _generate(args: argparse.Namespace) -> int:
    piped = args.out == Path("-")
    if args.out.is_file() and not piped:
        raise ConfigError(f"{args.out} exists; remove it or name another file")
    runtime.tune_runtime()

    from fl5g_replay.scenarios.ra_csv import write_csv

    flows = generate(args.flows, args.scenario, args.seed)
    with open(1, "wb", closefd=False) if piped else args.out.open("wb") as file:
        write_csv(flows, file, labels=True)
    log.info("wrote %s generated flows to %s", f"{len(flows):,}", args.out)
    return 0
