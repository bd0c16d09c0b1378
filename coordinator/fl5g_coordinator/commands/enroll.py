"""`fl5g-coordinator enroll`, `admit` and `revoke`: let a station in, and shut one out."""

import argparse
import secrets
from pathlib import Path

from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.kit import Kit
from fl5g_shared.files import write_new_file
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    enrolling = commands.add_parser("enroll", help="let a station in, and write the kit that it joins with")
    enrolling.add_argument(
        "--out", metavar="KIT", type=Path, required=True, help="a new file, for the station"
    )
    revoking = commands.add_parser("revoke", help="shut a station out, at once")
    for parser in (enrolling, revoking):
        parser.add_argument("name", metavar="NAME")
    admitting = commands.add_parser("admit", help="after a restore, let in the stations that still belong")
    admitting.add_argument("names", metavar="NAME", nargs="*")
    admitting.add_argument("--all", action="store_true", help="every pending station")
    for parser, handler in ((enrolling, enroll), (admitting, admit), (revoking, revoke)):
        state.add_state_dir_flag(parser, "coordinator")
        parser.set_defaults(handler=handler)


def enroll(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    identity, registry = pki.identity(args.state_dir), StationRegistry(args.state_dir)
    registry.check_free(args.name)
    authority = pki.without_key(pki.authority(args.state_dir)).decode()
    (key, public_key), token = pki.new_station_key(), secrets.token_hex(32)
    write_new_file(
        args.out, Kit(identity.federation, args.name, identity.address, authority, key, token).encode()
    )
    with state.as_owner(args.state_dir):
        registry.add(args.name, public_key, token)
    print(
        f"{args.name} is enrolled. {args.out} is its secret: move it to the station, for `fl5g-agent join`."
    )


def admit(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    pki.identity(args.state_dir)
    registry = StationRegistry(args.state_dir)
    if args.all == bool(args.names):
        pending = ", ".join(registry.pending()) or "none"
        raise ConfigError(f"either name the stations to admit or give --all; pending: {pending}")
    with state.as_owner(args.state_dir):
        registry.admit(args.names or list(registry.pending()))
    show_admitted(registry)


def show_admitted(registry: StationRegistry) -> None:
    print(f"Admitted: {', '.join(registry.stations()) or 'none'}.")
    if pending := ", ".join(registry.pending()):
        print(f"Pending, and shut out until you decide: {pending}. Their kits are still valid.")
        print(
            "Next: `fl5g-coordinator admit NAME...` (or --all) if they still belong, or else `revoke NAME`."
        )


def revoke(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    pki.identity(args.state_dir)
    with state.as_owner(args.state_dir):
        StationRegistry(args.state_dir).remove(args.name)
    print(f"{args.name} is shut out.")
