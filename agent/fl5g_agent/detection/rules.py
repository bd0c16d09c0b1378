"""Rules: read from TOML, checked, and turned into the arrays that the loop over flows works from."""

import ast
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection import table
from fl5g_agent.detection.counters import Counter
from fl5g_agent.incidents.alert import PORT_SCANS, Attack, Kind
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_shared.cli.config import Settings, read_toml
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.schema import CLASSES, parse_class
from fl5g_shared.formats import Format

SHIPPED = Path(__file__).with_name("rules.toml")
FORMAT = Format[dict[str, Any]]([])
MOST_RULES, MOST_BRANCHES, MOST_COUNTERS, LONGEST_CONDITION = 200, 16, 256, 1000
NUMBERS_IN_SETTINGS = ("scan_ports", "sweep_hosts", "held_connections")
AUTO, HOST_MODEL = "auto", "host-model"
# With class "auto", the flows choose among these. The first wins a tie.
_FLOODS = (
    "ICMP_FLOOD",
    "UDP_FLOOD",
    "UDP_REFLECTION",
    "SYN_FLOOD",
    "TCP_FLOOD",
    "TCP_REFLECTION",
    "IP_FLOOD",
)
_SWEEPS = ("TCP_SWEEP", "UDP_SWEEP", "PING_SWEEP")
_VERDICTS = r.ATTACK_VERDICT | r.SYN_VERDICT | r.ICMP_VERDICT
_STRICTLY = 1e-6

Sum = dict[str, float]  # a factor for each counter, and the constant under ""


class Rule(Settings, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w-]{1,64}\Z")]
    when: Annotated[str, msgspec.Meta(max_length=LONGEST_CONDITION)]
    kind: Kind
    about: Annotated[str, msgspec.Meta(max_length=300)] = ""
    class_name: str = msgspec.field(default=AUTO, name="class")
    firm: bool = False  # else it is learnable
    technique: Annotated[str, msgspec.Meta(pattern=r"^(T\d{4}(\.\d{3})?)?\Z")] = ""
    enabled: bool = True
    matches: tuple[str, ...] = ()  # examples: generated scenarios, or an operator's files
    ignores: tuple[str, ...] = ()


class Branch(NamedTuple):
    """One way for a rule to match: a counter reaches its limit, and each check adds up to 0 or more."""

    rule: Rule
    counter: Counter
    limit: float
    checks: tuple[tuple[str, Sum], ...]  # each with its text
    attacks: tuple[Attack, ...]

    @property
    def by_model(self) -> bool:
        return not self.rule.when

    @property
    def by_verdicts(self) -> bool:
        return bool(self.counter.quantity.needs & (r.FLAGGED | _VERDICTS))


class RuleSet:
    def __init__(self, settings: IncidentSettings, only: str | None = None) -> None:
        """The shipped rules, as changed by the file that the settings name. Raises ConfigError."""
        self.rules = _read([SHIPPED, *([settings.rules] if settings.rules else [])])
        self.branches: list[Branch] = []
        for rule in self.rules:
            try:
                self.branches += (
                    _branches(rule, settings) if rule.enabled and only in (None, rule.name) else []
                )
            except (ValueError, SyntaxError, ArithmeticError, RecursionError, MemoryError) as error:
                deep = isinstance(error, RecursionError | MemoryError)  # the parser raises either
                why = "`when` is nested too deeply" if deep else printable(getattr(error, "msg", str(error)))
                raise ConfigError(f"{settings.rules or SHIPPED}: rule {rule.name}: {why}") from error
        # A flow that is allowed for one signature must still count towards another, so each has its counter.
        numbers: dict[tuple[str, tuple[Attack, ...]], int] = {}
        triggers = [
            numbers.setdefault((each.counter.name, each.attacks), len(numbers)) for each in self.branches
        ]
        by_name = {name: number for (name, _), number in reversed(numbers.items())}
        branches = []
        checks: list[tuple[list[int], list[float], float]] = []
        for branch, trigger in zip(self.branches, triggers, strict=True):
            early = branch.rule.firm and bool(branch.counter.quantity.needs & (r.FAILED | r.REFLECTED))
            branches.append((trigger, branch.limit, len(checks), len(checks) + len(branch.checks), early))
            for _, terms in branch.checks:
                names = [name for name in terms if name]
                for name in names:
                    if name not in by_name:
                        by_name[name] = numbers[name, ()] = len(numbers)
                padding = [0] * (table.MOST_TERMS - len(names))
                factors = [terms[name] for name in names]
                checks.append(([by_name[name] for name in names] + padding, factors + padding, terms[""]))
        if len(numbers) > MOST_COUNTERS:
            raise ConfigError(f"{settings.rules}: the rules use more than {MOST_COUNTERS} counters")
        self.counters = [Counter.named(name) for name, _ in numbers]
        self.number_of = by_name
        counters = np.array([_counter_row(name, attacks) for name, attacks in numbers], table.COUNTER)
        np.minimum.at(counters["limit"], np.array(triggers, int), [each.limit for each in self.branches])
        wanted = np.array([counters["needs"] | counters["lacks"], counters["needs"]])
        chosen = np.zeros(len(counters) + 1, np.uint16)
        self.arrays = (
            counters,
            np.array(branches, table.BRANCH),
            np.array(checks, table.CHECK),
            wanted,
            chosen,
        )


