"""The allow rules in force, applied to flows."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.addresses import parse
from fl5g_agent.incidents.alert import Signature
from fl5g_agent.incidents.allow import Rule
from fl5g_agent.incidents.case import Scope
from fl5g_agent.incidents.rows import DPORT, SOURCE, TARGET
from fl5g_shared.flows.batch import Flows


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
        expiries = [rule.expires.timestamp() for rule in self._rules if rule.expires]
        self._review_at = min(expiries, default=math.inf)
        return True

    def covers(self, flows: Flows, signature: Signature) -> NDArray[np.bool_]:
        if not self._rules:
            return np.zeros(len(flows), np.bool_)
        ends = list(zip(flows.src.to_pylist(), flows.dst.to_pylist(), flows["Dport"].tolist(), strict=True))
        covered = {each: self._covers(*each, signature) for each in set(ends)}
        return np.array([covered[each] for each in ends])

    def narrow(self, scope: Scope, flows: Flows, signature: Signature) -> Scope:
        """A scope that takes in these allowed flows and others like them, but nothing that is not allowed."""
        sample = {SOURCE: flows.src[0].as_py(), TARGET: flows.dst[0].as_py(), DPORT: float(flows["Dport"][0])}
        for more in ((), (SOURCE,), (SOURCE, TARGET)):
            fields = (*scope.fields, *more)
            source, victim, port = (value if field in fields else None for field, value in sample.items())
            if self._covers(source or "", victim or "", port, signature):
                break
        else:
            fields = (*scope.fields, *sample)
        return scope._replace(fields=tuple(sorted(set(fields))))

    def _covers(self, source: str, victim: str, port: float | None, signature: Signature) -> bool:
        ends = parse(source), parse(victim)
        return any(
            rule.names(signature.class_name, signature.id) and rule.covers(*ends, port)
            for rule in self._rules
        )
