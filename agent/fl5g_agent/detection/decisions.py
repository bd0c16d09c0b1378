"""What the host model decides: incidents that no rule opens, and learnable rules' matches to suppress."""

import functools
import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.flags import channel_keys
from fl5g_agent.detection.incident import Origin
from fl5g_agent.detection.records import Records
from fl5g_agent.detection.table import key_of, spread
from fl5g_agent.detection.windows import SCOPES, WINDOW_SECONDS
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model import host
from fl5g_shared.model.host import HARMLESS, HOST_FEATURES, HostModel, attack_probability
from fl5g_shared.rules.attacks import Attack, Kind
from fl5g_shared.rules.counters import Counter, Quantity
from fl5g_shared.rules.language import HOST_MODEL, Branch, Rule, attacks_of
from fl5g_shared.training.teaching import built_in

# A rule names an attack more exactly, so it has this long to match first, in flow time and by the wall clock.
RULES_FIRST = (12, 1)
# A suppressed scan is reported after all, unless its source comes round to the same hosts within this time.
SCAN_PROBATION = (600, 600)
REVISITED, DOMINANT = 0.3, 0.7  # shares of a window's flows
HARMLESS_SECONDS = 2 * WINDOW_SECONDS
MOST_WAITING, MOST_HARMLESS, MOST_LISTED = 4096, 16_384, 100
INPUTS_NAMED = 3
LEAST_FLOWS = 40  # an incident of the model's is over at a tenth of this in a window

_REVISITS = HOST_FEATURES.index("revisits")


@dataclass
class Match:
    branch: Branch
    value: float
    flow: Records  # the one that made it
    origin: Origin
    due: tuple[float, float] = (0, 0)  # if it has to wait: by the origin's clock, and by the wall's
    salt: int = field(init=False)  # of its flow's keys: the origin may start afresh while it waits

    def __post_init__(self) -> None:
        self.salt = self.origin.salt


