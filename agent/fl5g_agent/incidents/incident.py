"""One open incident, and the alerts that tell of it."""

import uuid
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fl5g_agent.incidents import addresses
from fl5g_agent.incidents.alert import Alert, Attack, Basis, Phase, Totals
from fl5g_agent.incidents.case import counted
from fl5g_agent.incidents.ledger import Ledger
from fl5g_agent.incidents.origin import Origin
from fl5g_agent.incidents.rows import commonest
from fl5g_shared.flows import Flows
from fl5g_shared.vocabulary import Proto

MOST_SAMPLES = 256
FIRST_SAMPLES = 64
TOP_SOURCES = 5
SHARED = 0.9  # of the samples, for a port or protocol to be named
_PROTO_NAMES = {Proto.TCP: "TCP", Proto.UDP: "UDP", Proto.ICMP: "ICMP", Proto.ICMP6: "IPv6-ICMP"}


@dataclass(eq=False)
class Incident:
    key: tuple[object, ...]
    line: int  # in the ledger
    origin: Origin
    attack: Attack
    reason: str
    shape_suffices: bool
    allowed: bool  # its flows are counted and nothing is reported
    many_hosts: bool
    source: int  # the hash of its first source
    active: float  # wall-clock seconds
    update_at: int  # on the origin's clock
    update_gap: int
    samples: Flows = field(default_factory=lambda: Flows.of(0))
    victim: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def sample(self, flows: Flows) -> None:
        """Keep some more of its flows, thinning out those kept so far when there are too many."""
        self.victim = self.victim or flows.dst[0].as_py()
        samples = Flows.concat([self.samples, spread(flows, FIRST_SAMPLES)])
        self.samples = spread(samples, MOST_SAMPLES * 3 // 4) if len(samples) > MOST_SAMPLES else samples

    def alert(self, phase: Phase, ledger: Ledger, now: float, ending: str = "") -> Alert:
        totals, (first, last) = ledger.totals(self.line), ledger.times(self.line)
        senders = Counter(self.samples.src.to_pylist())
        top_sources = tuple(name for name, _ in senders.most_common(TOP_SOURCES) if addresses.parse(name))
        sources = max(ledger.sources(self.line), len(senders)) if self.victim else 0
        return Alert(
            incident_id=self.id,
            phase=phase,
            attack=self.attack,
            basis=self._basis(totals),
            shape_suffices=self.shape_suffices,
            reason=self._explain(phase, totals, ending),
            origin=self.origin.name,
            model_version=self.origin.model_version,
            raised=now,
            first=first,
            last=last,
            victim=self.victim if addresses.parse(self.victim) else "",
            network=addresses.common_network(self.samples.dst.to_pylist()) if self.many_hosts else "",
            port=self._port(),
            proto=self._proto(),
            top_sources=top_sources,
            sources=sources,
            totals=totals,
            samples=self.samples,
        )

    def _basis(self, totals: Totals) -> Basis:
        if not self.victim:
            return "verdicts"
        return "both" if not self.shape_suffices or 2 * totals.flagged >= totals.flows else "shape"

    def _explain(self, phase: Phase, totals: Totals, ending: str) -> str:
        verdicts = (
            f" The model flagged {totals.flagged / totals.flows:.0%} of the flows." if self.victim else ""
        )
        if phase == "open":
            return self.reason + verdicts
        return (
            f"{ending or 'Still going on'}, after {counted(totals.flows, 'flow')} with "
            f"{counted(totals.packets_sent, 'packet')} and {counted(totals.bytes_sent, 'byte')} sent."
            f"{verdicts} When it opened: {self.reason}"
        )

    def _port(self) -> int | None:
        if self._proto() not in ("TCP", "UDP"):
            return None
        ports = self.samples["Dport"]
        port, share = commonest(np.where((ports >= 0) & (ports < 1 << 16), ports, -1))
        return port if share >= SHARED and port >= 0 else None

    def _proto(self) -> str:
        proto, share = commonest(self.samples.proto)
        return _PROTO_NAMES.get(Proto(proto), "") if share > 0.5 else ""


def spread(flows: Flows, most: int) -> Flows:
    """A copy of at most so many flows, evenly spaced."""
    return flows.take(np.linspace(0, len(flows) - 1, min(most, len(flows))).astype(np.intp))
