"""Commands that have actions, such as `allow add` and `allow list`."""

import argparse
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fl5g_shared.cli import display
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.service import state

_DEFAULT_VERSION = {"pin": "the one in use", "export": "the one in use", "rollback": "the one before it"}

Handler = Callable[[argparse.Namespace], None]


class Report(NamedTuple):
    """An action's result: `data` for `--json`, and otherwise the tables and the text."""

    data: Any
    text: str = ""
    tables: Iterable[display.Section] = ()

    def show(self, as_json: bool) -> None:
        if self.tables and not as_json:
            display.show(self.tables)
        if text := json.dumps(self.data) if as_json else self.text:
            print(text)


class Actions:
    """Each action takes the role's `--state-dir`."""

    def __init__(self, parser: argparse.ArgumentParser, role: str) -> None:
        self._role = role
        self._actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(self, name: str, summary: str | None, handler: Handler) -> argparse.ArgumentParser:
        parser = self._actions.add_parser(name, help=summary, description=summary)
        state.add_state_dir_flag(parser, self._role)
        parser.set_defaults(handler=handler)
        return parser

    def add_report(
        self, name: str, summary: str, act: Callable[[argparse.Namespace], Report]
    ) -> argparse.ArgumentParser:
        """An action that also takes `--json`, and needs the state directory to exist."""
        parser = self.add(name, summary, functools.partial(self._report, act))
        parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    def _report(self, act: Callable[[argparse.Namespace], Report], args: argparse.Namespace) -> None:
        if not args.state_dir.is_dir():
            raise StateError(
                f"no {self._role} has run in {args.state_dir}; name its directory with --state-dir"
            )
        try:
            report = act(args)
        except UnicodeEncodeError as error:
            raise ConfigError(f"{error.object!r} is not UTF-8 text") from error
        report.show(args.json)


def add_model_actions(parser: argparse.ArgumentParser, role: str, handlers: Mapping[str, Handler]) -> None:
    """`model` takes the same arguments on a station and a coordinator. A handler's docstring is its help."""
    actions = Actions(parser, role)
    for name, handler in handlers.items():
        action = actions.add(name, handler.__doc__, handler)
        if default := _DEFAULT_VERSION.get(name):
            action.add_argument("version", metavar="VERSION", type=int, nargs="?", help=f"default: {default}")
        if name == "list":
            action.add_argument("--json", action="store_true", help="print one JSON object")
        elif name == "export":
            action.add_argument("--out", metavar="MODEL", type=Path, required=True, help="a new .onnx file")
        elif name == "reseed":
            action.add_argument("model", metavar="MODEL", type=Path)
