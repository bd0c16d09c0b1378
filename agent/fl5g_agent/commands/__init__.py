"""One module for each subcommand, and here the arguments and sentences that several share.

Each module has `add_to(commands)`, and imports what is heavy only when it runs.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fl5g_agent.store.labelling import Effect
    from fl5g_agent.store.window_search import Lesson


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="TOML", type=Path, help="the agent's configuration file")


def add_rules_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", metavar="TOML", type=Path, help="adds to or changes the detection rules")


def add_rules_only_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules-only", action="store_true", default=None, help="leave out the host model")


def add_subscriber_net_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--subscriber-net",
        metavar="CIDR",
        action="append",
        help="a pool of subscribers' addresses; repeatable",
    )


def detection_flags(args: argparse.Namespace) -> dict[str, object]:
    return {
        "incidents.rules": args.rules,
        "incidents.rules_only": args.rules_only,
        "incidents.subscriber_nets": args.subscriber_net,
    }


def add_class_flag(parser: argparse.ArgumentParser, meaning: str | None, required: bool = False) -> None:
    parser.add_argument("--class", dest="class_name", metavar="CLASS", required=required, help=meaning)


def describe_effect(effect: "Effect") -> list[str]:
    """What the host model will learn, conflicts with other labels, and flows that training leaves out."""
    lines = [_describe_lesson(effect.lesson)]
    lines += [
        f"It overrules label {other.id} ({other.class_name}) on {flows:,} flows."
        for other, flows in effect.overrules.items()
    ]
    lines += [
        f"Label {other.id} ({other.class_name}) overrules it on {flows:,} flows."
        for other, flows in effect.overruled_by.items()
    ]
    return [*lines, describe_unlearnt(effect.unlearnt)] if effect.unlearnt else lines


def _describe_lesson(lesson: "Lesson") -> str:
    if not lesson.windows:
        return "No host window matches, so the host model has nothing to learn from it."
    if lesson.ordinary == lesson.windows:
        return f"All {lesson.windows:,} host windows look just like ordinary traffic, so none will be learnt."
    left_out = (
        f"; {lesson.ordinary:,} more look just like ordinary traffic or are too short, and are left out"
    )
    taught = lesson.windows - lesson.ordinary
    return f"The host model will learn from {taught:,} host windows{left_out if lesson.ordinary else ''}."


def describe_unlearnt(flows: int) -> str:
    return (
        f"{flows:,} Benign flows will not be learnt, as each looks just like a flow of an attack."
        " To stop alerts about them, add an allow rule: see `fl5g-agent allow add --help`."
    )