def _read(paths: Sequence[Path]) -> list[Rule]:
    """An entry with the name of an earlier one changes just the keys that it has."""
    entries: dict[str, dict[str, Any]] = {}
    for path in paths:
        values = read_toml(path)
        values = FORMAT.upgrade(values, values.pop("format", 1), path)
        listed = values.pop("rule", [])
        if values or not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise ConfigError(f"{path}: a rules file holds only `format` and [[rule]] tables")
        seen = set()
        for entry in listed:
            if (name := str(entry.get("name", ""))) in seen:
                raise ConfigError(f"{path}: rule {name!r} is there twice")
            seen.add(name)
            if isinstance(entry.get("kind"), str):
                entry["kind"] = entry["kind"].lower()
            if "learnable" in entry:
                learnable = entry.pop("learnable")
                if not isinstance(learnable, bool) or entry.setdefault("firm", not learnable) == learnable:
                    raise ConfigError(f"{path}: rule {name!r}: `learnable` must be the opposite of `firm`")
            for key in "matches", "ignores":
                if path != SHIPPED and isinstance(files := entry.get(key), list):
                    folder = path.absolute().parent
                    entry[key] = [str(folder / each) if isinstance(each, str) else each for each in files]
            entries.setdefault(name, {}).update(entry)
    if len(entries) > MOST_RULES:
        raise ConfigError(f"{paths[-1]}: there are more than {MOST_RULES} rules")
    rules = []
    for name, entry in entries.items():
        try:
            rules.append(msgspec.convert(entry, Rule))
        except msgspec.ValidationError as error:
            why = printable(str(error).replace("`$.", "`"))
            raise ConfigError(f"{paths[-1]}: rule {name!r}: {why}") from error
    return rules


def _branches(rule: Rule, settings: IncidentSettings) -> list[Branch]:
    branches = []
    for first, *others in _alternatives(ast.parse(f"({rule.when}\n)", mode="eval").body):
        terms = _difference(first, settings)
        names = [name for name in terms if name]
        if len(names) != 1 or terms[names[0]] <= 0 or terms[""] >= 0:
            raise ValueError(f"`{ast.unparse(first)}` comes first, so it must be like `counter >= number`")
        counter = Counter.named(names[0])
        scaled = rule.kind == "flood" and not counter.quantity.needs & _VERDICTS
        limit = -terms[""] / terms[names[0]] * (settings.flood_scale if scaled else 1)
        checks = tuple((ast.unparse(each), _difference(each, settings)) for each in others)
        branches.append(Branch(rule, counter, limit, checks, attacks_of(rule, counter)))
    return branches


def _alternatives(node: ast.expr) -> list[list[ast.Compare]]:
    """The condition as an `or` of `and`s."""
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        return [[node]]
    if not isinstance(node, ast.BoolOp):
        raise ValueError(f"`{ast.unparse(node)}` is not a comparison of two sides")
    parts = [_alternatives(each) for each in node.values]
    found = itertools.chain(*parts) if isinstance(node.op, ast.Or) else (
        list(itertools.chain(*each)) for each in itertools.product(*parts)
    )  # fmt: skip
    if len(alternatives := list(itertools.islice(found, MOST_BRANCHES + 1))) > MOST_BRANCHES:
        raise ValueError(f"it can match in more than {MOST_BRANCHES} ways; split it")
    return alternatives


