"""`fl5g-agent join` and `leave`."""

import argparse
import importlib.util
from pathlib import Path

from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError, FormatError, StateError
from fl5g_shared.federation.kit import Kit
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    joining = commands.add_parser("join", help="train with a federation; a running agent starts at once")
    joining.add_argument("kit", metavar="KIT", type=Path, help="from `fl5g-coordinator enroll`")
    leaving = commands.add_parser("leave", help="stop training, and keep the model in use")
    for parser, handler in ((joining, join), (leaving, leave)):
        state.add_state_dir_flag(parser, "agent")
        parser.set_defaults(handler=handler)


def join(args: argparse.Namespace) -> None:
    from fl5g_agent.federation import client

    if importlib.util.find_spec("flwr") is None:
        raise ConfigError(f"a station that joins a federation trains, and {command.NEEDS_TRAIN}")
    kit = Kit.read(args.kit)
    client.check_keys(kit, args.kit)
    target = client.kit_file(args.state_dir)
    if target.exists() and target.samefile(args.kit):
        raise ConfigError(f"{args.kit} is the station's own copy of its kit: it has joined already")
    replaced = _replaced(target, kit)
    with state.as_owner(args.state_dir):
        args.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.parent.mkdir(mode=0o700, exist_ok=True)
        kit.write(target)
    print(
        f"Joined {kit.address} as {kit.name}{replaced}. "
        f"The station has its own copy of the kit; delete {args.kit}."
    )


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
    from fl5g_agent.federation import client

    try:
        client.kit_file(args.state_dir).unlink()
    except FileNotFoundError:
        raise StateError(f"the station in {args.state_dir} has joined no federation") from None
    print("The station has left, and keeps its model. Revoke it at the coordinator too.")
