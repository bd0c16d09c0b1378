"""A running coordinator: it hears from stations, and starts and ends runs as the schedule says."""

import logging
import time
from pathlib import Path

import httpx

from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.gateway.connections import StationConnection
from fl5g_coordinator.link.superlink import RunConfig, SuperLinkSupervisor
from fl5g_coordinator.schedule import SCHEDULE_FILE, Schedule, ScheduleState, StationNeeds
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_coordinator.training.history import HISTORY_FILE, RoundRecord, StationRecord, read_history
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.federation import check_in
from fl5g_shared.federation.check_in import CheckIn, CheckInReply

REST = 2.5  # after a run, for the stations' next reports to arrive
ERROR_PAUSE = 5.0
EXCHANGES_PER_ROUND = 4  # at most: train, review, deliver and recall
START_ALLOWANCE = 30.0

log = logging.getLogger(__name__)


class Coordinator:
    """The gateway's thread calls `presence`, `checked_in` and `answer`; the rest is the main thread's."""

    def __init__(self, state_dir: Path, settings: CoordinatorSettings, scratch: Path) -> None:
        self.state_dir, self.settings = state_dir, settings
        self.identity = pki.identity(state_dir)
        self.release = check_in.this_version()
        self.roster = StationRegistry(state_dir)
        self.progress = HistoryCache(state_dir)
        self.keeper = SuperLinkSupervisor(scratch)
        self.training = False  # a run is under way, or about to be
        self.last_error: tuple[str, float] | None = None
        self._presences: dict[str, StationConnection] = {}
        self._schedule_file = state_dir / SCHEDULE_FILE
        self._schedule = Schedule(
            ScheduleState.read(self._schedule_file) if self._schedule_file.exists() else ScheduleState()
        )
        self._progressed = self._rest_until = 0.0
        self._unsettled = False  # a run has ended, and the schedule has yet to hear of it

    def presence(self, name: str) -> StationConnection:
        return self._presences.setdefault(name, StationConnection())

    def checked_in(self, name: str, report: CheckIn) -> None:
        presence = self.presence(name)
        if presence.report is None or presence.report.release != report.release:
            conflict = report.release.conflict(self.release)
            log.log(
                logging.WARNING if conflict else logging.INFO,
                "%s: %s",
                name,
                printable(conflict or "in contact"),
            )
        presence.report, presence.checked_in = report, time.monotonic()

    def answer(self, name: str) -> CheckInReply:
        stalled = self.presence(name).stalled(time.monotonic(), self._deadline())
        return CheckInReply(self.release, time.time(), self.training, stalled)

    def is_ready(self, name: str) -> bool:
        return self.presence(name).ready(time.monotonic(), self._deadline())

    def has_new_labels(self, name: str) -> bool:
        report, record = self.presence(name).report, self.progress.ledger.stations.get(name, StationRecord())
        return report is not None and any(report.labels.values()) and report.revision != record.learnt

    def tick(self) -> None:
        try:
            self._tend_link()
            self._tend_run()
            if self.keeper.run is None and time.monotonic() >= self._rest_until:
                self._follow_schedule()
        except (Fl5gError, OSError, httpx.HTTPError) as error:
            self.note(error)
            self._rest_until = time.monotonic() + ERROR_PAUSE

    def note(self, error: Exception) -> None:
        if self.last_error is None or self.last_error[0] != str(error):
            log.error("%s", error)
        self.last_error = str(error), time.time()

    def _tend_link(self) -> None:
        self.keeper.tend()
        for name in set(self._presences) - set(self.roster.stations()):
            del self._presences[name]
        if self.keeper.link is None:
            for presence in list(self._presences.values()):
                presence.disconnect()

    def _tend_run(self) -> None:
        run, now = self.keeper.run, time.monotonic()
        code = run.server_app.exit_code if run else None
        for record in self.progress.refresh():
            log.info("%s", _summary(record))
            self._progressed = now
        if run is None:
            return
        if code is not None:
            failure = run.server_app.exit_message() if code else ""
        elif now - self._progressed > 2 * EXCHANGES_PER_ROUND * run.order.deadline + START_ALLOWANCE:
            failure = "the run stopped making progress"
        else:
            return
        self._rest_until = now + REST
        self.keeper.end_run()
        if failure:
            raise StateError(failure)

    def _follow_schedule(self) -> None:
        needs, now = self._needs(), time.time()
        if self._unsettled:
            self._schedule.ended(needs, now)
            self._unsettled = False
            self._schedule.promises.write(self._schedule_file)
        errand = self._schedule.due(needs, now, self.settings.interval) if self.keeper.link else None
        self.training = errand is not None
        if errand:
            self._schedule.started(errand, needs, now)
            self._schedule.promises.write(self._schedule_file)
            self._unsettled, self._progressed = True, time.monotonic()
            order = RunConfig(
                errand, str(self.state_dir), float(self.settings.deadline), self.settings.learning
            )
            self.keeper.start_run(order)

    def _needs(self) -> dict[str, StationNeeds]:
        checkpoint = self.progress.checkpoint
        reports = {
            name: report
            for name in self.roster.stations()
            if self.is_ready(name) and (report := self.presence(name).report)
            if not report.release.conflict(self.release)
        }
        may_train = len(reports) >= self.settings.learning.quorum and not checkpoint.pinned
        needs = {}
        for name, report in reports.items():
            record = self.progress.ledger.stations.get(name, StationRecord())
            new_labels = may_train and self.has_new_labels(name)
            wanted = not report.pinned and record.refused != checkpoint.head
            needs[name] = StationNeeds(
                record.learnt, new_labels, wanted and (report.model_version or 0) < checkpoint.head
            )
        return needs

    def _deadline(self) -> float:
        run = self.keeper.run
        return run.order.deadline if run else self.settings.deadline


def _summary(record: RoundRecord) -> str:
    model = f"model {record.version} " if record.version else ""
    accuracy = f", hold-out accuracy {record.accuracy:.1%}" if record.accuracy is not None else ""
    problems = record.failed | record.dropped | record.refusals
    return printable(
        f"round {record.number}: {model}{record.outcome} in {record.seconds:.0f} s{accuracy}"
        + "".join(f"; {name}: {reason}" for name, reason in problems.items())
    )


# MERGED fl5g_coordinator.progress:
# The ledger and the checkpoint, which the ServerApp and the commands write, as last seen on disk.


class HistoryCache:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._store = ModelStore(state_dir)
        self._stamps = self._stamp()
        self.ledger = read_history(state_dir)
        self.checkpoint = self._store.checkpoint()

    def refresh(self) -> list[RoundRecord]:
        """Read whatever has changed, and give the rounds that are new."""
        if (stamps := self._stamp()) == self._stamps:
            return []
        known = {record.started for record in self.ledger.rounds}
        self.ledger, self.checkpoint = read_history(self._state_dir), self._store.checkpoint()
        self._stamps = stamps
        return [record for record in self.ledger.rounds if record.started not in known]

    def _stamp(self) -> list[tuple[int, int]]:
        paths = self._state_dir / HISTORY_FILE, self._state_dir / "models/checkpoint"
        return [
            (found.st_ino, found.st_mtime_ns) for found in (path.stat() for path in paths if path.exists())
        ]
