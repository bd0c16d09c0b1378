"""`fl5g-agent allow`: list, add, remove, export and import allow rules."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from fl5g_agent.incidents import allow
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Report
from fl5g_shared.cli.allow import add_allow_actions, as_json, exported, listing, rule_from
from fl5g_shared.errors import ConfigError
from fl5g_shared.rules.allow import Rule, describe_rule, read_rules

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    handlers = {"list": list_rules, "add": add, "remove": remove, "export": export, "import": import_rules}
    add_allow_actions(commands, "agent", handlers)


def list_rules(args: argparse.Namespace) -> Report:
    """list the station's own rules and the fleet's"""
    own = [(rule, "station") for rule in allow.load_rules(args.state_dir)]
    return listing(own + [(rule, "fleet") for rule in _fleet_rules(args.state_dir)], "from")


def add(args: argparse.Namespace) -> Report:
    """add a rule; a running agent loads it by itself"""
    rule = rule_from(args)
    _store(args.state_dir, [rule])
    return Report(as_json(rule), f"Added rule {rule.id}.\n{describe_rule(rule)}")


def remove(args: argparse.Namespace) -> Report:
    """remove one of the station's own rules"""
    central = any(rule.id == args.id for rule in _fleet_rules(args.state_dir))
    if allow.remove_rule(args.state_dir, args.id):
        stays = " The fleet has the same rule, which stays in force." * central
        return Report({"removed": args.id}, f"Removed rule {args.id}.{stays}")
    if central:
        raise ConfigError(
            f"rule {args.id} is the fleet's: remove it with `fl5g-coordinator allow remove {args.id}`, or"
            " refuse all central policy here with `accept_policy = false` under [federation]"
        )
    raise ConfigError(f"there is no rule {args.id!r}; `fl5g-agent allow list` shows those there are")


def export(args: argparse.Namespace) -> Report:
    """print the station's own rules in force, for another station to import"""
    return exported(allow.load_rules(args.state_dir))


def import_rules(args: argparse.Namespace) -> Report:
    """add the rules in an exported file"""
    rules = read_rules(args.file)
    _store(args.state_dir, rules)
    return Report([as_json(rule) for rule in rules], f"Rules imported: {len(rules)}.")


def _fleet_rules(state_dir: Path) -> tuple[Rule, ...]:
    from fl5g_agent.federation import policy

    return policy.in_force_or_none(state_dir).allow


def _store(state_dir: Path, rules: Sequence[Rule]) -> None:
    allow.add_rules(state_dir, rules)
    for rule in rules:
        if rule.covers_all_hosts:
            warning = "rule %s silences every source %s %s; undo it with `fl5g-agent allow remove %s`"
            place = "that sends to" if rule.direction == "victim" else "in"
            log.warning(warning, rule.id, place, rule.address, rule.id)
