"""`fl5g-coordinator allow`, `rules`, `group` and `policy`: the rules that stations get from here."""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from fl5g_coordinator.audit import local_user
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.fleet.policy import PolicyStore, Version, audience
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions, Report
from fl5g_shared.cli.allow import add_allow_actions, as_json, exported, listing, rule_from
from fl5g_shared.cli.config import read_text
from fl5g_shared.cli.display import Section, format_time
from fl5g_shared.errors import ConfigError
from fl5g_shared.rules.allow import describe_rule, export_rules, read_rules
from fl5g_shared.service import state

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    def actions_of(name: str, summary: str) -> Callable[..., argparse.ArgumentParser]:
        actions = Actions(commands.add_parser(name, help=summary), "coordinator")
        return lambda action, act: actions.add_report(action, act.__doc__, act)

    allow = {"list": list_allow, "add": add_allow, "remove": remove_allow}
    scoped = add_allow_actions(commands, "coordinator", allow | {"export": export, "import": import_allow})

    add = actions_of("rules", "add to or change the stations' detection rules")
    scoped += [setting := add("set", set_rules), add("show", show_rules), add("clear", clear_rules)]
    setting.add_argument("file", metavar="FILE", type=Path, help="TOML, as for `fl5g-agent run --rules`")
    for parser in scoped:
        parser.add_argument("--group", metavar="GROUP", help="this group's rules, not those of every station")

    add = actions_of("group", "name groups of stations, which can have rules of their own")
    for parser in add("add", add_to_group), add("remove", remove_from_group):
        parser.add_argument("group", metavar="GROUP")
        parser.add_argument("stations", metavar="STATION", nargs="*")
    add("list", list_groups)

    add = actions_of("policy", "show and roll back versions of the rules and groups")
    add("history", history)
    for name, act, default in ("show", show, "the one in force"), ("rollback", rollback, "the one before it"):
        add(name, act).add_argument(
            "version", metavar="VERSION", type=int, nargs="?", help=f"default: {default}"
        )


def list_allow(args: argparse.Namespace) -> Report:
    """list the rules of every station and of each group"""
    version = _store(args).current()
    groups = [None, *version.groups] if args.group is None else [args.group]
    return listing([(rule, group) for group in groups for rule in version.scope(group).allow], "group")


def add_allow(args: argparse.Namespace) -> Report:
    """add a rule, which stations get within seconds"""
    rule = rule_from(args)
    text = f"Added rule {rule.id} for {audience(args.group)}.\n{describe_rule(rule)}"
    return _change(args, lambda store, who: store.add_allow(who, [rule], args.group), text, as_json(rule))


def remove_allow(args: argparse.Namespace) -> Report:
    """remove a rule"""
    version = _store(args).current()
    holders = [
        name
        for name in (None, *version.groups)
        if any(args.id == rule.id for rule in version.scope(name).allow)
    ]
    if holders and args.group not in holders:
        how = "leave out --group" if holders[0] is None else f"add --group {holders[0]}"
        raise ConfigError(f"rule {args.id} is for {audience(holders[0])}; {how}")
    text, data = f"Removed rule {args.id} for {audience(args.group)}.", {"removed": args.id}
    return _change(args, lambda store, who: store.remove_allow(who, args.id, args.group), text, data)


def export(args: argparse.Namespace) -> Report:
    """print the rules in force, as a file to import"""
    return exported(_store(args).current().scope(args.group).allow)


def import_allow(args: argparse.Namespace) -> Report:
    """add the rules in a file that a station or a coordinator exported"""
    rules = read_rules(args.file)
    text = f"Rules imported: {len(rules)}."
    report = _change(args, lambda store, who: store.add_allow(who, rules, args.group), text)
    return report._replace(data=[as_json(rule) for rule in rules])


def set_rules(args: argparse.Namespace) -> Report:
    """replace the rules with those in a file"""
    if not (rules := read_text(args.file)).strip():
        raise ConfigError(f"{args.file} is empty; to remove the rules, use `fl5g-coordinator rules clear`")
    text = f"Set the detection rules for {audience(args.group)}."
    return _change(args, lambda store, who: store.set_rules(who, rules, args.group), text)


