"""The open incidents: opening and joining them, giving them their flows, and closing them."""

import logging
from dataclasses import replace

import numpy as np

from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.case import Finding, Scope
from fl5g_agent.incidents.claims import NOBODY, Claims, Lines
from fl5g_agent.incidents.incident import Incident
from fl5g_agent.incidents.ledger import Ledger
from fl5g_agent.incidents.origin import Origin
from fl5g_agent.incidents.periods import Periods
from fl5g_agent.incidents.rows import CHANNEL, SOURCE, TARGET, Batch, Mask
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.traits import FUTILE, ICMP_ERROR, PROBE, REPLY
from fl5g_shared.flows.batch import Flows

MOST_OPEN = 256
MOST_ALLOWED = 128  # beside those
LINES = MOST_OPEN + MOST_ALLOWED
SCANS_NAMED = 2  # a source that scans more hosts than this gets one incident for all the rest
SAMPLE_GROWTH = 1.5  # flows are sampled each time that an incident has grown by this much
LATER_SAMPLES = 16

log = logging.getLogger(__name__)


class Docket:
    """Each incident has a line, which is its index in the arrays here, in the ledger and in the claims."""

    def __init__(self, settings: IncidentSettings) -> None:
        self._update_ms = int(settings.update_every * 1000)
        self._incidents: dict[int, Incident] = {}
        self._counts = dict.fromkeys(("opened", "closed", "overflowed", "allowed_flows"), 0)
        self._ledger = Ledger(LINES)
        self._periods = Periods(LINES, settings.quiet)
        self._scans, self._others, self._replies = Claims(), Claims(), Claims()
        self._is_scan = np.zeros(LINES + 1, np.bool_)  # the last line is NOBODY's
        self._sample_at, self._flows_at_tick = np.zeros((2, LINES))

    def open(self, origin: Origin | None = None) -> list[Incident]:
        return [each for each in self._incidents.values() if origin is None or each.origin is origin]

    def is_full(self) -> bool:
        return len(self._incidents) >= MOST_OPEN

    def sort(self, batch: Batch) -> tuple[Lines, Mask, Mask]:
        """The line of each row's incident, which rows may yet be evidence, and which belong to a scan.

        A scan's flows may, lest a scanner's flood on one port pass for more of the scan. The replies that an
        attack draws may not.
        """
        owners, replies = np.full((2, len(batch.rows)), NOBODY, np.intp)
        self._scans.assign(batch.rows, owners)
        self._others.assign(batch.rows, owners)
        self._replies.assign(batch.rows, replies)
        scanned = self._is_scan.take(owners)
        return owners, (owners == NOBODY) & (replies == NOBODY) | scanned, scanned

    def first_lapse(self, origin: Origin, owners: Lines, batch: Batch) -> tuple[int, list[Incident]]:
        stop, lines = self._periods.first_lapse(self._lines(origin), origin.entered, owners, batch)
        return stop, [self._incidents[line] for line in lines]

    def enter(self, origin: Origin, owners: Lines, batch: Batch) -> None:
        """Add a batch's flows to their incidents."""
        since, origin.entered = origin.entered, int(batch.clock[-1])
        if not (lines := self._lines(origin)):
            return
        self._periods.enter(lines, since, owners, batch)
        if not len(claimed := (owners != NOBODY).nonzero()[0]):
            return
        owners = owners[claimed]
        self._ledger.add(owners, claimed, batch.rows, batch.flows)
        for line in (self._ledger.flows > self._sample_at).nonzero()[0].tolist():
            self._sample(line, batch.flows.take(claimed[owners == line][-LATER_SAMPLES:]))

    def file(self, finding: Finding, flows: Flows, origin: Origin, now: float, allowed: bool) -> list[Alert]:
        """Open an incident for a finding, or add it to the one that it is part of."""
        finding = finding if allowed else self._widened(finding)
        alike = [each for each in self._incidents.values() if each.allowed == allowed]
        key = finding.key
        if known := next((each for each in alike if each.origin is origin and each.key == key), None):
            self._add_evidence(known, finding, flows)
            return []
        if len(alike) >= (MOST_ALLOWED if allowed else MOST_OPEN):
            self._overflow(finding, allowed)
            return []
        line = min(set(range(LINES)) - self._incidents.keys())
        incident = self._incidents[line] = Incident(finding, line, origin, allowed, now, self._update_ms)
        self._is_scan[line] = bool(finding.scope.needs & PROBE)
        self._periods.begin(line, finding.least_pace)
        self._add_evidence(incident, finding, flows)
        self._counts["opened"] += not allowed
        return [] if allowed else [incident.alert("open", self._ledger, now)]

    def updates(self, origin: Origin, now: float) -> list[Alert]:
        return [each.alert("update", self._ledger, now) for each in self.open(origin) if each.update_due()]

    def note_activity(self, now: float) -> None:
        for line in (self._ledger.flows != self._flows_at_tick).nonzero()[0].tolist():
            self._incidents[line].active = now
        self._flows_at_tick[:] = self._ledger.flows

    def close(self, incidents: list[Incident], ending: str, now: float) -> list[Alert]:
        alerts = [each.alert("close", self._ledger, now, ending) for each in incidents if not each.allowed]
        self._counts["closed"] += len(alerts)
        self._counts["allowed_flows"] += self._allowed_flows(incidents)
        for line in (each.line for each in incidents):
            del self._incidents[line]
            for claims in (self._scans, self._others, self._replies):
                claims.release(line)
            self._ledger.clear(line)
            self._flows_at_tick[line] = 0
        return alerts

    def status(self) -> dict[str, int]:
        counts = self._counts
        allowed_flows = counts["allowed_flows"] + self._allowed_flows(self.open())
        return {"open": counts["opened"] - counts["closed"], **counts, "allowed_flows": allowed_flows}

    def _lines(self, origin: Origin) -> list[int]:
        return [each.line for each in self.open(origin)]

    def _widened(self, finding: Finding) -> Finding:
        if not finding.scope.needs & PROBE:
            return finding
        scans = [each for each in self.open() if self._is_scan[each.line] and not each.allowed]
        if sum(each.source == finding.source for each in scans) < SCANS_NAMED:
            return finding
        return replace(finding, identity=(SOURCE,), scope=Scope((SOURCE, CHANNEL), PROBE | FUTILE))

    def _add_evidence(self, incident: Incident, finding: Finding, flows: Flows) -> None:
        line, evidence = incident.line, finding.evidence
        incident.shape_suffices |= finding.shape_suffices
        self._ledger.add(np.full(len(evidence), line), np.arange(len(evidence)), evidence, flows)
        self._sample(line, flows)
        self._periods.excuse(line)
        (self._scans if self._is_scan[line] else self._others).add(line, finding.scope, evidence)
        if finding.scope.needs == FUTILE and not incident.allowed:  # a flood draws errors to its victim
            self._others.add(line, Scope((TARGET,), ICMP_ERROR), evidence)
        # A scanner gets replies from all sides; a flood's victim sends them to all sides.
        hub, in_evidence = (TARGET, SOURCE) if self._is_scan[line] else (SOURCE, TARGET)
        reply = evidence.take(np.array([-1]))
        reply[hub][:] = reply[in_evidence]
        self._replies.add(line, Scope((hub,), REPLY), reply)

    def _sample(self, line: int, flows: Flows) -> None:
        self._incidents[line].sample(flows)
        self._sample_at[line] = self._ledger.flows[line] * SAMPLE_GROWTH

    def _overflow(self, finding: Finding, allowed: bool) -> None:
        if allowed:
            self._counts["allowed_flows"] += len(finding.evidence)
            return
        if not self._counts["overflowed"]:
            log.warning("%d incidents are open; until some close, more are only counted", MOST_OPEN)
        self._counts["overflowed"] += 1

    def _allowed_flows(self, incidents: list[Incident]) -> int:
        return sum(int(self._ledger.flows[each.line]) for each in incidents if each.allowed)
