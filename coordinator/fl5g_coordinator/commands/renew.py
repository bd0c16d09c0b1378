"""`fl5g-coordinator renew`: replace the gateway's key and certificate."""

import argparse

from fl5g_shared.cli import command
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("renew", help="replace the certificate now; kits stay good")
    state.add_state_dir_flag(parser, "coordinator")
    parser.set_defaults(handler=renew)


def renew(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    with state.as_owner(args.state_dir):
        pki.renew(args.state_dir)
    print(f"The new certificate is good for {pki.SERVER_DAYS} days. No restart is needed.")
