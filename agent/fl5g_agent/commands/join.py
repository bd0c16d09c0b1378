"""`fl5g-agent join` and `leave`."""

import argparse
import importlib.util
import socket
from pathlib import Path

from fl5g_shared.cli import command
from fl5g_shared.cli.config import checked_name
from fl5g_shared.errors import ConfigError, FormatError, StateError
from fl5g_shared.federation.kit import BulkKit, Kit, read_kit
from fl5g_shared.files import locked
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    joining = commands.add_parser("join", help="train with a federation; a running agent starts at once")
    joining.add_argument("kit", metavar="KIT", type=Path, help="from `fl5g-coordinator enroll`")
    joining.add_argument(
        "--name", help="the station's name, with a kit from `enroll --many` (default: the host's name)"
    )
    leaving = commands.add_parser("leave", help="stop training, and keep the model in use")
    for parser, handler in ((joining, join), (leaving, leave)):
        state.add_state_dir_flag(parser, "agent")
        parser.set_defaults(handler=handler)


def join(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("flwr") is None:
        raise ConfigError(f"a station that joins a federation trains, and {command.NEEDS_TRAIN}")
    kit = read_kit(args.kit)
    if isinstance(kit, BulkKit):
        _join_in_bulk(kit, args)
    else:
        _join_alone(kit, args)


def _join_alone(kit: Kit, args: argparse.Namespace) -> None:
    from fl5g_agent.federation import client

    if args.name not in (None, kit.name):
        raise ConfigError(
            f"{args.kit} is for the station {kit.name} alone; leave out --name, or use a kit from "
            "`fl5g-coordinator enroll --many`"
        )
    client.check_keys(kit, args.kit)
    target = client.kit_file(args.state_dir)
    if target.exists() and target.samefile(args.kit):
        raise ConfigError(f"{args.kit} is the station's own copy of its kit: it has joined already")
    replaced = _replaced(target, kit)
    with state.as_owner(args.state_dir):
        _make_folder(args.state_dir, target)
        kit.write(target)
    print(
        f"Joined {kit.address} as {kit.name}{replaced}. "
        f"The station has its own copy of the kit; delete {args.kit}."
    )


def _join_in_bulk(bulk: BulkKit, args: argparse.Namespace) -> None:
    from fl5g_agent.federation import client, joining

    for module in "encodings.idna", "_strptime":  # else loaded on first use, in `as_owner`
        importlib.import_module(module)
    own = joining.own_kit(bulk, checked_name(socket.gethostname() if args.name is None else args.name))
    client.check_keys(own, args.kit)
    target = client.kit_file(args.state_dir)
    with state.as_owner(args.state_dir):
        _make_folder(args.state_dir, target)
        with locked(target.parent):
            replaced = _replaced(target, own)
            if _is_member(target, own):
                print(f"The station has already joined {own.address} as {own.name}.")
                return
            joining.enrol(bulk, own, target)
    print(
        f"Joined {own.address} as {own.name}{replaced}. The station has its own key; delete {args.kit} here."
    )


def _is_member(target: Path, own: Kit) -> bool:
    """Whether the kit that the station has is still good. Repeating its `join` does not undo a revocation."""
    from fl5g_agent.federation import client

    try:
        present = Kit.read(target)
        client.check_keys(present, target)
        client.contact(present)
    except (FileNotFoundError, StateError):
        return False
    except client.NotEnrolled:
        if present.bulk_kit == own.bulk_kit:
            raise
        return False
    return True


def _make_folder(state_dir: Path, target: Path) -> None:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    target.parent.mkdir(mode=0o700, exist_ok=True)


def _replaced(target: Path, kit: Kit) -> str:
    """Words for what the kit takes the place of. That may only be an earlier kit of the same station."""
    if not target.exists():
        return ""
    try:
        old = Kit.read(target)
    except FormatError:
        raise
    except StateError:
        return ", in place of a damaged kit"
    if (old.federation, old.name) != (kit.federation, kit.name):
        raise StateError(
            f"the station has already joined federation {old.federation} at {old.address} as {old.name}; "
            "`fl5g-agent leave` first, which deletes its key for that one"
        )
    return "" if old == kit else ", in place of its earlier kit for that federation"


def leave(args: argparse.Namespace) -> None:
    from fl5g_agent.federation import client, policy

    try:
        client.kit_file(args.state_dir).unlink()
    except FileNotFoundError:
        raise StateError(f"the station in {args.state_dir} has joined no federation") from None
    policy.drop(args.state_dir)
    print("The station has left, and keeps its model and its own rules. Revoke it at the coordinator too.")
