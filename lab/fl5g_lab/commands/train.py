"""`fl5g train`"""

import argparse
import logging
import os
from pathlib import Path

from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import write_atomically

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
    command.add_label_map_flag(parser)
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same model (default: 0)")
    parser.add_argument(
        "--per-class",
        metavar="N",
        type=int,
        help="rows drawn from each class; fewer is quicker (default: 30000)",
    )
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
    if not os.access(args.out.parent, os.W_OK) or (args.out.exists() and not args.out.is_file()):
        raise ConfigError(f"--out {args.out} must name a file in a folder that exists and can be written")
    if args.out.resolve() in {
        path.resolve() for path in (*args.files, *args.ordinary, args.label_map) if path
    }:
        raise ConfigError(f"--out {args.out} would overwrite an input file")

    from fl5g_lab.tasks.train import train

    model = train(
        args.files,
        ordinary=args.ordinary,
        profile=args.profile,
        seed=args.seed,
        per_class=args.per_class,
        gtpu_ports=args.gtpu_ports,
        label_map=args.label_map,
    )
    write_atomically(args.out, model)
    log.info("wrote %s; score it on other rows with: fl5g evaluate FILE --model %s", args.out, args.out)
    return 0
