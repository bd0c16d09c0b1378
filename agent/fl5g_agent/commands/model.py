"""`fl5g-agent model`: list, pin, roll back and export this station's models."""

import argparse
from contextlib import suppress
from typing import TYPE_CHECKING

from fl5g_shared.cli import actions, command, display
from fl5g_shared.errors import ModelError, StateError
from fl5g_shared.files import write_new_file
from fl5g_shared.service import state

if TYPE_CHECKING:
    from fl5g_agent.models import ModelStore


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("model", help="list, pin, roll back or export this station's models")
    handlers = {"list": show, "pin": pin, "unpin": unpin, "rollback": rollback, "export": export}
    actions.add_model_actions(parser, "agent", handlers)


def show(args: argparse.Namespace) -> None:
    """show the models that are kept"""
    store = _store(args)
    in_use = store.in_use()[1].info.version
    models = [{"version": version, "made": path.stat().st_mtime} for version, path in store.kept().items()]
    used = "in use, pinned" if store.pinned else "in use"
    rows = [
        (
            str(one["version"]),
            display.ago(one["made"]) if one["version"] else "shipped",
            used * (one["version"] == in_use),
        )
        for one in models
    ]
    data = {"in_use": in_use, "pinned": store.pinned, "models": models}
    actions.Report(data, tables=[display.Section("Models", rows, ("version", "received", "state"))]).show(
        args.json
    )


def pin(args: argparse.Namespace) -> None:
    """stay on one model, whatever the fleet sends"""
    _pin(args, args.version)


def rollback(args: argparse.Namespace) -> None:
    """go back to an earlier model, and stay on it"""
    _pin(args, _earlier(_store(args)) if args.version is None else args.version)


def unpin(args: argparse.Namespace) -> None:
    """take the fleet's models again"""
    _store(args).unpin()
    print("The station takes the fleet's models again.")


def export(args: argparse.Namespace) -> None:
    """write a model as an ONNX file"""
    from fl5g_shared.model.model import load_live

    store = _store(args)
    content = (store.in_use()[0] if args.version is None else store.path_of(args.version)).read_bytes()
    version = load_live(content).info.version
    write_new_file(args.out, content)
    print(f"{args.out} is version {version}.")


def _earlier(store: "ModelStore") -> int:
    """The model before the one in use first came. After a fleet's rollback, it has come twice."""
    from fl5g_shared.model.model import load_live

    in_use, earlier = store.in_use()[1], None
    for version, path in store.kept().items():
        if version >= in_use.info.version:
            break
        with suppress(ModelError):  # a damaged file is no model to go back to
            weights = load_live(path).weights
            if all((array == weights[name]).all() for name, array in in_use.weights.items()):
                break
            earlier = version
    if earlier is None:
        raise ModelError("there is no earlier model")
    return earlier


def _pin(args: argparse.Namespace, version: int | None) -> None:
    store = _store(args)
    with state.as_owner(args.state_dir):
        store.pin(version)
    print(f"The station stays on version {store.in_use()[1].info.version} until `fl5g-agent model unpin`.")


def _store(args: argparse.Namespace) -> "ModelStore":
    from fl5g_agent.models import ModelStore

    if not args.state_dir.is_dir():
        raise StateError(f"{args.state_dir} is not an agent's state directory")
    return ModelStore(args.state_dir)
