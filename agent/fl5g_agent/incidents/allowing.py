"""The allow rules in force, applied to flows."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.addresses import parse
from fl5g_agent.incidents.allow import Rule
from fl5g_agent.incidents.case import Scope
from fl5g_agent.incidents.rows import SOURCE, TARGET
from fl5g_shared.flows import Flows


class Allowance:
    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._review_at = math.inf

    def __len__(self) -> int:
        return len(self._rules)

    def replace(self, rules: Sequence[Rule]) -> None:
        self._rules, self._review_at = list(rules), -math.inf

    def changed(self, now: float) -> bool:
        """Whether rules have been replaced, or have expired, since this was last asked."""
        if now < self._review_at:
            return False
        self._rules = [rule for rule in self._rules if not rule.expired(now)]
        self._review_at = min(
            (rule.expires.timestamp() for rule in self._rules if rule.expires), default=math.inf
        )
        return True

    def covers(self, flows: Flows, class_name: str) -> NDArray[np.bool_]:
        if not self._rules:
            return np.zeros(len(flows), np.bool_)
        pairs = list(zip(flows.src.to_pylist(), flows.dst.to_pylist(), strict=True))
        covered = {pair: self._covers(*pair, class_name) for pair in set(pairs)}
        return np.array([covered[pair] for pair in pairs])

    def covers_anybody(self, flows: Flows, class_name: str, scope: Scope) -> bool:
        """Whether the rules hold whoever is at the end that the scope leaves open."""
        source = flows.src[0].as_py() if SOURCE in scope.fields else ""
        victim = flows.dst[0].as_py() if TARGET in scope.fields else ""
        return self._covers(source, victim, class_name)

    def _covers(self, source: str, victim: str, class_name: str) -> bool:
        ends = parse(source), parse(victim)
        return any(rule.class_name in (None, class_name) and rule.covers(*ends) for rule in self._rules)
