"""`fl5g-agent status`."""

import argparse

from fl5g_agent.status import lay_out
from fl5g_shared.cli import command, display
from fl5g_shared.service import state, status_socket


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("status", help="show how the running agent is; fails if none runs")
    state.add_state_dir_flag(parser, "agent")
    display.add_status_flags(parser)
    parser.set_defaults(handler=status)


def status(args: argparse.Namespace) -> int:
    return display.show_status(args, lambda: status_socket.ask(args.state_dir, "agent"), lay_out)
