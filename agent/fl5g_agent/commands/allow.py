"""`fl5g-agent allow`: list, add, remove, export and import allow rules."""

import argparse
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import msgspec

from fl5g_agent.commands import add_class_flag, describe_rule, rule_lifetime
from fl5g_agent.incidents import allow
from fl5g_agent.store.times import format_time
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions, Report
from fl5g_shared.cli.display import Section
from fl5g_shared.errors import ConfigError

COLUMNS = ("id", "address", "direction", "peer", "port", "class", "signature", "expires", "note")

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("allow", help="stop alerts about traffic that is known to be harmless")
    actions = Actions(parser, "agent")
    actions.add_report("list", "list the rules", list_rules)
    adding = actions.add_report("add", "add a rule; a running agent loads it by itself", add)
    adding.add_argument("address", metavar="ADDRESS", help="an address or subnet")
    adding.add_argument(
        "--direction", choices=get_args(allow.Direction), required=True, help="its role in the traffic"
    )
    adding.add_argument("--peer", metavar="ADDRESS", help="only with this address or subnet at the other end")
    adding.add_argument("--port", type=int, help="only to this port of the victim")
    add_class_flag(adding, "only this built-in class; for one of your own, use --signature")
    adding.add_argument("--signature", metavar="ID", type=int, help="only alerts with this signature_id")
    adding.add_argument("--for", dest="lasting", metavar="DURATION", help="expire after, say, 2h or 7d")
    adding.add_argument("--note", default="", help="why, for whoever reads the list")
    removing = actions.add_report("remove", "remove a rule", remove)
    removing.add_argument("id", metavar="ID", help="as `allow list` prints it")
    actions.add_report("export", "print the rules in force, for another station to import", export)
    importing = actions.add_report("import", "add the rules in an exported file", import_rules)
    importing.add_argument("file", metavar="FILE", type=Path)


def list_rules(args: argparse.Namespace) -> Report:
    rules = allow.load_rules(args.state_dir)
    if not rules:
        return Report([], "There are no allow rules.")
    rows = [_row(rule) for rule in rules]
    return Report([_as_json(rule) for rule in rules], tables=[Section("Allow rules", rows, COLUMNS)])


def add(args: argparse.Namespace) -> Report:
    from fl5g_agent.incidents.alert import Attack

    fields = {
        name: getattr(args, name) for name in ("address", "direction", "peer", "port", "signature", "note")
    }
    try:
        rule = msgspec.convert({**fields, "class": args.class_name}, allow.Rule)
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"not a rule: {error}") from error
    if not any(rule.names(each.value.class_name, each.value.id) for each in Attack):
        raise ConfigError(f"no {rule.class_name or 'fl5g'} alert has the signature {rule.signature}")
    if args.lasting is not None:
        rule = rule.lasting(rule_lifetime(args.lasting), time.time())
    _store(args.state_dir, [rule])
    return Report(_as_json(rule), f"Added rule {rule.id}.\n{describe_rule(rule)}")


def remove(args: argparse.Namespace) -> Report:
    if not allow.remove_rule(args.state_dir, args.id):
        raise ConfigError(f"there is no rule {args.id!r}; `fl5g-agent allow list` shows those there are")
    return Report({"removed": args.id}, f"Removed rule {args.id}.")


def export(args: argparse.Namespace) -> Report:
    rules = [rule for rule in allow.load_rules(args.state_dir) if not rule.expired(time.time())]
    return Report([_as_json(rule) for rule in rules], allow.export_rules(rules).rstrip())


def import_rules(args: argparse.Namespace) -> Report:
    rules = allow.read_rules(args.file)
    _store(args.state_dir, rules)
    return Report([_as_json(rule) for rule in rules], f"Rules imported: {len(rules)}.")


def _store(state_dir: Path, rules: Sequence[allow.Rule]) -> None:
    allow.add_rules(state_dir, rules)
    for rule in rules:
        if rule.covers_all_hosts:
            warning = "rule %s silences every source %s %s; undo it with `fl5g-agent allow remove %s`"
            place = "that sends to" if rule.direction == "victim" else "in"
            log.warning(warning, rule.id, place, rule.address, rule.id)


def _as_json(rule: allow.Rule) -> dict[str, object]:
    return {"id": rule.id, "direction": rule.direction, **msgspec.to_builtins(rule)}


def _row(rule: allow.Rule) -> list[object]:
    expires = format_time(rule.expires.timestamp()) if rule.expires else "never"
    fields = _as_json(rule) | {"expires": expires + " (expired)" * rule.expired(time.time())}
    return [fields.get(column, "" if column == "note" else None) for column in COLUMNS]
