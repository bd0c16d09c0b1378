"""One module for each subcommand. Each has `add_to(commands)` and imports what is heavy only when run."""

import argparse
from pathlib import Path


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="TOML", type=Path, help="the agent's configuration file")
