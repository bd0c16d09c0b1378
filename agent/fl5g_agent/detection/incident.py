"""One open incident, and the alerts that tell of it."""

import math
import uuid
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.addresses import Address, common_network
from fl5g_agent.detection.clock import CLOCK
from fl5g_agent.detection.networks import direction
from fl5g_agent.detection.records import Records
from fl5g_agent.detection.senders import main_senders
from fl5g_agent.detection.table import RECORD_SECONDS, SAMPLES, Tables
from fl5g_agent.detection.tunnels import Tunnels
from fl5g_agent.incidents.alert import Alert, Basis, Phase, Rates, Totals
from fl5g_shared.flows.schema import CLASSES, Proto
from fl5g_shared.rules.attacks import Attack
from fl5g_shared.rules.language import Branch

TOP_SOURCES, VICTIMS_NAMED = 5, 20
LONGEST_UPDATE_GAP = 3600
SHORTEST_SPAN = 0.1  # seconds over which a rate is taken
SHARED = 0.9  # of the samples, for a port to be named
_PROTO_NAMES = {Proto.TCP: "TCP", Proto.UDP: "UDP", Proto.ICMP: "ICMP", Proto.ICMP6: "IPv6-ICMP"}


@dataclass(eq=False)
class Origin:
    name: str
    number: int
    salt: int  # that of its early reports is one more
    clock: Records = field(default_factory=lambda: np.zeros(1, CLOCK))
    heard: float = 0  # wall-clock seconds
    model_version: int = 0
    described: bool = False  # the operator has been told which rules cannot work on its flows
    deadline: float = math.inf  # by its clock, when a claim may have gone quiet
    waiting_until: float = math.inf  # and when a match that is waiting may be due

    @property
    def now(self) -> float:
        return float(self.clock["now"][0])


