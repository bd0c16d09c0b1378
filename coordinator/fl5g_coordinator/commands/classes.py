"""`fl5g-coordinator class`: attack classes of the operator's own, which the host model can be taught."""

import argparse

import msgspec

from fl5g_coordinator import audit
from fl5g_shared.cli import actions, command, display
from fl5g_shared.errors import ConfigError
from fl5g_shared.rules.attacks import KINDS
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("class", help="add or list attack classes of your own")
    group = actions.Actions(parser, "coordinator")
    adding = group.add_report("add", "add a class, which stations can then label with", add)
    adding.add_argument("name", metavar="NAME")
    adding.add_argument(
        "--kind", choices=KINDS, required=True, help="the kind of attack that its alerts report"
    )
    group.add_report("list", "show the classes that have been added", show)


def add(args: argparse.Namespace) -> actions.Report:
    from fl5g_coordinator.training.model_store import ModelStore
    from fl5g_shared.model.host import OwnClass

    try:
        new = msgspec.convert({"name": args.name, "kind": args.kind}, OwnClass)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{args.name!r} is not a class name: use up to 40 letters, digits, - or _, starting with a letter"
        ) from error
    with state.as_owner(args.state_dir):
        version = ModelStore(args.state_dir).add_class(new)
        audit.record_command(args.state_dir, "class add", f"{new.name} ({new.kind}), in version {version}")
    text = f"Stations can label with {new.name} once they run model {version}, which is sent to them at once."
    return actions.Report({**msgspec.to_builtins(new), "model_version": version}, text)


def show(args: argparse.Namespace) -> actions.Report:
    from fl5g_coordinator.training.model_store import ModelStore

    classes = ModelStore(args.state_dir).checkpoint().classes
    table = display.Section("Own classes", [(own.name, own.kind) for own in classes], ("name", "kind"))
    return actions.Report(msgspec.to_builtins(classes), tables=[table])