class Decisions:
    def __init__(self) -> None:
        self.model: HostModel | None = None
        self.waiting: dict[Hashable, Match] = {}  # by `_lasting_key`
        self.suppressed = 0
        self.listed: OrderedDict[tuple[str, str, str], dict[str, Any]] = OrderedDict()
        self._harmless: OrderedDict[int, tuple[float, bool]] = (
            OrderedDict()
        )  # until when, and whether revisited

    def judge(self, windows: Records) -> list[tuple[np.void, Any]]:
        """The windows that it has an opinion of, each with its probabilities."""
        if self.model is None or not len(windows):
            return []
        found = self.model.graph.probabilities(np.ascontiguousarray(windows["window"]["x"]))
        sure = (attack_probability(found) >= host.THRESHOLD) | (found[:, HARMLESS] >= host.HARMLESS_THRESHOLD)
        return [(windows[at], found[at]) for at in np.flatnonzero(sure)]

    def note(self, window: np.void, probabilities: Any, flow: Records, origin: Origin, now: float) -> None:
        key, x, clock = int(window["key"]), window["window"]["x"], float(flow["clock"][0])
        scope, (_, revisited) = int(window["scope"]), self._harmless.pop(key, (0, False))
        if probabilities[HARMLESS] >= host.HARMLESS_THRESHOLD:
            self._harmless[key] = clock + HARMLESS_SECONDS, revisited or x[_REVISITS] >= REVISITED
            _trim(self._harmless, MOST_HARMLESS)
            if self._harmless[key][1] and self.waiting:
                lasting = _lasting_key(flow[0], scope, origin)
                if lasting in self.waiting and not self.waiting[lasting].branch.by_model:
                    del self.waiting[lasting]
        elif (
            not flow["flags"][0] & r.CLAIMED
            and len(self.waiting) < MOST_WAITING
            and _lasting_key(flow[0], scope, origin) not in self.waiting
        ):
            branch = self._branch(scope, x, probabilities, int(flow["flags"][0]))
            due = clock + RULES_FIRST[0], now + RULES_FIRST[1]
            self._wait(scope, Match(branch, 0, flow.copy(), origin, due))

    def suppresses(self, match: Match, now: float) -> bool:
        if match.branch.rule.firm or not self._harmless:
            return False
        clock, scan = float(match.flow["clock"][0]), match.branch.rule.kind == "scan"
        keys = {scope: spread(np.uint64(key_of(match.flow[0], scope))) for scope in SCOPES}
        noted = {scope: self._harmless[key] for scope, key in keys.items() if key in self._harmless}
        harmless = {scope: revisited for scope, (until, revisited) in noted.items() if until >= clock}
        if not harmless:
            return False
        if scan and not any(harmless.values()):
            if len(self.waiting) >= MOST_WAITING:
                return False
            match.flow, match.due = match.flow.copy(), (clock + SCAN_PROBATION[0], now + SCAN_PROBATION[1])
            self._wait(next(iter(harmless)), match)
        self.suppressed += 1
        source, victim = (str(r.hosts(match.flow, end)[0] or "") for end in (False, True))
        about = match.branch.rule.name, source, victim if match.branch.counter.scope >> r.VICTIM & 1 else ""
        earlier = self.listed.pop(about, {"matches": 0})["matches"]
        self.listed[about] = dict(
            zip(("rule", "source", "victim"), about, strict=True), last=now, matches=earlier + 1
        )
        _trim(self.listed, MOST_LISTED)
        return True

    def due(self, origin: Origin | None, clock: float, now: float) -> list[Match]:
        """Take the matches that have waited long enough by this origin's clock, or by the wall's."""
        keys = [
            key
            for key, each in self.waiting.items()
            if (each.origin is origin and clock >= each.due[0]) or now >= each.due[1]
        ]
        taken = [self.waiting.pop(key) for key in keys]
        if origin:
            dues = (each.due[0] for each in self.waiting.values() if each.origin is origin)
            origin.waiting_until = min(dues, default=math.inf)
        return taken

    def _wait(self, scope: int, match: Match) -> None:
        self.waiting.setdefault(_lasting_key(match.flow[0], scope, match.origin), match)
        match.origin.waiting_until = min(match.origin.waiting_until, match.due[0])

    def _branch(self, scope: int, x: Any, probabilities: Any, flags: int) -> Branch:
        """The model's finding, in the form of a rule's."""
        assert self.model is not None
        own = self.model.parameters.classes
        codes = [*range(1, len(CLASSES)), *range(host.FIRST_OWN, host.FIRST_OWN + len(own))]
        code = max(codes, key=probabilities.__getitem__)
        name = CLASSES[code] if code < HARMLESS else own[code - host.FIRST_OWN].name
        kind: Kind = Attack.of_class(name).value.kind if code < HARMLESS else own[code - host.FIRST_OWN].kind
        candidates = ("probe",) if kind == "scan" else ("failed", "served", "held")
        needs = flags & sum(
            getattr(r, each.upper()) for each in candidates if x[HOST_FEATURES.index(each)] >= DOMINANT
        )
        counter = Counter("window", scope, Quantity("", needs), WINDOW_SECONDS)
        sure = attack_probability(probabilities[None])[0]
        about = f"The host model is {sure:.0%} sure of an attack like {name}, chiefly for {self._weighed(x)}."
        rule = Rule(HOST_MODEL, "", kind, about, name)
        by_flows = needs & (r.PROBE | r.FAILED) or code > HARMLESS
        attacks = attacks_of(Rule(HOST_MODEL, "", kind), counter) if by_flows else (Attack.of_class(name),)
        return Branch(rule, counter, LEAST_FLOWS, (), attacks)

    def _weighed(self, x: Any) -> str:
        """The inputs that matter most: with an ordinary value for one, the model would be least sure."""
        assert self.model is not None
        trials = self.model.graph.probabilities(np.where(np.eye(len(x), dtype=bool), _usual(), x))
        order = np.argsort(-trials[:, BENIGN] - trials[:, HARMLESS], kind="stable")[:INPUTS_NAMED]
        return ", ".join(f"{HOST_FEATURES[at]} {_shown(HOST_FEATURES[at], x[at])}" for at in order)


def _lasting_key(flow: np.void, scope: int, origin: Origin) -> Hashable:
    """Names the flow's window. Unlike its own key, this stays the same when the origin starts afresh."""
    channel = channel_keys(origin.salt).index(int(flow["keys"][r.CHANNEL]))
    return origin.number, channel, key_of(flow, scope & ~(1 << r.CHANNEL))


@functools.cache
def _usual() -> Any:
    return np.median(built_in().x[built_in().y == BENIGN][::16], axis=0)


def _shown(name: str, value: float) -> str:
    if name in host.SHARES:
        return f"{value:.0%}"
    if name in host.SPREADS:
        return f"{value:.2f}"
    amount = 2 ** (value * host.LOG_UNIT) - 1
    return f"{amount / 10:,.1f} flows/s" if name == "rate" else f"{amount:,.{0 if amount > 10 else 1}f}"


def _trim(entries: OrderedDict[Any, Any], most: int) -> None:
    if len(entries) > most:
        entries.popitem(last=False)
