"""`fl5g-coordinator audit`: who changed what."""

import argparse
import time

from fl5g_coordinator import audit
from fl5g_shared.cli import actions, command, display
from fl5g_shared.errors import ConfigError
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("audit", help="show who changed what, newest first")
    state.add_state_dir_flag(parser, "coordinator")
    parser.add_argument("--limit", metavar="N", type=int, default=50, help="entries to show (default: 50)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=show)


def show(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    if args.limit < 1:
        raise ConfigError("--limit must be at least 1")
    pki.identity(args.state_dir)
    with state.as_owner(args.state_dir):
        entries = audit.latest(args.state_dir, min(args.limit, audit.MAX_ENTRIES))
    rows = [
        (time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(entry.time)), entry.who, entry.action, entry.detail)
        for entry in entries
    ]
    table = display.Section("Audit log", rows, ("time (UTC)", "who", "action", "detail"))
    actions.Report([entry._asdict() for entry in entries], tables=[table]).show(args.json)
