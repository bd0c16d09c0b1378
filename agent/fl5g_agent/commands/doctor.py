"""`fl5g-agent doctor`."""

import argparse

from fl5g_agent.commands import add_config_flag
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Report
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("doctor", help="check this station, and say how to fix what is wrong")
    add_config_flag(parser)
    state.add_state_dir_flag(parser, "agent")
    parser.add_argument("--json", action="store_true", help="print a JSON list of the checks")
    parser.set_defaults(handler=doctor)


def doctor(args: argparse.Namespace) -> int:
    from fl5g_agent.doctor import run_checks

    checks = list(run_checks(args.state_dir, args.config))
    Report([check._asdict() for check in checks], "\n".join(map(str, checks))).show(args.json)
    return int(any(check.result == "fail" for check in checks))
