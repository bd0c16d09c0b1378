"""A detection rule, and the meaning of its `when`."""

import ast
import itertools
import math
from collections import defaultdict
from typing import Annotated, NamedTuple

import msgspec

from fl5g_shared.cli.config import Settings
from fl5g_shared.flows.schema import CLASSES, parse_class
from fl5g_shared.rules import flags as f
from fl5g_shared.rules.attacks import PORT_SCANS, Attack, Kind
from fl5g_shared.rules.counters import Counter

MOST_BRANCHES, MOST_TERMS, LONGEST_CONDITION = 16, 3, 1000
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
_VERDICTS = f.ATTACK_VERDICT | f.SYN_VERDICT | f.ICMP_VERDICT
_STRICTLY = 1e-6

Sum = dict[str, float]  # a factor for each counter, and the constant under ""
Count = Annotated[int, msgspec.Meta(ge=10, le=2000)]


class Limits(Settings, frozen=True):
    """The settings of a station that conditions depend on."""

    scan_ports: Count = 20
    sweep_hosts: Count = 24
    held_connections: Count = 50
    flood_scale: Annotated[float, msgspec.Meta(ge=0.25, le=100)] = 1.0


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
        return bool(self.counter.quantity.needs & (f.FLAGGED | _VERDICTS))


def branches_of(rule: Rule, limits: Limits) -> list[Branch]:
    branches = []
    for first, *others in _alternatives(ast.parse(f"({rule.when}\n)", mode="eval").body):
        terms = _difference(first, limits)
        names = [name for name in terms if name]
        if len(names) != 1 or terms[names[0]] <= 0 or terms[""] >= 0:
            raise ValueError(f"`{ast.unparse(first)}` comes first, so it must be like `counter >= number`")
        counter = Counter.named(names[0])
        scaled = rule.kind == "flood" and not counter.quantity.needs & _VERDICTS
        limit = -terms[""] / terms[names[0]] * (limits.flood_scale if scaled else 1)
        checks = tuple((ast.unparse(each), _difference(each, limits)) for each in others)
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


def _difference(comparison: ast.Compare, limits: Limits) -> Sum:
    """A sum that is 0 or more just when the comparison holds."""
    (operator,), sides = comparison.ops, (comparison.left, comparison.comparators[0])
    if not isinstance(operator, ast.Gt | ast.GtE | ast.Lt | ast.LtE):
        raise ValueError(f"`{ast.unparse(comparison)}` must compare with <, <=, > or >=")
    more, less = sides if isinstance(operator, ast.Gt | ast.GtE) else sides[::-1]
    terms = _sum(ast.BinOp(more, ast.Sub(), less), limits)
    terms[""] -= _STRICTLY * isinstance(operator, ast.Gt | ast.Lt)
    if len(terms) > MOST_TERMS + 1 or not all(map(math.isfinite, terms.values())):
        raise ValueError(
            f"`{ast.unparse(comparison)}` must have finite numbers, and {MOST_TERMS} counters at most"
        )
    return terms


def _sum(node: ast.expr, limits: Limits) -> Sum:
    match node:
        case ast.Constant(int() | float() as number):
            return {"": float(number)}
        case ast.Name(name) if name in NUMBERS_IN_SETTINGS:
            return {"": float(getattr(limits, name))}
        case ast.Name() | ast.Attribute():
            return {"": 0, Counter.named(ast.unparse(node)).name: 1}
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            total = defaultdict(float, _sum(left, limits))
            for name, factor in _sum(right, limits).items():
                total[name] += factor if isinstance(operator, ast.Add) else -factor
            return dict(total)
        case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
            terms, by = _sum(left, limits), _sum(right, limits)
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
        return (Attack.PASSWORD_GUESSING if counter.quantity.needs & f.LOGIN else Attack.ABUSE,)
    if rule.class_name.lower() != AUTO:
        if (attack := Attack.of_class(parse_class(rule.class_name, CLASSES[1:]))).value.kind != rule.kind:
            raise ValueError(f"class {attack.value.class_name} is not of kind {rule.kind}")
        return (attack,)
    if rule.kind == "slow":
        return (Attack.SLOW_RATE,)
    if rule.kind == "scan" and counter.scope >> f.VICTIM & 1:
        return PORT_SCANS
    return tuple(Attack[name] for name in (_FLOODS if rule.kind == "flood" else _SWEEPS))
