"""The `fl5g` command."""

import argparse
import importlib
import sys
from types import ModuleType

from fl5g_lab import commands
from fl5g_shared.cli import command

_ROLES = ("agent", "coordinator")
_PROGRAMS = (*_ROLES, "replay", "sensor")


def main() -> None:
    parser = command.parser_for("fl5g", "Try, train and study the detector.", commands)
    word = sys.argv[1] if len(sys.argv) > 1 else "-"
    if not word.startswith("-") and word not in _names(parser) and (others := _elsewhere(word)):
        parser.error(f"{word} is not a command of fl5g; use {' or '.join(others)}")
    command.run(parser)


def _elsewhere(word: str) -> list[str]:
    """How the other programs would take this word."""
    if word in _PROGRAMS:
        return [f"`fl5g-{word}`"]
    parsers = [command.parser_for(f"fl5g-{role}", "", _commands_of(role)) for role in _ROLES]
    return [f"`{parser.prog} {word}`" for parser in parsers if word in _names(parser)]


def _commands_of(role: str) -> ModuleType:
    return importlib.import_module(f"fl5g_{role}.commands")


def _names(parser: argparse.ArgumentParser) -> set[str]:
    groups = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {name for group in groups for name in group.choices}
