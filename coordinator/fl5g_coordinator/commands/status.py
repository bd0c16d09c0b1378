"""`fl5g-coordinator status`."""

import argparse

from fl5g_coordinator.status import lay_out, read_status
from fl5g_shared.cli import command, display
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("status", help="show the stations and the latest rounds")
    state.add_state_dir_flag(parser, "coordinator")
    display.add_status_flags(parser)
    parser.set_defaults(handler=status)


def status(args: argparse.Namespace) -> int:
    return display.show_status(args, lambda: read_status(args.state_dir), lay_out)
