"""`fl5g-agent keys`: CURVE keys for sensors, replays and subscribers on other hosts."""

import argparse
from pathlib import Path

from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import write_new_file
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("keys", help="let sensors, replays and subscribers on other hosts in")
    actions = Actions(parser, "agent")
    adding = actions.add("add", "enrol a client, and write the key file that it needs", add)
    adding.add_argument("name", metavar="NAME")
    adding.add_argument("--out", metavar="FILE", type=Path, required=True, help="a new file, for the client")
    actions.add("remove", "stop admitting a client", remove).add_argument("name", metavar="NAME")
    actions.add("list", "show the enrolled clients", show)


def add(args: argparse.Namespace) -> None:
    from fl5g_shared import curve

    directory = curve.keys_dir(args.state_dir)
    with state.as_owner(args.state_dir):
        key = curve.enroll(directory, args.name)
    try:
        write_new_file(args.out, key.encode())
    except ConfigError:
        curve.remove(directory, args.name)
        raise
    print(f"{args.name} is enrolled. {args.out} is its secret: move it to that host and pass it with --key.")


def remove(args: argparse.Namespace) -> None:
    from fl5g_shared import curve

    with state.as_owner(args.state_dir):
        curve.remove(curve.keys_dir(args.state_dir), args.name)
    print(f"{args.name} can no longer connect, and a running agent ends its connections within seconds.")


def show(args: argparse.Namespace) -> None:
    from fl5g_shared import curve

    for name, public in curve.clients(curve.keys_dir(args.state_dir)).items():
        print(name, public)
