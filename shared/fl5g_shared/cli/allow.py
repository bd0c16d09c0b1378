"""`allow` takes the same arguments, and prints the same, on a station and a coordinator."""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import get_args

import msgspec

from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions, Report
from fl5g_shared.cli.display import Section, format_time
from fl5g_shared.rules.allow import Direction, Rule, export_rules, new_rule

COLUMNS = ("id", "address", "direction", "peer", "port", "class", "signature", "expires", "note")


def add_allow_actions(
    commands: command.Commands, role: str, handlers: Mapping[str, Callable[[argparse.Namespace], Report]]
) -> list[argparse.ArgumentParser]:
    """A handler's docstring is its help."""
    parser = commands.add_parser("allow", help="stop alerts about traffic that is known to be harmless")
    actions = Actions(parser, role)
    parsers = {name: actions.add_report(name, act.__doc__ or "", act) for name, act in handlers.items()}
    adding = parsers["add"]
    adding.add_argument("address", metavar="ADDRESS", help="an address or subnet")
    adding.add_argument(
        "--direction", choices=get_args(Direction), required=True, help="its role in the traffic"
    )
    adding.add_argument("--peer", metavar="ADDRESS", help="only with this address or subnet at the other end")
    adding.add_argument("--port", type=int, help="only to this port of the victim")
    adding.add_argument(
        "--class",
        dest="class_name",
        metavar="CLASS",
        help="only this built-in class; for one of your own, use --signature",
    )
    adding.add_argument("--signature", metavar="ID", type=int, help="only alerts with this signature_id")
    adding.add_argument("--for", dest="lasting", metavar="DURATION", help="expire after, say, 2h or 7d")
    adding.add_argument("--note", default="", help="why, for whoever reads the list")
    parsers["remove"].add_argument("id", metavar="ID", help="as `allow list` prints it")
    parsers["import"].add_argument("file", metavar="FILE", type=Path)
    return list(parsers.values())


def rule_from(args: argparse.Namespace) -> Rule:
    names = "address", "direction", "peer", "port", "signature", "note"
    fields = {name: getattr(args, name) for name in names} | {"class": args.class_name}
    return new_rule(fields, args.lasting, time.time())


def as_json(rule: Rule) -> dict[str, object]:
    return {"id": rule.id, "direction": rule.direction, **msgspec.to_builtins(rule)}


def listing(rules: Sequence[tuple[Rule, str | None]], column: str) -> Report:
    """Each rule comes with its value for one more `column`."""
    if not rules:
        return Report([], "There are no allow rules.")
    table = Section("Allow rules", [[*_row(rule), value] for rule, value in rules], (*COLUMNS, column))
    return Report([as_json(rule) | {column: value} for rule, value in rules], tables=[table])


def exported(rules: Sequence[Rule]) -> Report:
    rules = [rule for rule in rules if not rule.expired(time.time())]
    return Report([as_json(rule) for rule in rules], export_rules(rules).rstrip())


def _row(rule: Rule) -> list[object]:
    expires = format_time(rule.expires.timestamp()) if rule.expires else "never"
    fields = as_json(rule) | {"expires": expires + " (expired)" * rule.expired(time.time())}
    return [fields.get(column, "" if column == "note" else None) for column in COLUMNS]
