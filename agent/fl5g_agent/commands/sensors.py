"""`fl5g-agent sensors`: the sensors that the agent expects to hear from."""

import argparse

from fl5g_shared.cli import command, display
from fl5g_shared.cli.actions import Actions
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("sensors", help="list the known sensors, or retire one that is gone")
    actions = Actions(parser, "agent")
    actions.add("list", "show every sensor that has reported and is not retired", show)
    actions.add("retire", "stop showing a sensor as down", retire).add_argument("name", metavar="NAME")


def show(args: argparse.Namespace) -> None:
    from fl5g_agent.transport import origins

    for name, last_heard in sorted(origins.known_sensors(args.state_dir).items()):
        print(f"{name}\tlast heard {display.ago(last_heard)}")


def retire(args: argparse.Namespace) -> None:
    from fl5g_agent.transport import origins

    with state.as_owner(args.state_dir):
        name = origins.retire(args.state_dir, args.name)
    print(f"{name} is retired. It comes back if it reports again.")
