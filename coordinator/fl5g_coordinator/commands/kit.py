"""`fl5g-coordinator kit`: list and revoke the bulk kits that `enroll --many` has made."""

import argparse
import time

from fl5g_coordinator import audit
from fl5g_coordinator.commands.enroll import utc
from fl5g_coordinator.enrolment.bulk_kits import BulkKits
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions, Report
from fl5g_shared.cli.display import Section
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    actions = Actions(commands.add_parser("kit", help="list and revoke bulk kits"), "coordinator")
    actions.add_report("list", "each bulk kit, and the stations that came by it", list_kits)
    revoking = actions.add("revoke", "let a bulk kit admit no more stations", revoke)
    revoking.add_argument("id", metavar="ID", help="from `kit list`")
    revoking.add_argument("--stations", action="store_true", help="also shut out those that came by it")


def list_kits(args: argparse.Namespace) -> Report:
    kits, now = _kits(args), time.time()
    data, rows = [], []
    for identifier, record in kits.records().items():
        used, members = len(record.uses), kits.members(record)
        data.append(
            {"id": identifier, "state": record.state(now), "places": record.places, "used": used}
            | {"made": record.made, "expires": record.expires, "stations": members}
            | {"revoked_stations": [use.name for use in record.uses if use.revoked]}
        )
        rows.append(
            (identifier, record.state(now), f"{used} of {record.places}", utc(record.expires), members)
        )
    table = Section("Bulk kits", rows, ("id", "state", "used", "expires", "stations"))
    return Report(data, tables=[table]) if rows else Report(data, "There is no bulk kit.")


def revoke(args: argparse.Namespace) -> None:
    kits = _kits(args)
    with state.as_owner(args.state_dir):
        members = kits.revoke(args.id, args.stations)
        names = ", ".join(members) or "none"
        print(f"Kit {args.id} admits no more stations.")
        print(
            f"Shut out: {names}." if args.stations else f"Still enrolled, unless you add --stations: {names}."
        )
        detail = f"{args.id}, with its {len(members)} stations: {names}" if args.stations else args.id
        audit.record_command(args.state_dir, "kit revoke", detail)


def _kits(args: argparse.Namespace) -> BulkKits:
    from fl5g_coordinator.enrolment import pki

    pki.identity(args.state_dir)
    return BulkKits(args.state_dir, StationRegistry(args.state_dir))
