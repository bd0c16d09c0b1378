"""`fl5g-coordinator backup` and `restore`."""

import argparse
from pathlib import Path

from fl5g_coordinator import audit
from fl5g_coordinator.commands.enroll import show_admitted
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_shared.cli import command
from fl5g_shared.files import write_new_file
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    saving = commands.add_parser(
        "backup", help="save keys, stations, models and history; works while running"
    )
    saving.add_argument("--out", metavar="FILE", type=Path, required=True, help="a new .tar.gz file")
    restoring = commands.add_parser("restore", help="bring a backup back, into a new state directory")
    restoring.add_argument("file", metavar="FILE", type=Path)
    admitted = restoring.add_mutually_exclusive_group()
    admitted.add_argument(
        "--admit",
        metavar="NAME",
        nargs="+",
        action="extend",
        default=[],
        help="the stations that still belong; the others are shut out until `fl5g-coordinator admit`",
    )
    admitted.add_argument(
        "--admit-all", action="store_true", help="no station has been revoked since the backup"
    )
    restoring.add_argument(
        "--keep-tokens", action="store_true", help="no console token has been revoked since the backup"
    )
    for parser, handler in ((saving, save), (restoring, restore)):
        state.add_state_dir_flag(parser, "coordinator")
        parser.set_defaults(handler=handler)


def save(args: argparse.Namespace) -> None:
    from fl5g_coordinator import backup

    write_new_file(args.out, backup.pack(args.state_dir))
    print(f"{args.out} holds the federation's keys: keep it secret.")


def restore(args: argparse.Namespace) -> None:
    from fl5g_coordinator import backup

    files = backup.unpack(args.file)
    with state.as_owner(args.state_dir), state.hold(args.state_dir):
        restored = backup.restore(
            files, args.state_dir, None if args.admit_all else args.admit, args.keep_tokens
        )
        audit.record_command(args.state_dir, "restore", f"{args.file}, as version {restored.version}")
    print(
        f"Restored. The backup's model is now the global model. It is renumbered {restored.version} so that "
        "stations accept it as newer."
    )
    if kits := ", ".join(restored.closed_kits):
        print(f"Closed, as they may have been used or revoked since the backup: the bulk kits {kits}.")
    if tokens := ", ".join(restored.revoked_tokens):
        print(f"Revoked, as they may have been since the backup: the console's tokens {tokens}.")
    show_admitted(StationRegistry(args.state_dir))
