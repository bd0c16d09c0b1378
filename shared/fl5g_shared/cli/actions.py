"""The arguments of `model`, which are the same for one station and for the fleet."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

from fl5g_shared.service import state

_DEFAULT_VERSION = {"pin": "the one in use", "export": "the one in use", "rollback": "the one before it"}


def add(
    parser: argparse.ArgumentParser, role: str, handlers: Mapping[str, Callable[[argparse.Namespace], None]]
) -> None:
    """A handler's docstring is its help."""
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, handler in handlers.items():
        action = actions.add_parser(name, help=handler.__doc__)
        action.set_defaults(handler=handler)
        state.add_state_dir_flag(action, role)
        if default := _DEFAULT_VERSION.get(name):
            action.add_argument("version", metavar="VERSION", type=int, nargs="?", help=f"default: {default}")
        match name:
            case "list":
                action.add_argument("--json", action="store_true", help="print one JSON object")
            case "export":
                action.add_argument(
                    "--out", metavar="MODEL", type=Path, required=True, help="a new .onnx file"
                )
            case "reseed":
                action.add_argument("model", metavar="MODEL", type=Path)
