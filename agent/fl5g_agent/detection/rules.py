"""The detection rules as the arrays that the loop over flows works from."""

import hashlib
from collections.abc import Sequence

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection import table
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_shared.rules.attacks import PORT_SCANS, Attack
from fl5g_shared.rules.counters import Counter
from fl5g_shared.rules.language import MOST_TERMS
from fl5g_shared.rules.layers import Layer, LayeredRules, file_layer


class RuleSet(LayeredRules):
    def __init__(
        self, settings: IncidentSettings, only: str | None = None, central: Sequence[Layer] = ()
    ) -> None:
        """The shipped rules, changed by the central ones and then the station's own. Raises ConfigError."""
        self.own = [file_layer(settings.rules)] if settings.rules else []
        if central and self.own:
            LayeredRules(self.own, settings)  # the agent must be able to start without the central ones
        super().__init__([*central, *self.own], settings, only)
        numbers = {counted: number for number, counted in enumerate(self.counted)}
        triggers = [numbers[each.counter.name, each.attacks] for each in self.branches]
        by_name = {name: number for (name, _), number in reversed(numbers.items())}
        branches = []
        checks: list[tuple[list[int], list[float], float]] = []
        for branch, trigger in zip(self.branches, triggers, strict=True):
            early = branch.rule.firm and bool(branch.counter.quantity.needs & (r.FAILED | r.REFLECTED))
            branches.append((trigger, branch.limit, len(checks), len(checks) + len(branch.checks), early))
            for _, terms in branch.checks:
                names = [name for name in terms if name]
                padding = [0] * (MOST_TERMS - len(names))
                factors = [terms[name] for name in names]
                checks.append(([by_name[name] for name in names] + padding, factors + padding, terms[""]))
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


def _counter_row(name: str, attacks: tuple[Attack, ...]) -> tuple[float, ...]:
    counter, bits = Counter.named(name), sum(attack.value.bit for attack in attacks)
    _, needs, _, measure, distinct = counter.quantity
    seed = int.from_bytes(hashlib.sha256(f"{name} {bits}".encode()).digest()[:8])  # so a reload keeps counts
    rate, (fixed, auto) = table.bucket_rate(measure, counter.seconds), (0, bits) if attacks[1:] else (bits, 0)
    port_scan = bool(needs & r.PROBE and counter.scope == r.SCOPES["pair"] and attacks == PORT_SCANS)
    flows = counter.scope, needs, counter.lacks, measure, counter.seconds
    return *flows, seed, distinct, rate, fixed, auto, port_scan, np.inf, 0, 0, 0
