"""Flows and verdicts in, alerts out.

Each flow either belongs to an open incident or joins the recent flows. Tripwires count the recent flows, and
where one trips a rule looks back over them. Nothing here reads a clock or depends on where a batch ends.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.allow import Rule
from fl5g_agent.incidents.allowing import Allowance
from fl5g_agent.incidents.case import Case, Finding
from fl5g_agent.incidents.claims import NOBODY
from fl5g_agent.incidents.docket import Docket
from fl5g_agent.incidents.incident import Incident
from fl5g_agent.incidents.origin import Origin
from fl5g_agent.incidents.recent import Recent
from fl5g_agent.incidents.rows import TIME, TRAITS, Rows
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.traits import SCANNED, SPENT
from fl5g_agent.incidents.tripwires import Tripwires
from fl5g_agent.incidents.watches import Watch, watches
from fl5g_shared.flows import Flows
from fl5g_shared.model import Verdicts

LARGEST_BATCH = 16_384
BATCH_AFTER_CUT = 2048
MOST_ORIGINS = 1024
STALLED_PERIODS = (
    10  # of wall-clock time without a flow, after which an incident ends whatever flow time says
)


class IncidentStage:
    def __init__(self, settings: IncidentSettings) -> None:
        self._settings = settings
        self._watches = watches(settings)
        self._tripwires = Tripwires(self._watches)
        self._recent = Recent(settings.lookback, LARGEST_BATCH)
        self._docket = Docket(settings)
        self._allowance = Allowance()
        self._origins: dict[str, Origin] = {}

    def allow(self, rules: Sequence[Rule]) -> None:
        """Replace the allow rules. They apply from the next call, to open incidents too."""
        self._allowance.replace(rules)

    def observe(
        self, flows: Flows, verdicts: Verdicts, origin: str, model_version: int, now: float
    ) -> list[Alert]:
        alerts = self._apply_rules(now)
        if origin not in self._origins and len(self._origins) >= MOST_ORIGINS:
            oldest = self._origins.pop(next(iter(self._origins)))
            alerts += self._close(self._docket.of(oldest), "The input went quiet", now)
        sender = self._origins[origin] = self._origins.pop(origin, None) or Origin(origin)
        sender.heard, sender.model_version = now, model_version
        for start in range(0, len(flows), LARGEST_BATCH):
            part = slice(start, start + LARGEST_BATCH)
            batch = flows if len(flows) <= LARGEST_BATCH else flows.take(part)
            alerts += self._observe(sender, batch, verdicts.classes[part], now)
        return alerts + self._docket.updates(sender, now)

    def tick(self, now: float) -> list[Alert]:
        """Close what flow time cannot: call this about once a second."""
        alerts = self._apply_rules(now)
        idle = [each for each in self._open() if now - each.origin.heard >= self._settings.idle]
        alerts += self._close(idle, "The input went quiet", now)
        self._docket.note_activity(now)
        patience = STALLED_PERIODS * self._settings.quiet
        return alerts + self._close(
            [each for each in self._open() if now - each.active >= patience], "Over", now
        )

    def close_all(self, now: float) -> list[Alert]:
        return self._close(self._open(), "The input ended", now)

    def status(self) -> dict[str, Any]:
        return {**self._docket.status(), "allow_rules": len(self._allowance)}

    def _observe(self, origin: Origin, flows: Flows, verdicts: NDArray[np.int8], now: float) -> list[Alert]:
        rows = Rows.of(flows, verdicts, origin.salt, origin.rows)
        clock = origin.advance(rows[TIME])
        alerts: list[Alert] = []
        start, size = 0, len(rows)
        while start < len(rows):
            part = slice(start, start + size)
            batch = flows if size == len(rows) and not start else flows.take(part)
            done = self._until_change(origin, rows.take(part), batch, clock[part], now, alerts)
            start, size = start + done, 2 * size if done == size else BATCH_AFTER_CUT
        return alerts

    def _until_change(
        self,
        origin: Origin,
        rows: Rows,
        flows: Flows,
        clock: NDArray[np.int64],
        now: float,
        alerts: list[Alert],
    ) -> int:
        """Take in rows until an incident opens, grows or ends, which changes what later rows belong to."""
        owners, drawn = self._docket.owners(rows)
        stop, lapsed = self._docket.first_lapse(origin, owners, rows, flows, clock)
        # A scan's flows stay in view, lest a scanner's flood on one port pass for more of the scan.
        scanned = self._docket.is_scan.take(owners)
        loose = (((owners == NOBODY) & ~drawn | scanned) & (rows[TRAITS] != 0))[:stop].nonzero()[0]
        found = self._search(rows, flows, loose, scanned)
        if found:
            stop, lapsed = found[0] + 1, []
        if stop:
            self._docket.enter(origin, owners[:stop], rows.take(slice(stop)), flows, clock[:stop])
        if found:
            alerts += self._file(*found[1:], origin, int(clock[stop - 1]), now)
        alerts += self._close(lapsed, "Over", now)
        return stop

    def _search(
        self, rows: Rows, flows: Flows, loose: NDArray[np.intp], scanned: NDArray[np.bool_]
    ) -> tuple[int, Watch, Case, Finding] | None:
        """Add the loose rows to the recent ones, up to the first at which a rule finds an attack."""
        if not len(loose):
            return None
        rows, first = rows.take(loose), self._recent.end
        rows[TRAITS][:] |= scanned[loose] * np.int32(SCANNED)
        self._recent.add(rows, flows.take(loose))
        if not (count := self._tripwires.count(rows)):
            return None
        for row, number in count.trips:
            watch, case = self._watches[number], Case(self._recent, first + row, self._settings)
            if finding := watch.judge(case):
                self._recent.rewind(first + row + 1)
                self._tripwires.keep(count, row + 1)
                if not self._docket.is_full():
                    self._tripwires.reset(count, row)
                return int(loose[row]), watch, case, finding
        self._tripwires.keep(count, len(rows))
        return None

    def _file(
        self, watch: Watch, case: Case, finding: Finding, origin: Origin, clock: int, now: float
    ) -> list[Alert]:
        """File a finding. Where part of its evidence is allowed, the rest must stand by itself."""
        flows, class_name = self._recent.flows(finding.evidence), finding.attack.value.class_name
        allowed = self._allowance.covers(flows, class_name)
        if not allowed.any():
            self._recent.mark(finding.evidence, SPENT)
            return self._docket.file(finding, flows, origin, clock, now, allowed=False)
        flows = flows.take(allowed)
        scope = self._allowance.narrow(finding.scope, flows, class_name)
        excused = replace(finding, evidence=finding.evidence.take(allowed), scope=scope)
        self._recent.mark(excused.evidence, SPENT)
        self._docket.file(excused, flows, origin, clock, now, allowed=True)
        rest = watch.judge(case)
        return self._file(watch, case, rest, origin, clock, now) if rest else []

    def _apply_rules(self, now: float) -> list[Alert]:
        """When the rules change, allowed traffic is judged afresh and newly allowed incidents end."""
        if not self._allowance.changed(now):
            return []
        covers = self._allowance.covers
        ended = [e for e in self._open() if e.allowed or covers(e.samples, e.attack.value.class_name).all()]
        return self._close(ended, "Now allowed by a rule", now)

    def _open(self) -> list[Incident]:
        return list(self._docket.incidents.values())

    def _close(self, incidents: list[Incident], ending: str, now: float) -> list[Alert]:
        return [alert for incident in incidents for alert in self._docket.close(incident, ending, now)]
