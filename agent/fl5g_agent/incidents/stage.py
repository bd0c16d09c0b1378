"""Flows and verdicts in, alerts out.

Each flow either belongs to an open incident or joins the recent flows. Tripwires count the recent flows, and
where one trips a rule looks back over them. Nothing here reads a clock or depends on where a batch ends.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.allow import Rule
from fl5g_agent.incidents.allowing import Allowance
from fl5g_agent.incidents.case import Case, Finding
from fl5g_agent.incidents.docket import Docket
from fl5g_agent.incidents.origin import Origin
from fl5g_agent.incidents.recent import Recent
from fl5g_agent.incidents.rows import TRAITS, Batch, Mask
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.traits import SCANNED, SPENT
from fl5g_agent.incidents.tripwires import Tripwires
from fl5g_agent.incidents.watches import Watch, watches
from fl5g_shared.flows.batch import Flows
from fl5g_shared.model.model import Verdicts

LARGEST_BATCH = 32_768
BATCH_AFTER_CHANGE = 2048
MOST_ORIGINS = 1024
# An incident ends after this many periods of wall-clock time without a flow, even if flow time stands still.
STALLED_PERIODS = 10
OVER, WENT_QUIET = "Over", "The input went quiet"


class _Found(NamedTuple):
    row: int
    watch: Watch
    case: Case
    finding: Finding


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
        """Take in an origin's next flows. `now` is wall-clock seconds; flow time is in the flows."""
        alerts = self._apply_rules(now)
        if origin not in self._origins and len(self._origins) >= MOST_ORIGINS:
            oldest = self._origins.pop(min(self._origins, key=lambda name: self._origins[name].heard))
            alerts += self._docket.close(self._docket.open(oldest), WENT_QUIET, now)
        sender = self._origins[origin] = self._origins.get(origin) or Origin(origin)
        sender.heard, sender.model_version = now, model_version
        for start in range(0, len(flows), LARGEST_BATCH):
            part = slice(start, start + LARGEST_BATCH)
            some = flows if len(flows) <= LARGEST_BATCH else flows.take(part)
            alerts += self._observe(sender, sender.batch(some, verdicts.classes[part]), now)
        return alerts + self._docket.updates(sender, now)

    def tick(self, now: float) -> list[Alert]:
        """Close what flow time cannot: call this about once a second."""
        docket, alerts = self._docket, self._apply_rules(now)
        idle = [each for each in docket.open() if now - each.origin.heard >= self._settings.idle]
        alerts += docket.close(idle, WENT_QUIET, now)
        docket.note_activity(now)
        patience = STALLED_PERIODS * self._settings.quiet
        stalled = [each for each in docket.open() if now - each.active >= patience]
        return alerts + docket.close(stalled, OVER, now)

    def close_all(self, now: float) -> list[Alert]:
        return self._docket.close(self._docket.open(), "The input ended", now)

    def status(self) -> dict[str, Any]:
        return {**self._docket.status(), "allow_rules": len(self._allowance)}

    def _observe(self, origin: Origin, batch: Batch, now: float) -> list[Alert]:
        """Work done past a change is done again, so after one the steps start small."""
        start, alerts = self._until_change(origin, batch, now)
        size = BATCH_AFTER_CHANGE
        while start < len(batch.rows):
            done, more = self._until_change(origin, batch.part(start, start + size), now)
            start, size = start + done, 2 * size if done == size else BATCH_AFTER_CHANGE
            alerts += more
        return alerts

    def _until_change(self, origin: Origin, batch: Batch, now: float) -> tuple[int, list[Alert]]:
        """Take in rows until an incident opens, grows or ends, which changes what later rows belong to."""
        owners, loose, scanned = self._docket.sort(batch)
        stop, lapsed = self._docket.first_lapse(origin, owners, batch)
        found = self._search(batch, (loose & (batch.rows[TRAITS] != 0))[:stop].nonzero()[0], scanned)
        stop = found.row + 1 if found else stop
        if stop:
            self._docket.enter(origin, owners[:stop], batch.part(0, stop))
        return stop, self._file(found, origin, now) if found else self._docket.close(lapsed, OVER, now)

    def _search(self, batch: Batch, loose: NDArray[np.intp], scanned: Mask) -> _Found | None:
        """Add the loose rows to the recent ones, up to the first at which a rule finds an attack."""
        if not len(loose):
            return None
        rows, first = batch.rows.take(loose), self._recent.end
        rows[TRAITS][:] |= scanned[loose] * np.int32(SCANNED)
        self._recent.add(rows, batch.flows.take(loose))
        if not (count := self._tripwires.count(rows)):
            return None
        for row, number in count.trips:
            watch, case = self._watches[number], Case(self._recent, first + row, self._settings)
            if finding := watch.judge(case):
                self._recent.rewind(first + row + 1)
                self._tripwires.keep(count, row + 1)
                if not self._docket.is_full():
                    self._tripwires.reset(count, row)
                return _Found(int(loose[row]), watch, case, finding)
        self._tripwires.keep(count, len(rows))
        return None

    def _file(self, found: _Found, origin: Origin, now: float) -> list[Alert]:
        """File a finding. Where part of its evidence is allowed, the rest must stand by itself."""
        finding: Finding | None = found.finding
        while finding:
            flows, signature = self._recent.flows(finding.evidence), finding.attack.value
            allowed = self._allowance.covers(flows, signature)
            if not allowed.any():
                self._recent.mark(finding.evidence, SPENT)
                return self._docket.file(finding, flows, origin, now, allowed=False)
            flows, evidence = flows.take(allowed), finding.evidence.take(allowed)
            scope = self._allowance.narrow(finding.scope, flows, signature)
            self._recent.mark(evidence, SPENT)
            self._docket.file(
                replace(finding, evidence=evidence, scope=scope), flows, origin, now, allowed=True
            )
            finding = found.watch.judge(found.case)
        return []

    def _apply_rules(self, now: float) -> list[Alert]:
        """When the rules change, allowed traffic is judged afresh and newly allowed incidents end."""
        if not self._allowance.changed(now):
            return []
        ended = [
            each
            for each in self._docket.open()
            if each.allowed or self._allowance.covers(each.samples, each.attack.value).all()
        ]
        return self._docket.close(ended, "Now allowed by a rule", now)
