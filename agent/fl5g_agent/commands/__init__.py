"""One module for each subcommand, and here the arguments and sentences that several share.

Each module has `add_to(commands)`, and imports what is heavy only when it runs.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fl5g_agent.store.times import format_time
from fl5g_shared.cli.config import Duration
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.schema import parse_class

if TYPE_CHECKING:
    from fl5g_agent.incidents.allow import Rule
    from fl5g_agent.store.labelling import Effect

LONGEST_RULE = "3650d"


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="TOML", type=Path, help="the agent's configuration file")


def add_rules_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", metavar="TOML", type=Path, help="adds to or changes the detection rules")


def add_class_flag(parser: argparse.ArgumentParser, meaning: str | None, required: bool = False) -> None:
    parser.add_argument(
        "--class", dest="class_name", metavar="CLASS", type=_class_name, required=required, help=meaning
    )


def _class_name(text: str) -> str:
    try:
        return parse_class(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def rule_lifetime(text: str) -> float:
    """The seconds that `--for` gives a rule."""
    try:
        seconds = Duration.parse(text)
    except ValueError as error:
        raise ConfigError(f"--for: {error}") from error
    if not 1 <= seconds <= Duration.parse(LONGEST_RULE):
        raise ConfigError(f"--for must be from 1s to {LONGEST_RULE}")
    return seconds


def describe_rule(rule: "Rule") -> str:
    """Everything that a rule matches, and until when."""
    from fl5g_agent.incidents.alert import Attack

    titles = [
        f"{each.value.title} ({each.value.id})"
        for each in Attack
        if rule.names(each.value.class_name, each.value.id)
    ]
    what = "every alert" if len(titles) == len(Attack) else ", ".join(titles) or "no alert of this release"
    hosts = {
        "source": f"from {rule.address} to {rule.peer or 'any host'}",
        "victim": f"from {rule.peer or 'any source'} to {rule.address}",
        "either": f"between {rule.address} and {rule.peer or 'any host'}, either way",
    }[rule.direction]
    port = "any port" if rule.port is None else f"port {rule.port}"
    until = format_time(rule.expires.timestamp()) if rule.expires else "it is removed"
    return f"It silences {what} {hosts}, on {port}, until {until}."


def describe_effect(effect: "Effect") -> list[str]:
    """A line for each conflict with another label, and one for flows that training leaves out."""
    lines = [
        f"It overrules label {other.id} ({other.class_name}) on {flows:,} flows."
        for other, flows in effect.overrules.items()
    ]
    lines += [
        f"Label {other.id} ({other.class_name}) overrules it on {flows:,} flows."
        for other, flows in effect.overruled_by.items()
    ]
    return [*lines, describe_unlearnt(effect.unlearnt)] if effect.unlearnt else lines


def describe_unlearnt(flows: int) -> str:
    return (
        f"{flows:,} Benign flows will not be learnt, as each looks just like a flow of an attack."
        " To stop alerts about them, add an allow rule: see `fl5g-agent allow add --help`."
    )
