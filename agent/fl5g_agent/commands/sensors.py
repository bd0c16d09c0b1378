"""`fl5g-agent sensors`: the sensors that the agent expects to hear from."""

import argparse

from fl5g_shared.cli import command, display
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("sensors", help="list the known sensors, or retire one that is gone")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="show every sensor that has reported and is not retired")
    retiring = actions.add_parser("retire", help="stop showing a sensor as down")
    retiring.add_argument("name", metavar="NAME")
    for action, handler in ((listing, show), (retiring, retire)):
        state.add_state_dir_flag(action, "agent")
        action.set_defaults(handler=handler)


def show(args: argparse.Namespace) -> None:
    from fl5g_agent.transport import origins

    for name, last_heard in sorted(origins.known_sensors(args.state_dir).items()):
        print(f"{name}\tlast heard {display.ago(last_heard)}")


def retire(args: argparse.Namespace) -> None:
    from fl5g_agent.transport import origins

    with state.as_owner(args.state_dir):
        name = origins.retire(args.state_dir, args.name)
    print(f"{name} is retired. It comes back if it reports again.")
