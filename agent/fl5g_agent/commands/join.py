"""`fl5g-agent join` and `leave`."""

import argparse
import importlib.util
from pathlib import Path

from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.federation.kit import Kit
from fl5g_shared.process import command, state


def add_to(commands: command.Commands) -> None:
    joining = commands.add_parser("join", help="train with a federation; a running agent starts at once")
    joining.add_argument("kit", metavar="KIT", type=Path, help="from `fl5g-coordinator enroll`")
    leaving = commands.add_parser("leave", help="stop training, and keep the model in use")
    for parser, handler in ((joining, join), (leaving, leave)):
        state.add_state_dir_flag(parser, "agent")
        parser.set_defaults(handler=handler)


def join(args: argparse.Namespace) -> None:
    from fl5g_agent.federation import membership

    if importlib.util.find_spec("flwr") is None:
        raise ConfigError(f"a station that joins a federation trains, and {command.NEEDS_TRAIN}")
    kit = Kit.read(args.kit)
    try:
        membership.trust_in(kit)
    except (OSError, ValueError, TypeError) as error:
        raise StateError(f"{args.kit} holds a damaged certificate; enrol the station again") from error
    target = membership.kit_file(args.state_dir)
    with state.as_owner(args.state_dir):
        args.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.parent.mkdir(mode=0o700, exist_ok=True)
        kit.write(target)
    print(f"Joined {kit.address} as {kit.name}. The station has its own copy of the kit; delete {args.kit}.")


def leave(args: argparse.Namespace) -> None:
    from fl5g_agent.federation import membership

    try:
        membership.kit_file(args.state_dir).unlink()
    except FileNotFoundError:
        raise StateError(f"the station in {args.state_dir} has joined no federation") from None
    print("The station has left, and keeps its model. Revoke it at the coordinator too.")
