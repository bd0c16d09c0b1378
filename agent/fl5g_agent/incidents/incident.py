"""One open incident, and the alerts that tell of it."""

import uuid
from collections import Counter

import numpy as np

from fl5g_agent.incidents import addresses
from fl5g_agent.incidents.alert import Alert, Basis, Phase, Totals
from fl5g_agent.incidents.case import Finding, counted
from fl5g_agent.incidents.ledger import Ledger
from fl5g_agent.incidents.origin import Origin
from fl5g_agent.incidents.rows import TARGET, commonest
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto

MOST_SAMPLES = 256
FIRST_SAMPLES = 64
TOP_SOURCES = 5
LONGEST_UPDATE_MS = 3_600_000
SHARED = 0.9  # of the samples, for a port or protocol to be named
_PROTO_NAMES = {Proto.TCP: "TCP", Proto.UDP: "UDP", Proto.ICMP: "ICMP", Proto.ICMP6: "IPv6-ICMP"}


class Incident:
    def __init__(
        self, finding: Finding, line: int, origin: Origin, allowed: bool, now: float, update_ms: int
    ) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.key, self.source = finding.key, finding.source
        self.attack, self.reason, self.shape_suffices = finding.attack, finding.reason, finding.shape_suffices
        self.many_hosts = TARGET not in finding.identity
        self.line, self.origin = line, origin
        self.allowed = allowed  # its flows are counted and nothing is reported
        self.active = now
        self.samples, self.victim = Flows.of(0), ""
        self._update_ms, self._update_at = update_ms, origin.entered + update_ms

    def update_due(self) -> bool:
        """True once for each update. The gap between them doubles, up to an hour."""
        if self.allowed or self.origin.entered < self._update_at:
            return False
        self._update_ms = max(self._update_ms, min(2 * self._update_ms, LONGEST_UPDATE_MS))
        self._update_at = self.origin.entered + self._update_ms
        return True

    def sample(self, flows: Flows) -> None:
        """Keep some more of its flows, thinning out those kept so far when there are too many."""
        self.victim = self.victim or flows.dst[0].as_py()
        samples = Flows.concat([self.samples, _spread(flows, FIRST_SAMPLES)])
        self.samples = _spread(samples, MOST_SAMPLES * 3 // 4) if len(samples) > MOST_SAMPLES else samples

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


def _spread(flows: Flows, most: int) -> Flows:
    """A copy of at most so many flows, evenly spaced."""
    return flows.take(np.linspace(0, len(flows) - 1, min(most, len(flows))).astype(np.intp))
