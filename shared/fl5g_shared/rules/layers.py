"""Detection rules in layers, each of which changes those before it: shipped, central, a station's own."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fl5g_shared.cli.config import parse_toml, read_text
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.formats import Format
from fl5g_shared.rules.attacks import Attack
from fl5g_shared.rules.language import Branch, Limits, Rule, branches_of

SHIPPED = Path(__file__).with_name("rules.toml")
FORMAT = Format[dict[str, Any]]([])
MOST_RULES, MOST_COUNTERS = 200, 256
EXAMPLES = "matches", "ignores"


class Layer(NamedTuple):
    name: str  # for messages
    entries: dict[str, dict[str, Any]]  # by the rule's name
    optional: frozenset[str] = frozenset()  # entries that are left out unless they change an earlier one


@functools.cache
def shipped_layer() -> Layer:
    return _parse(read_text(SHIPPED), str(SHIPPED))


def file_layer(path: Path) -> Layer:
    """Its examples are files, named from its own folder. `fleet = true` marks a change to a central rule."""
    layer, folder = _parse(read_text(path), str(path)), path.absolute().parent
    for entry in layer.entries.values():
        for key in EXAMPLES:
            if path != SHIPPED and isinstance(files := entry.get(key), list):
                entry[key] = [str(folder / each) if isinstance(each, str) else each for each in files]
    marked = [name for name, entry in layer.entries.items() if isinstance(entry.get("fleet"), bool)]
    return layer._replace(optional=frozenset(name for name in marked if layer.entries[name].pop("fleet")))


def central_layer(text: str, name: str) -> Layer:
    """Rules from the coordinator, which has no say in what a station reads."""
    layer = _parse(text, name)
    for rule, entry in layer.entries.items():
        for key in EXAMPLES:
            if entry.get(key):
                raise ConfigError(f"{name}: rule {rule!r}: central rules cannot name files; remove `{key}`")
    return layer


def _parse(text: str, source: str) -> Layer:
    values = parse_toml(text, source)
    values = FORMAT.upgrade(values, values.pop("format", 1), source)
    listed = values.pop("rule", [])
    if values or not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise ConfigError(f"{source}: a rules file holds only `format` and [[rule]] tables")
    entries = {}
    for entry in listed:
        if (name := str(entry.get("name", ""))) in entries:
            raise ConfigError(f"{source}: rule {name!r} is there twice")
        if isinstance(entry.get("kind"), str):
            entry["kind"] = entry["kind"].lower()
        if "learnable" in entry:
            learnable = entry.pop("learnable")
            if not isinstance(learnable, bool) or entry.setdefault("firm", not learnable) == learnable:
                raise ConfigError(f"{source}: rule {name!r}: `learnable` must be the opposite of `firm`")
        entries[name] = entry
    return Layer(source, entries)


class LayeredRules:
    def __init__(self, layers: Sequence[Layer], limits: Limits, only: str | None = None) -> None:
        """The shipped rules as changed by `layers`, checked. Raises ConfigError.

        An entry with the name of an earlier one changes just the keys that it has.
        """
        layers = [shipped_layer(), *layers]
        entries: dict[str, dict[str, Any]] = {}
        for layer in layers:
            for name, entry in layer.entries.items():
                if name in entries or name not in layer.optional:
                    entries.setdefault(name, {}).update(entry)
        if len(entries) > MOST_RULES:
            raise ConfigError(f"{layers[-1].name}: there are more than {MOST_RULES} rules")
        self.rules: list[Rule] = []
        self.branches: list[Branch] = []
        for name, entry in entries.items():
            source = next(layer.name for layer in reversed(layers) if name in layer.entries)
            self.rules.append(rule := _rule(name, entry, source))
            if rule.enabled and only in (None, name):
                self.branches += _branches(rule, limits, source)
        # A flow that is allowed for one signature must still count towards another, so each has its counter.
        self.counted: list[tuple[str, tuple[Attack, ...]]] = list(
            dict.fromkeys((each.counter.name, each.attacks) for each in self.branches)
        )
        known = {"", *(name for name, _ in self.counted)}
        checked = (name for each in self.branches for _, terms in each.checks for name in terms)
        self.counted += [(name, ()) for name in dict.fromkeys(checked) if name not in known]
        if len(self.counted) > MOST_COUNTERS:
            raise ConfigError(f"{layers[-1].name}: the rules use more than {MOST_COUNTERS} counters")


def _rule(name: str, entry: dict[str, Any], source: str) -> Rule:
    try:
        return msgspec.convert(entry, Rule)
    except msgspec.ValidationError as error:
        why = printable(str(error).replace("`$.", "`"))
        hint = (
            ""
            if "when" in entry
            else "; it changes no shipped rule (at a station, a change to a central one needs `fleet = true`)"
        )
        raise ConfigError(f"{source}: rule {name!r}: {why}{hint}") from error


def _branches(rule: Rule, limits: Limits, source: str) -> list[Branch]:
    try:
        return branches_of(rule, limits)
    except (ValueError, SyntaxError, ArithmeticError, RecursionError, MemoryError) as error:
        deep = isinstance(error, RecursionError | MemoryError)  # the parser raises either
        why = "`when` is nested too deeply" if deep else printable(getattr(error, "msg", str(error)))
        raise ConfigError(f"{source}: rule {rule.name}: {why}") from error
