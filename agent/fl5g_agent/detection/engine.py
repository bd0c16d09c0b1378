"""Flows and verdicts in, alerts out. It reads no clock, and a batch's end matters only to sorting."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fl5g_agent.detection import coverage, table
from fl5g_agent.detection import records as r
from fl5g_agent.detection.allowing import AllowList
from fl5g_agent.detection.decisions import Decisions, Match
from fl5g_agent.detection.flags import Flagger, channel_keys
from fl5g_agent.detection.incident import Incident, Origin
from fl5g_agent.detection.networks import Networks, mark_subscribers
from fl5g_agent.detection.rules import RuleSet
from fl5g_agent.detection.tracker import OVER, Tracker
from fl5g_agent.detection.tunnels import Tunnels
from fl5g_agent.detection.windows import Windows
from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_shared.cli.display import printable
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Missing
from fl5g_shared.model.model import Verdicts
from fl5g_shared.rules.allow import Rule

LARGEST_BATCH = 4096  # its records stay in the processor's cache
MOST_ORIGINS = 1024
# An incident ends after so many `quiet` periods of wall-clock time without a flow, if flow time stands still.
STALLED_PERIODS = 2
WENT_QUIET = "The input went quiet"

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, settings: IncidentSettings) -> None:
        self._settings = settings
        self.rules = RuleSet(settings)  # replace it to reload; counters that both sets use keep their values
        self.tables = table.Tables.empty(settings.lookback)
        self._pools, self._tunnels = Networks(settings.subscriber_nets), Tunnels(Networks(settings.core_nets))
        self.tracker = Tracker(settings, self.tables, self._tunnels)
        self.origins: dict[str, Origin] = {}
        self.decisions = Decisions()  # set its `model` to use the host model
        self.keep_windows: Callable[[r.Records, str, float], None] | None = None  # with their origin, and now
        self._flagger, self._windows, self._allowed = Flagger(), Windows(LARGEST_BATCH), AllowList()
        self._numbers = itertools.count(2, 2)
        self._table_time = 0.0  # the sum of all origins' clocks
        self._told = {""}
        self._compile()

    def allow(self, rules: Sequence[Rule]) -> None:
        """Replace the allow rules. They apply from the next call, to open incidents too."""
        self._allowed.replace(rules)

    def observe(
        self,
        flows: Flows,
        verdicts: Verdicts,
        origin: str,
        model_version: int,
        now: float,
        early: bool = False,
    ) -> list[Alert]:
        """Take in an origin's next flows. `now` is wall-clock seconds; flow time is in the flows.

        Early reports are counted apart from the records that follow them, and only by firm rules.
        """
        alerts = self._apply_allow_rules(now)
        if origin not in self.origins:
            if len(self.origins) >= MOST_ORIGINS:
                oldest = self.origins.pop(min(self.origins, key=lambda name: self.origins[name].heard))
                alerts += self._end([each for each in self._open() if each.origin is oldest], WENT_QUIET, now)
            self.origins[origin] = Origin(origin, number := next(self._numbers), number)
        sender = self.origins[origin]
        sender.heard, sender.model_version = now, model_version
        if not sender.described and len(flows):
            self._tell_limits(flows, verdicts.classes, sender)
        classes = verdicts.classes
        if (rows := flows.distinct()) is not None:
            flows, classes = flows.take(rows), classes[rows]
        flows, classes = _by_start(flows, classes)
        for start in range(0, len(flows), LARGEST_BATCH):
            part = slice(start, start + LARGEST_BATCH)
            some = flows if len(flows) <= LARGEST_BATCH else flows.take(part)
            alerts += self._count(some, classes[part], sender, early, now)
        return alerts + self.tracker.updates(sender, now)

    def tick(self, now: float) -> list[Alert]:
        """Close what flow time cannot: call this about once a second."""
        alerts, settings = self._apply_allow_rules(now), self._settings
        alerts += self._report(self.decisions.due(None, 0, now), now)
        if not self.tracker.open:
            return alerts
        alerts += self._end(
            [each for each in self._open() if now - each.origin.heard >= settings.idle], WENT_QUIET, now
        )
        self.tracker.note_activity(now)
        stalled = [each for each in self._open() if now - each.active >= STALLED_PERIODS * settings.quiet]
        return alerts + self._end(stalled, OVER, now)

    def close_all(self, now: float) -> list[Alert]:
        alerts = self._report(self.decisions.due(None, 0, math.inf), now)
        return alerts + self._end(self._open(), "The input ended", now)

    def status(self) -> dict[str, Any]:
        allowed = int(self.tables.counts[table.ALLOWED_FLOWS])
        counts = {
            "allowed_flows": allowed,
            "allow_rules": len(self._allowed),
            "suppressed": self.decisions.suppressed,
        }
        return {**self.tracker.status(), **counts}

    def _compile(self) -> None:
        """Now, so that neither the first flow nor the first alert waits for it."""
        self._count(Flows.of(0), np.zeros(0, np.int8), Origin("", 0, 0), False, 0)
        flow, claim = np.zeros(1, r.RECORD), np.zeros(1, table.CLAIM)[0]
        table.hand_over(self.tables, claim, table.look_back(self.tables, claim, flow[0]))
        table.reset(self.tables.tags, self.tables.slots, self.rules.arrays[0][:0], flow[0])
        self._allowed.apply(flow)
        self._windows.add(flow[:0], (), 0.0)
        table.spread(np.uint64(table.key_of(flow[0], 0)))
        channel_keys(0)
        self._tunnels.compile()

    def _open(self) -> list[Incident]:
        return list(self.tracker.open.values())

    def _count(self, flows: Flows, verdicts: Any, origin: Origin, early: bool, now: float) -> list[Alert]:
        before = origin.now
        alerts: list[Alert] = []
        records = self._flagger.records(
            flows, verdicts, origin.salt + early, origin.clock.copy() if early else origin.clock
        )
        if early:
            records["clock"] = before
        self._tunnels.follow(records, flows, origin.salt, early)
        if self._pools:
            mark_subscribers(records, self._pools)
        if self._allowed:
            self._allowed.apply(records)
        offset, row = self._table_time - before, 0
        self._table_time += origin.now - before
        judged = []
        if not early and (self.decisions.model or self.keep_windows):
            windows = self._windows.add(records, verdicts, offset)
            judged = self.decisions.judge(windows)
            if self.keep_windows and len(windows):
                self.keep_windows(windows["window"].copy(), origin.name, now)
        places = None
        if flows.tunnels is not None and not early:
            records, places = _with_forgeries(records, origin.salt)
        for window, probabilities in judged:
            start, row = row, int(window["row"] if places is None else places[window["row"]]) + 1
            alerts += self._apply_rules(records[start:row], origin, offset, early, now)
            self.decisions.note(window, probabilities, records[row - 1 : row], origin, now)
        return alerts + self._apply_rules(records[row:], origin, offset, early, now)

    def _apply_rules(
        self, records: r.Records, origin: Origin, offset: float, early: bool, now: float
    ) -> list[Alert]:
        tables, rules, row = self.tables, self.rules, 0
        alerts: list[Alert] = []
        while True:
            deadline, claimed = min(origin.deadline, origin.waiting_until), self.tracker.claimed
            row, found = table.count(records, row, deadline, offset, early, tables, rules.arrays, claimed)
            if found == table.DONE:
                return alerts
            if found == table.DEADLINE:
                alerts += self._report(self.decisions.due(origin, records["clock"][row], -math.inf), now)
                alerts += self.tracker.expire(origin, records["clock"][row], now)
                continue
            counters, flow, row = rules.arrays[0], records[row : row + 1], row + 1
            match = Match(
                rules.branches[found], counters["value"][rules.arrays[1]["counter"][found]], flow, origin
            )
            if not self.decisions.suppresses(match, now):
                alerts += self._report([match], now, early)
            table.reset(
                tables.tags, tables.slots, counters[(counters["fixed"] | counters["auto"]) != 0], flow[0]
            )

    def _report(self, matches: list[Match], now: float, early: bool = False) -> list[Alert]:
        return [alert for each in matches for alert in self.tracker.match(each, early, now)]

    def _end(self, incidents: list[Incident], ending: str, now: float) -> list[Alert]:
        """Close incidents whose input has stopped. Their origin starts afresh, so a file can come again."""
        alerts = self.tracker.close(incidents, ending, now)
        for origin in {each.origin for each in incidents} - {each.origin for each in self._open()}:
            origin.salt = next(self._numbers)
        return alerts

    def _apply_allow_rules(self, now: float) -> list[Alert]:
        if not self._allowed.changed(now):
            return []
        self._allowed.apply(self.tables.recent[: self.tables.counts[table.RECENT_COUNT]])
        self.tracker.forget_allowed()
        ended = []
        for each in self._open():
            self._allowed.apply(samples := each.records(self.tables)[1])
            if np.all(samples["allowed"] & each.attack.value.bit):
                ended.append(each)
        return self.tracker.close(ended, "Now allowed by a rule", now)

    def _tell_limits(self, flows: Flows, verdicts: Any, origin: Origin) -> None:
        """Go by an origin's first flows, and say nothing twice."""
        origin.described = True
        if (limits := coverage.limits(flows, verdicts, self.rules.branches)) not in self._told:
            self._told.add(limits)
            log.warning("flows from %s %s", printable(origin.name), limits)


def _by_start(flows: Flows, verdicts: Any) -> tuple[Flows, Any]:
    """Sort whole connections, which are written as they end or, when their tool stops, in any order."""
    if (
        not np.count_nonzero(flows.missing & int(Missing.CAUSE))
        or not (np.diff(flows["StartTime"]) < 0).any()
    ):
        return flows, verdicts
    order = np.argsort(flows["StartTime"], kind="stable")
    return flows.take(order), verdicts[order]


def _with_forgeries(records: r.Records, salt: int) -> tuple[r.Records, Any]:
    """Add a record before each forged flow, which only the counters of forgery take. Also gives the new rows.

    A flow belongs to one incident, and forging is an incident apart from the attack that it hides.
    """
    forged = records["flags"] & (r.FORGED | r.COPY) == r.FORGED
    if not forged.any():
        return records, None
    records, places = np.repeat(records, 1 + forged), np.cumsum(1 + forged) - 1
    added, kept = places[forged] - 1, r.FORGED | r.UPLINK | r.FROM_SUBSCRIBER | r.TO_SUBSCRIBER
    records["flags"][added] = records["flags"][added] & kept | r.FORGERY | r.COPY
    records["keys"][added, r.CHANNEL] = channel_keys(salt)[-1]
    return records, places
