"""`fl5g-coordinator enroll` and `revoke`: let a station in, and shut one out."""

import argparse
import secrets
from pathlib import Path

from fl5g_coordinator.enrolment.roster import Roster
from fl5g_shared.federation.kit import Kit
from fl5g_shared.process import command, state
from fl5g_shared.process.handing_over import write_new


def add_to(commands: command.Commands) -> None:
    enrolling = commands.add_parser("enroll", help="let a station in, and write the kit that it joins with")
    enrolling.add_argument(
        "--out", metavar="KIT", type=Path, required=True, help="a new file, for the station"
    )
    revoking = commands.add_parser("revoke", help="shut a station out, at once")
    for parser, handler in ((enrolling, enroll), (revoking, revoke)):
        parser.add_argument("name", metavar="NAME")
        state.add_state_dir_flag(parser, "coordinator")
        parser.set_defaults(handler=handler)


def enroll(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import certificates, trust

    identity, roster = trust.identity(args.state_dir), Roster(args.state_dir)
    roster.check_free(args.name)
    authority = certificates.without_key(trust.authority_file(args.state_dir).read_bytes()).decode()
    (key, public_key), token = certificates.new_station_key(), secrets.token_hex(32)
    write_new(args.out, Kit(identity.federation, args.name, identity.address, authority, key, token).encode())
    with state.as_owner(args.state_dir):
        roster.add(args.name, public_key, token)
    print(
        f"{args.name} is enrolled. {args.out} is its secret: move it to the station, for `fl5g-agent join`."
    )


def revoke(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import trust

    trust.identity(args.state_dir)
    with state.as_owner(args.state_dir):
        Roster(args.state_dir).remove(args.name)
    print(f"{args.name} is shut out.")
