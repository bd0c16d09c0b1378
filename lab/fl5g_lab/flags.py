"""Options that several commands have."""

import argparse
from pathlib import Path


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