@dataclass(eq=False)
class Incident:
    identity: Hashable
    origin: Origin
    branch: Branch
    attack: Attack
    line: int  # in the table of totals; the next is for early reports, which the real records overtake
    victim: Address | None
    reason: str
    many_hosts: bool
    update_gap: float
    update_at: float  # by the origin's clock
    active: float  # wall-clock seconds
    alive: float = 0  # the origin's clock when it was last seen to be active
    groups: tuple[Hashable, ...] = ()  # what it counts towards when a storm is folded
    keys: list[int] = field(default_factory=list)  # of the flow that opened it
    untold: list[Address] = field(default_factory=list)  # victims that have joined since the last alert
    told_at: float = -math.inf
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def records(self, tables: Tables) -> tuple[np.void, Records]:
        """Its totals and samples."""
        line = self.line + int(np.argmax(tables.lines["totals"][self.line : self.line + 2, 2]))
        return tables.lines[line], tables.samples[line, : min(int(tables.lines[line]["totals"][0]), SAMPLES)]

    def alert(self, phase: Phase, tables: Tables, tunnels: Tunnels, now: float, ending: str = "") -> Alert:
        line, samples = self.records(tables)
        samples = samples[np.argsort(samples["time"], kind="stable")]
        totals, anonymous = Totals(*map(int, line["totals"])), not samples["ends"][0, 2:].any()
        senders = Counter(filter(None, r.hosts(samples, victims=False)))
        victims = list(filter(None, r.hosts(samples, victims=True))) if self.many_hosts else []
        proto, share = commonest(samples["codes"][:, 0])
        proto_name = _PROTO_NAMES.get(Proto(proto), "") if share > 0.5 else ""
        port, share = commonest(np.nan_to_num(samples["numbers"][:, r.DPORT], nan=-1).clip(-1, 1 << 16))
        basis: Basis = "both" if self.branch.by_verdicts or 2 * totals.flagged >= totals.flows else "shape"
        verdicts = (
            "" if anonymous else f" The model flagged {totals.flagged / totals.flows:.0%} of the flows."
        )
        if not totals.flagged and not samples["judged"].any():
            verdicts = " The model gave these flows no verdict."
        sent_through, forged = tunnels.senders(samples)
        to_victim = (
            np.array([host == self.victim for host in victims]) if len(victims) == len(samples) else ...
        )
        uplink = samples["flags"] & r.UPLINK != 0
        hosts = zip(r.hosts(samples, victims=False), uplink, strict=True)
        main = main_senders(samples, [None if tunnelled else host for host, tunnelled in hosts])
        main_sessions = main_senders(samples, [serial or None for serial in samples["session"].tolist()])
        return Alert(
            incident_id=self.id,
            phase=phase,
            attack=self.attack,
            own_class=own
            if self.branch.by_model and (own := self.branch.rule.class_name) not in CLASSES
            else "",
            rule=self.branch.rule.name,
            technique=self.branch.rule.technique or self.attack.value.technique,
            basis="verdicts" if anonymous else basis,
            shape_suffices=not self.branch.by_verdicts,
            reason=self.reason + verdicts if phase == "open" else self._progress(totals, ending, verdicts),
            origin=self.origin.name,
            model_version=self.origin.model_version,
            raised=now,
            first=float(line["first"]) if math.isfinite(line["first"]) else None,
            last=float(line["last"]) if math.isfinite(line["last"]) else None,
            victim=str(self.victim or ""),
            network=common_network([*victims, *self.untold, self.victim]) if victims and self.victim else "",
            port=port if proto_name in ("TCP", "UDP") and share >= SHARED and 0 <= port < 1 << 16 else None,
            proto=proto_name,
            top_sources=tuple(str(host) for host, _ in senders.most_common(TOP_SOURCES)),
            sources=0
            if anonymous
            else max(_distinct(line["registers"]), len(set(samples["keys"][:, r.SOURCE]))),
            totals=totals,
            rates=None if anonymous else _rates(line, ended=phase == "close"),
            main_sources=tuple(map(str, main)),
            main_tunnels=tunnels.senders(samples[np.isin(samples["session"], list(main_sessions))])[0],
            proven_sources=tuple(str(host) for host, proven in main.items() if proven),
            samples=r.to_flows(samples),
            tunnels=sent_through,
            victim_tunnel=tunnels.receiver(samples[to_victim]),
            forged=forged,
            direction=direction(samples),
        )

    def _progress(self, totals: Totals, ending: str, verdicts: str) -> str:
        named, more = ", ".join(map(str, self.untold[:VICTIMS_NAMED])), len(self.untold) - VICTIMS_NAMED
        joined = f" New victims: {named}{f' and {more:,} more' if more > 0 else ''}." if named else ""
        return (
            f"{ending or 'Still going on'}, after {counted(totals.flows, 'flow')} with "
            f"{counted(totals.packets_sent, 'packet')} and {counted(totals.bytes_sent, 'byte')} sent."
            f"{joined}{verdicts} When it opened: {self.reason}"
        )


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def commonest(values: Records) -> tuple[int, float]:
    """A value, and its share."""
    ((value, count),) = Counter(values.tolist()).most_common(1)
    return int(value), count / len(values)


def _rates(line: np.void, ended: bool) -> Rates | None:
    """The newest interval may still be filling, so the higher of the last two is the current one."""
    if not math.isfinite(span := line["last"] - line["first"]):
        return None
    rates, mean = line["rates"], line["totals"][[2, 4]] / max(span, SHORTEST_SPAN)
    latest = rates[:2][rates[:2, 0] >= rates[:2, 0].max() - 1, 1:].max(axis=0)
    current = mean if span < 2 * RECORD_SECONDS else latest
    peak = np.max([mean, *rates[:, 1:]], axis=0)
    return Rates(*(float(rate) for each in (current * (not ended), peak) for rate in each * (1, 8)))


def _distinct(registers: Records) -> int:
    """HyperLogLog's estimate."""
    size, empty = len(registers), np.count_nonzero(registers == 0)
    estimate = 0.7213 * size**2 / np.exp2(-registers.astype(float)).sum()
    return round(size * math.log(size / empty) if empty and estimate < 2.5 * size else estimate)
