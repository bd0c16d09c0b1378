"""What the `incidents`, `label` and `buffer` commands have in common."""

import argparse
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.process import command, display, state
from fl5g_shared.vocabulary import CLASSES, class_code


class Report(NamedTuple):
    """A command's result, for programs and for people."""

    data: Any
    text: str = ""
    tables: Iterable[display.Section] = ()


def add_action(
    actions: command.Commands, name: str, summary: str, act: Callable[[argparse.Namespace], Report]
) -> argparse.ArgumentParser:
    parser = actions.add_parser(name, help=summary, description=summary)
    state.add_state_dir_flag(parser, "agent")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=functools.partial(_run, act))
    return parser


def class_name(text: str) -> str:
    if (code := class_code(text)) < 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(CLASSES)}")
    return CLASSES[code]


def _run(act: Callable[[argparse.Namespace], Report], args: argparse.Namespace) -> None:
    if not args.state_dir.is_dir():
        raise StateError(f"no agent has run in {args.state_dir}; name its directory with --state-dir")
    try:
        report = act(args)
    except UnicodeEncodeError as error:
        raise ConfigError(f"{error.object!r} is not UTF-8 text") from error
    if args.json:
        print(json.dumps(report.data))
        return
    if report.tables:
        display.show(report.tables)
    if report.text:
        print(report.text)
