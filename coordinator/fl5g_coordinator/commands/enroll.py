"""`fl5g-coordinator enroll`, `admit` and `revoke`: let a station in, and shut one out."""

import argparse
import secrets
import time
from pathlib import Path

from fl5g_coordinator import audit
from fl5g_coordinator.enrolment.bulk_kits import MAX_PLACES, BulkKits
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_shared.cli import command
from fl5g_shared.cli.config import Duration
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.join import kit_id
from fl5g_shared.federation.kit import BulkKit, Kit
from fl5g_shared.files import write_new_file
from fl5g_shared.service import state

DEFAULT_LIFETIME = "7d"
MAX_LIFETIME_DAYS = 366


def add_to(commands: command.Commands) -> None:
    enrolling = commands.add_parser("enroll", help="let a station in, and write the kit that it joins with")
    enrolling.add_argument(
        "--out", metavar="KIT", type=Path, required=True, help="a new file, for the station"
    )
    who = enrolling.add_mutually_exclusive_group(required=True)
    who.add_argument("name", metavar="NAME", nargs="?")
    who.add_argument("--many", metavar="N", type=int, help="one bulk kit, for up to N stations")
    enrolling.add_argument(
        "--expires", metavar="TIME", help=f"how long a bulk kit admits stations (default: {DEFAULT_LIFETIME})"
    )
    revoking = commands.add_parser("revoke", help="shut a station out, at once")
    revoking.add_argument("name", metavar="NAME")
    admitting = commands.add_parser("admit", help="after a restore, let in the stations that still belong")
    admitting.add_argument("names", metavar="NAME", nargs="*")
    admitting.add_argument("--all", action="store_true", help="every pending station")
    for parser, handler in ((enrolling, enroll), (admitting, admit), (revoking, revoke)):
        state.add_state_dir_flag(parser, "coordinator")
        parser.set_defaults(handler=handler)


def enroll(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    identity = pki.identity(args.state_dir)
    authority = pki.without_key(pki.authority(args.state_dir)).decode()
    (_enroll_one if args.many is None else _enroll_many)(
        args, identity.federation, identity.address, authority
    )


def _enroll_one(args: argparse.Namespace, federation: str, address: str, authority: str) -> None:
    from fl5g_coordinator.enrolment import pki

    if args.expires is not None:
        raise ConfigError("--expires goes with --many; a kit for one station is good until it is revoked")
    registry = StationRegistry(args.state_dir)
    (key, public_key), token = pki.new_station_key(), secrets.token_hex(32)
    with registry.locked():
        registry.check_free(args.name)
        write_new_file(args.out, Kit(federation, args.name, address, authority, key, token).encode())
        with state.as_owner(args.state_dir):
            registry.add(args.name, public_key, token)
    print(
        f"{args.name} is enrolled. {args.out} is its secret: move it to the station, for `fl5g-agent join`."
    )
    _record(args, "enroll", args.name)


def _enroll_many(args: argparse.Namespace, federation: str, address: str, authority: str) -> None:
    if not 1 <= args.many <= MAX_PLACES:
        raise ConfigError(f"--many must be from 1 to {MAX_PLACES:,}")
    lifetime = _lifetime(DEFAULT_LIFETIME if args.expires is None else args.expires)
    secret, now = secrets.token_hex(32), time.time()
    write_new_file(args.out, BulkKit(federation, address, authority, secret).encode())
    with state.as_owner(args.state_dir):
        BulkKits(args.state_dir, StationRegistry(args.state_dir)).add(secret, args.many, now, lifetime)
    terms = f"{args.many} station{'s' * (args.many > 1)} until {utc(now + lifetime)}"
    print(
        f"Kit {kit_id(secret)} admits {terms}. {args.out} is secret: copy it to each station, for "
        "`fl5g-agent join KIT --name NAME` while the coordinator runs."
    )
    _record(args, "enroll", f"kit {kit_id(secret)}, for {terms}")


def _lifetime(written: str) -> float:
    try:
        lifetime = Duration.parse(written)
    except ValueError as error:
        raise ConfigError(f"--expires: {error}") from error
    if not written.strip()[-1].isalpha():
        raise ConfigError(f"--expires needs a unit, as in {written.strip()}h or {written.strip()}d")
    if not 0 < lifetime <= MAX_LIFETIME_DAYS * 86400:
        raise ConfigError(f"--expires must be over 0, and at most {MAX_LIFETIME_DAYS} days")
    return lifetime


def utc(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))


def _record(args: argparse.Namespace, action: str, *details: str) -> None:
    with state.as_owner(args.state_dir):
        for detail in details:
            audit.record_command(args.state_dir, action, detail)


def admit(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    pki.identity(args.state_dir)
    registry = StationRegistry(args.state_dir)
    if args.all == bool(args.names):
        pending = ", ".join(registry.pending()) or "none"
        raise ConfigError(f"either name the stations to admit or give --all; pending: {pending}")
    with state.as_owner(args.state_dir), registry.locked():
        admitted = registry.admit(args.names or list(registry.pending()))
    show_admitted(registry)
    _record(args, "admit", *admitted)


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
    kits = BulkKits(args.state_dir, StationRegistry(args.state_dir))
    with state.as_owner(args.state_dir):
        still_open = kits.revoke_station(args.name, time.time())
    print(f"{args.name} is shut out.")
    for identifier in still_open:
        print(
            f"It came by kit {identifier}, with which whoever has a copy can still join. "
            f"`fl5g-coordinator kit revoke {identifier}` ends that."
        )
    _record(args, "revoke", args.name)
