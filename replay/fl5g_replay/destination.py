"""The flags that say which agent gets the flows."""

import argparse
from pathlib import Path

from fl5g_shared.process import state


def add_destination_flags(parser: argparse.ArgumentParser) -> None:
    where = parser.add_argument_group("the agent")
    where.add_argument("--to", metavar="ENDPOINT", help="where it listens (default: its state directory)")
    where.add_argument(
        "--key", metavar="FILE", type=Path, help="from `fl5g-agent keys add`, for another host"
    )
    state.add_state_dir_flag(parser, "agent")