def _difference(comparison: ast.Compare, settings: IncidentSettings) -> Sum:
    """A sum that is 0 or more just when the comparison holds."""
    (operator,), sides = comparison.ops, (comparison.left, comparison.comparators[0])
    if not isinstance(operator, ast.Gt | ast.GtE | ast.Lt | ast.LtE):
        raise ValueError(f"`{ast.unparse(comparison)}` must compare with <, <=, > or >=")
    more, less = sides if isinstance(operator, ast.Gt | ast.GtE) else sides[::-1]
    terms = _sum(ast.BinOp(more, ast.Sub(), less), settings)
    terms[""] -= _STRICTLY * isinstance(operator, ast.Gt | ast.Lt)
    if len(terms) > table.MOST_TERMS + 1 or not np.isfinite(list(terms.values())).all():
        raise ValueError(
            f"`{ast.unparse(comparison)}` must have finite numbers, and {table.MOST_TERMS} counters at most"
        )
    return terms


def _sum(node: ast.expr, settings: IncidentSettings) -> Sum:
    match node:
        case ast.Constant(int() | float() as number):
            return {"": float(number)}
        case ast.Name(name) if name in NUMBERS_IN_SETTINGS:
            return {"": float(getattr(settings, name))}
        case ast.Name() | ast.Attribute():
            return {"": 0, Counter.named(ast.unparse(node)).name: 1}
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            total = defaultdict(float, _sum(left, settings))
            for name, factor in _sum(right, settings).items():
                total[name] += factor if isinstance(operator, ast.Add) else -factor
            return dict(total)
        case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
            terms, by = _sum(left, settings), _sum(right, settings)
            if isinstance(operator, ast.Mult) and len(by) > 1:
                terms, by = by, terms
            if len(by) == 1:
                factor = by[""] if isinstance(operator, ast.Mult) else 1 / by[""]
                return {name: each * factor for name, each in terms.items()}
    raise ValueError(f"`{ast.unparse(node)}` is not a sum of numbers, and of counters times a number")


def attacks_of(rule: Rule, counter: Counter) -> tuple[Attack, ...]:
    if counter.quantity.needs & _VERDICTS:
        return tuple(map(Attack.of_class, CLASSES[1:]))
    if rule.kind == "abuse":
        if rule.class_name.lower() != AUTO:
            parse_class(rule.class_name, (Attack.ABUSE.value.class_name,))
        return (Attack.PASSWORD_GUESSING if counter.quantity.needs & r.LOGIN else Attack.ABUSE,)
    if rule.class_name.lower() != AUTO:
        if (attack := Attack.of_class(parse_class(rule.class_name, CLASSES[1:]))).value.kind != rule.kind:
            raise ValueError(f"class {attack.value.class_name} is not of kind {rule.kind}")
        return (attack,)
    if rule.kind == "slow":
        return (Attack.SLOW_RATE,)
    if rule.kind == "scan" and counter.scope >> r.VICTIM & 1:
        return PORT_SCANS
    return tuple(Attack[name] for name in (_FLOODS if rule.kind == "flood" else _SWEEPS))


def _counter_row(name: str, attacks: tuple[Attack, ...]) -> tuple[float, ...]:
    counter, bits = Counter.named(name), sum(attack.value.bit for attack in attacks)
    _, needs, _, measure, distinct = counter.quantity
    seed = int.from_bytes(hashlib.sha256(f"{name} {bits}".encode()).digest()[:8])  # so a reload keeps counts
    rate, (fixed, auto) = table.bucket_rate(measure, counter.seconds), (0, bits) if attacks[1:] else (bits, 0)
    port_scan = bool(needs & r.PROBE and counter.scope == r.SCOPES["pair"] and attacks == PORT_SCANS)
    flows = counter.scope, needs, counter.lacks, measure, counter.seconds
    return *flows, seed, distinct, rate, fixed, auto, port_scan, np.inf, 0, 0, 0
