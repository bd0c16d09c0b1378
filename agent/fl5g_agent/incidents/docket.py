"""The open incidents: opening and joining them, giving them their flows, and closing them."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.case import Finding, Scope
from fl5g_agent.incidents.claims import NOBODY, Claims
from fl5g_agent.incidents.incident import Incident
from fl5g_agent.incidents.ledger import Ledger
from fl5g_agent.incidents.origin import Origin
from fl5g_agent.incidents.rows import CHANNEL, SOURCE, TARGET, Rows
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.traits import FUTILE, ICMP_ERROR, PROBE, REPLY, RETRIED
from fl5g_shared.flows import Flows

MOST_OPEN = 256
MOST_ALLOWED = 128  # beside those
LINES = MOST_OPEN + MOST_ALLOWED
SCANS_NAMED = 2  # a source that scans more hosts than this gets one incident for all the rest
LONGEST_UPDATE_GAP_MS = 3_600_000
SAMPLE_GROWTH = 1.5  # flows are sampled each time that an incident has grown by this much
LATER_SAMPLES = 16

Lines = NDArray[np.intp]


class Docket:
    """An origin's clock is divided into periods of `quiet`. An incident ends with one that it sits out."""

    def __init__(self, settings: IncidentSettings) -> None:
        self._settings = settings
        self.period_ms = int(settings.quiet * 1000)
        self.incidents: dict[tuple[object, ...], Incident] = {}
        self.counts: Counter[str] = Counter()
        self._by_line: dict[int, Incident] = {}
        self._ledger = Ledger(LINES)
        self._scans, self._others, self._replies = Claims(), Claims(), Claims()
        self.is_scan = np.zeros(LINES + 1, np.bool_)  # the last line is NOBODY's
        self._is_allowed = np.zeros(LINES, np.bool_)
        self._activity, self._least_activity, self._sample_at, self._flows_at_tick = np.zeros((4, LINES))

    def of(self, origin: Origin) -> list[Incident]:
        return [each for each in self.incidents.values() if each.origin is origin]

    def is_full(self) -> bool:
        return len(self.incidents) >= MOST_OPEN

    def owners(self, rows: Rows) -> tuple[Lines, NDArray[np.bool_]]:
        """The line of each row's incident, and which rows are replies that an attack has drawn."""
        owners, replies = np.full((2, len(rows)), NOBODY, np.intp)
        self._scans.assign(rows, owners)
        self._others.assign(rows, owners)
        self._replies.assign(rows, replies)
        return owners, replies != NOBODY

    def first_lapse(
        self, origin: Origin, owners: Lines, rows: Rows, flows: Flows, clock: NDArray[np.int64]
    ) -> tuple[int, list[Incident]]:
        """The first row before which some incidents end, and those; or the number of rows and none."""
        last_period = int(clock[-1]) // self.period_ms
        if last_period == origin.period or not (mine := self.of(origin)):
            return len(rows), []
        lines = [each.line for each in mine]
        periods = clock // self.period_ms - origin.period
        claimed = (owners != NOBODY).nonzero()[0]
        position = np.full(LINES, len(mine))
        position[lines] = range(len(mine))
        activity = np.zeros((last_period - origin.period + 1, len(mine) + 1))
        np.add.at(activity, (periods[claimed], position[owners[claimed]]), _activity(rows, flows, claimed))
        activity[0, :-1] += self._activity[lines]
        lapsed = activity[:-1, :-1] < self._least_activity[lines]
        if not lapsed.any():
            return len(rows), []
        period = lapsed.any(axis=1).argmax()
        return int(periods.searchsorted(period, "right")), [
            mine[each] for each in lapsed[period].nonzero()[0]
        ]

    def enter(
        self, origin: Origin, owners: Lines, rows: Rows, flows: Flows, clock: NDArray[np.int64]
    ) -> None:
        """Add a batch's flows to their incidents."""
        period = int(clock[-1]) // self.period_ms
        if period != origin.period:
            origin.period = period
            self._activity[[each.line for each in self.of(origin)]] = 0
        claimed = (owners != NOBODY).nonzero()[0]
        if not len(claimed):
            return
        owners = owners[claimed]
        self._ledger.add(owners, claimed, rows, flows)
        current = claimed.searchsorted(clock.searchsorted(period * self.period_ms))
        self._activity += np.bincount(owners[current:], _activity(rows, flows, claimed[current:]), LINES)
        for line in (self._ledger.flows > self._sample_at).nonzero()[0].tolist():
            self._by_line[line].sample(flows.take(claimed[owners == line][-LATER_SAMPLES:]))
            self._sample_at[line] = self._ledger.flows[line] * SAMPLE_GROWTH

    def file(
        self, finding: Finding, flows: Flows, origin: Origin, clock: int, now: float, allowed: bool
    ) -> list[Alert]:
        """Open an incident for a finding, or add it to the one that it is part of."""
        evidence, kind = finding.evidence, finding.attack.value.kind
        identity, scope, source = finding.identity, finding.scope, int(evidence[SOURCE][-1])
        if (
            kind == "scan"
            and SOURCE in scope.fields
            and not allowed
            and self._scans_by(source) >= SCANS_NAMED
        ):
            identity, scope = (SOURCE,), Scope((SOURCE, CHANNEL), PROBE | FUTILE)
        key = (origin.name, kind, allowed, identity, int(evidence.key(identity)[-1]))
        opening = key not in self.incidents
        if opening:
            alike = sum(each.allowed == allowed for each in self.incidents.values())
            if alike >= (MOST_ALLOWED if allowed else MOST_OPEN):
                self.counts["allowed_flows" if allowed else "overflowed"] += len(evidence) if allowed else 1
                return []
            line = min(set(range(LINES)) - self._by_line.keys())
            gap = int(self._settings.update_every * 1000)
            self.incidents[key] = self._by_line[line] = Incident(
                key, line, origin, finding.attack, finding.reason, finding.shape_suffices, allowed,
                identity == (SOURCE,), source, now, clock + gap, gap,
            )  # fmt: skip
            self.is_scan[line], self._is_allowed[line] = kind == "scan" and bool(scope.needs & PROBE), allowed
            self._least_activity[line] = max(finding.least_pace * self._settings.quiet, 1)
            self.counts["allowed" if allowed else "opened"] += 1
        incident = self.incidents[key]
        self._add_evidence(incident, finding, scope, flows)
        return [incident.alert("open", self._ledger, now)] if opening and not allowed else []

    def _add_evidence(self, incident: Incident, finding: Finding, scope: Scope, flows: Flows) -> None:
        line, evidence = incident.line, finding.evidence
        incident.shape_suffices |= finding.shape_suffices
        incident.sample(flows)
        self._ledger.add(np.full(len(evidence), line), np.arange(len(evidence)), evidence, flows)
        self._sample_at[line] = self._ledger.flows[line] * SAMPLE_GROWTH
        self._activity[line] = np.inf
        (self._scans if self.is_scan[line] else self._others).add(line, scope, evidence)
        if scope.needs == FUTILE and not incident.allowed:  # a flood in the victim's name draws errors to it
            self._others.add(line, Scope((TARGET,), ICMP_ERROR), evidence)
        # A scanner gets replies from all sides; a flood's victim sends them to all sides.
        sender, receiver = (TARGET, SOURCE) if self.is_scan[line] else (SOURCE, TARGET)
        reverse = evidence.take(np.array([-1]))
        reverse[sender][:] = reverse[receiver]
        self._replies.add(line, Scope((sender,), REPLY), reverse)

    def _scans_by(self, source: int) -> int:
        scans = (each for each in self.incidents.values() if self.is_scan[each.line] and not each.allowed)
        return sum(each.source == source for each in scans)

    def updates(self, origin: Origin, now: float) -> list[Alert]:
        """Updates that are due. The gap between them doubles, up to an hour."""
        alerts = []
        for incident in self.incidents.values():
            if incident.update_at <= origin.clock and incident.origin is origin and not incident.allowed:
                incident.update_gap = max(
                    incident.update_gap, min(2 * incident.update_gap, LONGEST_UPDATE_GAP_MS)
                )
                incident.update_at = origin.clock + incident.update_gap
                alerts.append(incident.alert("update", self._ledger, now))
        return alerts

    def note_activity(self, now: float) -> None:
        for line in (self._ledger.flows != self._flows_at_tick).nonzero()[0].tolist():
            self._by_line[line].active = now
        self._flows_at_tick[:] = self._ledger.flows

    def close(self, incident: Incident, ending: str, now: float) -> list[Alert]:
        line = incident.line
        alerts = [] if incident.allowed else [incident.alert("close", self._ledger, now, ending)]
        self.counts["allowed_flows" if incident.allowed else "closed"] += (
            int(self._ledger.flows[line]) if incident.allowed else 1
        )
        del self.incidents[incident.key], self._by_line[line]
        for claims in (self._scans, self._others, self._replies):
            claims.release(line)
        self._ledger.clear(line)
        self._flows_at_tick[line] = 0
        return alerts

    def status(self) -> dict[str, int]:
        reported = [each for each in self.incidents.values() if not each.allowed]
        counts = {name: self.counts[name] for name in ("opened", "closed", "overflowed", "allowed")}
        allowed_flows = self.counts["allowed_flows"] + int(self._ledger.flows[self._is_allowed].sum())
        return {"open": len(reported), **counts, "allowed_flows": allowed_flows}


def _activity(rows: Rows, flows: Flows, chosen: NDArray[np.intp]) -> NDArray[np.float64]:
    """A flood may be one flow of many packets, so futile flows count by packets. Real clients do not count."""
    packets = np.where(rows.have(FUTILE)[chosen], flows["SrcPkts"][chosen], 1)
    return packets * rows.have(0, RETRIED)[chosen]
