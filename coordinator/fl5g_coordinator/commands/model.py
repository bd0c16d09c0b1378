"""`fl5g-coordinator model`: list, pin, roll back, export and reseed the fleet's models."""

import argparse
import json
from typing import TYPE_CHECKING

import msgspec

from fl5g_coordinator import audit
from fl5g_shared.cli import actions, command, display
from fl5g_shared.files import write_new_file
from fl5g_shared.service import state

if TYPE_CHECKING:
    from fl5g_coordinator.training.model_store import ModelStore


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("model", help="list, pin, roll back, export or reseed the fleet's models")
    handlers = {
        "list": show,
        "pin": pin,
        "unpin": unpin,
        "rollback": rollback,
        "export": export,
        "reseed": reseed,
    }
    actions.add_model_actions(parser, "coordinator", handlers)


def show(args: argparse.Namespace) -> None:
    """show the models that are kept"""
    checkpoint = _store(args).checkpoint()
    version = checkpoint.global_version
    if args.json:
        models = msgspec.to_builtins(checkpoint.entries)
        print(json.dumps({"leading": version, "pinned": checkpoint.pinned, "models": models}))
        return
    mark = {version: "global, pinned" if checkpoint.pinned else "global"}
    rows = [
        (str(entry.version), display.ago(entry.made), entry.source, mark.get(entry.version, entry.outcome))
        for entry in checkpoint.entries
    ]
    display.show([display.Section("Models", rows, ("version", "made", "from", "state"))])


def pin(args: argparse.Namespace) -> None:
    """keep the fleet on one model, and run no rounds"""
    store = _store(args)
    with state.as_owner(args.state_dir):
        version = store.pin(args.version)
        audit.record_command(args.state_dir, "model pin", f"version {version}")
    print(f"The fleet stays on version {version} until `fl5g-coordinator model unpin`.")


def unpin(args: argparse.Namespace) -> None:
    """let rounds run again"""
    store = _store(args)  # imported before privileges are dropped
    with state.as_owner(args.state_dir):
        store.unpin()
        audit.record_command(args.state_dir, "model unpin")
    print("Rounds run again when there are new labels.")


def rollback(args: argparse.Namespace) -> None:
    """send an earlier model to every station, under a new version"""
    store = _store(args)
    version = store.checkpoint().earlier() if args.version is None else args.version
    with state.as_owner(args.state_dir):
        issued = store.rollback(version)
        audit.record_command(args.state_dir, "model rollback", f"model {version}, as version {issued}")
    print(f"Model {version} is the global model again, as version {issued}.")


def export(args: argparse.Namespace) -> None:
    """write a model as an ONNX file"""
    store = _store(args)
    model = store.global_model() if args.version is None else store.load(args.version)
    write_new_file(args.out, model.to_onnx())
    print(f"{args.out} is version {model.info.version}.")


def reseed(args: argparse.Namespace) -> None:
    """send a given model to every station, and train on from it"""
    from fl5g_shared.model.model import load_live
    from fl5g_shared.model.parameters import ModelParameters

    store, model = _store(args), ModelParameters.of(load_live(args.model))
    with state.as_owner(args.state_dir):
        issued = store.reseed(model)
        audit.record_command(args.state_dir, "model reseed", f"{args.model}, as version {issued}")
    print(f"{args.model} is now the global model, as version {issued}.")


def _store(args: argparse.Namespace) -> "ModelStore":
    from fl5g_coordinator.training.model_store import ModelStore

    return ModelStore(args.state_dir)
