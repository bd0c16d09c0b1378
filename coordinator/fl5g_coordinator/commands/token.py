"""`fl5g-coordinator token`: who may use the console."""

import argparse
import time

from fl5g_coordinator import audit
from fl5g_coordinator.console.tokens import ROLES, TokenStore
from fl5g_shared.cli import actions, command, display
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("token", help="add, list or revoke the console's tokens")
    group = actions.Actions(parser, "coordinator")
    adding = group.add_report("add", "make a token and print it, this once", add)
    adding.add_argument("name", metavar="NAME", help="whose it is, for the audit log")
    adding.add_argument(
        "--role", choices=ROLES, default="viewer", help="a viewer changes nothing (default: viewer)"
    )
    group.add_report("list", "show the tokens' names and roles", show)
    for name, summary in (
        ("revoke", "end a token and its sign-ins, at once"),
        ("remove", "the same as revoke"),
    ):
        group.add_report(name, summary, revoke).add_argument("name", metavar="NAME")


def add(args: argparse.Namespace) -> actions.Report:
    from fl5g_coordinator.enrolment import pki

    pki.identity(args.state_dir)
    with state.as_owner(args.state_dir):
        secret = TokenStore(args.state_dir).add(args.name, args.role, time.time())
        audit.record_command(args.state_dir, "token add", f"{args.name} ({args.role})")
    return actions.Report({"name": args.name, "role": args.role, "token": secret}, secret)


def show(args: argparse.Namespace) -> actions.Report:
    with state.as_owner(args.state_dir):
        tokens = TokenStore(args.state_dir).tokens()
    rows = [(token.name, token.role, display.ago(token.made)) for token in tokens]
    return actions.Report(
        [token._asdict() for token in tokens],
        "" if tokens else "There are no tokens. `fl5g-coordinator token add NAME` makes one.",
        [display.Section("Tokens", rows, ("name", "role", "made"))] if tokens else (),
    )


def revoke(args: argparse.Namespace) -> actions.Report:
    with state.as_owner(args.state_dir):
        TokenStore(args.state_dir).revoke(args.name)
        audit.record_command(args.state_dir, "token revoke", args.name)
    return actions.Report({"name": args.name}, f"{args.name} is revoked, and signed out everywhere.")
