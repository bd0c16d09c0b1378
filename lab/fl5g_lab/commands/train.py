"""`fl5g train`"""

import argparse
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import write_atomically

if TYPE_CHECKING:
    from fl5g_lab.training import Trained
    from fl5g_shared.flows.batch import Flows

MAX_SEED = 2**32 - 1

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    summary = "train a model in one place, on labelled flow files"
    parser = commands.add_parser("train", help=summary, description=summary)
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="flows with labels")
    parser.add_argument("--out", metavar="MODEL", type=Path, required=True, help="the .onnx file to write")
    parser.add_argument(
        "--profile",
        choices=("live", "paper"),
        default="live",
        help="live is for the agent (the default); paper is the publication's preparation, for study only",
    )
    add_ordinary_flag(parser)
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same model (default: 0)")
    parser.set_defaults(handler=_train)


def add_ordinary_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ordinary",
        metavar="FILE",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        help="flows or captures without labels, all to be taken as Benign",
    )
    command.add_gtpu_port_flag(parser)


def _train(args: argparse.Namespace) -> int:
    _check(args)
    trained = _paper(args) if args.profile == "paper" else _live(args)

    from fl5g_shared.training.export import export

    write_atomically(args.out, export(*trained))
    log.info("wrote %s; score it on other rows with: fl5g evaluate FILE --model %s", args.out, args.out)
    return 0


def _check(args: argparse.Namespace) -> None:
    if not 0 <= args.seed <= MAX_SEED:
        raise ConfigError(f"--seed must be from 0 to {MAX_SEED}")
    if args.ordinary and args.profile == "paper":
        raise ConfigError("--ordinary is for the live profile; the publication used no other traffic")
    if not os.access(args.out.parent, os.W_OK) or (args.out.exists() and not args.out.is_file()):
        raise ConfigError(f"--out {args.out} must name a file in a folder that exists and can be written")
    if args.out.resolve() in {path.resolve() for path in (*args.files, *args.ordinary)}:
        raise ConfigError(f"--out {args.out} would overwrite an input file")


def _live(args: argparse.Namespace) -> "Trained":
    from fl5g_lab.labelled import benign_rows, live_rows

    flows, benign = live_rows(args.files).flows, benign_rows(args.ordinary, None, args.gtpu_ports)
    _announce(flows, len(benign))

    from fl5g_lab.training import train_live

    return train_live(flows, benign, args.seed)


def _paper(args: argparse.Namespace) -> "Trained":
    from fl5g_lab.labelled import paper_rows

    rows = paper_rows(args.files)
    _announce(rows.flows, 0)

    from fl5g_lab.training import train_paper

    return train_paper(rows, args.seed)


def _announce(flows: "Flows", benign: int) -> None:
    from fl5g_shared.flows.schema import CLASSES

    counts = ", ".join(f"{name} {(flows.label == code).sum():,}" for code, name in enumerate(CLASSES))
    log.info(
        "training on %s labelled rows (%s) and %s ordinary ones", f"{len(flows):,}", counts, f"{benign:,}"
    )
