"""`fl5g-agent doctor`."""

import argparse
import json

from fl5g_agent.commands import add_config_flag
from fl5g_shared.cli import command
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("doctor", help="check this station, and say how to fix what is wrong")
    add_config_flag(parser)
    state.add_state_dir_flag(parser, "agent")
    parser.add_argument("--json", action="store_true", help="print a JSON list of the findings")
    parser.set_defaults(handler=doctor)


def doctor(args: argparse.Namespace) -> int:
    from fl5g_agent.doctor import run_checks

    findings = list(run_checks(args.state_dir, args.config))
    print(json.dumps([one._asdict() for one in findings]) if args.json else "\n".join(map(str, findings)))
    return int(any(finding.result == "fail" for finding in findings))