def show_rules(args: argparse.Namespace) -> Report:
    """print the rules as they were set"""
    version = _store(args).current()
    rules = version.scope(args.group).rules
    text = _lines(rules) or f"# There are no central detection rules for {audience(args.group)}."
    return Report({"version": version.version, "group": args.group, "rules": rules}, text)


def clear_rules(args: argparse.Namespace) -> Report:
    """remove the rules that were set; the shipped ones stay"""
    text = f"Cleared the detection rules for {audience(args.group)}."
    return _change(args, lambda store, who: store.set_rules(who, "", args.group), text)


def add_to_group(args: argparse.Namespace) -> Report:
    """make a group, or add stations to one"""
    text = f"Added {', '.join(args.stations)} to group {args.group}." if args.stations else "Made the group."
    report = _change(args, lambda store, who: store.add_to_group(who, args.group, args.stations), text)
    registry = StationRegistry(args.state_dir)
    if unknown := sorted(set(args.stations).difference(registry.stations(), registry.pending())):
        log.warning("not enrolled yet: %s", ", ".join(unknown))
    return report


def remove_from_group(args: argparse.Namespace) -> Report:
    """take stations out of a group or, if none is named, remove the group and its rules"""
    if not args.stations:
        text = f"Removed group {args.group} and its rules."
        return _change(args, lambda store, who: store.remove_group(who, args.group), text)
    text = f"Took {', '.join(args.stations)} out of group {args.group}."
    return _change(args, lambda store, who: store.remove_from_group(who, args.group, args.stations), text)


def list_groups(args: argparse.Namespace) -> Report:
    """list the groups, in the order in which their rules apply"""
    groups = _store(args).current().groups
    keys = "group", "allow_rules", "has_detection_rules", "stations"
    rows = [(name, len(each.allow), bool(each.rules), list(each.stations)) for name, each in groups.items()]
    table = Section("Groups", rows, [key.replace("_", " ") for key in keys])
    data = [dict(zip(keys, row, strict=True)) for row in rows]
    return Report(data, tables=[table]) if rows else Report([], "There are no groups.")


def history(args: argparse.Namespace) -> Report:
    """list the kept versions, newest first"""
    if not (changes := _store(args).history()):
        return Report([], "No policy has been set.")
    rows = [
        (one.version, format_time(one.time) if one.time else None, one.author, one.summary) for one in changes
    ]
    table = Section("Policy", rows, ("version", "time", "author", "summary"))
    return Report(msgspec.to_builtins(changes), tables=[table])


def show(args: argparse.Namespace) -> Report:
    """print all the rules and groups of a version"""
    store = _store(args)
    version = store.current() if args.version is None else store.version(args.version)
    made = f", by {version.author} at {format_time(version.time)}" if version.version else ""
    parts = [f"# Version {version.version}{made}: {version.summary}"]
    for group in None, *version.groups:
        scope = version.scope(group)
        if group is not None:
            parts.append(f"# Stations of group {group}: {', '.join(scope.stations) or 'none'}")
        if scope.allow:
            parts.append(f"# Allow rules for {audience(group)}\n{export_rules(scope.allow)}")
        if scope.rules:
            parts.append(f"# Detection rules for {audience(group)}\n{scope.rules}")
    return Report(msgspec.to_builtins(version), "\n\n".join(map(_lines, parts)))


def rollback(args: argparse.Namespace) -> Report:
    """put an earlier version in force again, as a new one"""
    return _change(args, lambda store, who: store.rollback(who, args.version), "Rolled back.")


def _store(args: argparse.Namespace) -> PolicyStore:
    from fl5g_coordinator.enrolment import pki

    pki.identity(args.state_dir)
    return PolicyStore(args.state_dir)


def _change(
    args: argparse.Namespace,
    make: Callable[[PolicyStore, str], Version],
    text: str,
    data: dict[str, object] | None = None,
) -> Report:
    store, who = _store(args), local_user()
    with state.as_owner(args.state_dir):
        before = store.newest()
        version = make(store, who).version
    if version == before:
        text = f"That changes nothing, so the policy stays at version {version}."
    else:
        text += f"\nThe policy is now at version {version}."
    return Report({**(data or {}), "version": version}, text)


def _lines(text: str) -> str:
    """Safe for a terminal, and the same to TOML: what is escaped can only be in a string or a comment."""
    return "".join(c if c.isprintable() or c in "\n\t" else f"\\U{ord(c):08x}" for c in text.rstrip())
