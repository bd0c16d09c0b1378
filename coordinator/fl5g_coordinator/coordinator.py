"""A running coordinator: it takes stations' check-ins, and starts and ends runs as the schedule says."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.fleet.stations import Fleet
from fl5g_coordinator.link.superlink import RunConfig, SuperLinkSupervisor
from fl5g_coordinator.schedule import SCHEDULE_FILE, Schedule, ScheduleState, StationNeeds
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_coordinator.status import by_reason
from fl5g_coordinator.training.history import (
    HISTORY_FILE,
    RoundHistory,
    RoundRecord,
    StationRecord,
    read_history,
)
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.federation import check_in
from fl5g_shared.federation.check_in import CheckIn, CheckInReply
from fl5g_shared.files import WatchedFile

ONLINE_WITHIN = 3 * check_in.PERIOD
ASKS_WITHIN = 20.0  # an idle SuperNode asks for messages every 3 s, and the gateway holds it for up to 8
RUN_PAUSE = 2.5  # after a run, for the stations' next check-ins to arrive
ERROR_PAUSE = 5.0
EXCHANGES_PER_ROUND = 6  # at most: train, evaluate, deploy both models and then each alone, and revert
START_ALLOWANCE = 30.0

log = logging.getLogger(__name__)


@dataclass
class StationConnection:
    """One station's latest requests to the gateway. Times are monotonic seconds."""

    report: CheckIn | None = None
    checked_in: float = -math.inf
    asked: float = -math.inf  # when its SuperNode last asked for a message
    working: bool = False  # and was given one
    bytes_in: int = 0
    bytes_out: int = 0

    def online(self, now: float) -> bool:
        return now - self.checked_in < ONLINE_WITHIN

    def stalled(self, now: float, deadline: float) -> bool:
        """Flower's own heartbeat goes on while a SuperNode waits for ever, so judge it by its requests."""
        return now - self.asked > ASKS_WITHIN + (deadline if self.working else 0)

    def ready(self, now: float, deadline: float) -> bool:
        return self.online(now) and not self.stalled(now, deadline)

    def disconnect(self) -> None:
        self.asked, self.working = -math.inf, False


class HistoryCache:
    """The round history and the checkpoint, which the ServerApp and the commands write, as last read."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir, self._store = state_dir, ModelStore(state_dir)
        self._files = WatchedFile(state_dir / HISTORY_FILE), WatchedFile(self._store.checkpoint_file)
        self._stale = True  # stays so after a read that fails
        self.history = RoundHistory()
        self.refresh()

    def refresh(self) -> list[RoundRecord]:
        """Read both again if either has changed, and return the rounds that are new."""
        for file in self._files:
            self._stale |= file.changed()
        if not self._stale:
            return []
        known = {record.started for record in self.history.rounds}
        self.history, self.checkpoint = read_history(self._state_dir), self._store.checkpoint()
        self._stale = False
        return [record for record in self.history.rounds if record.started not in known]

    def station(self, name: str) -> StationRecord:
        return self.history.stations.get(name, StationRecord())


class Coordinator:
    """The gateway's thread calls `connection`, `checked_in` and `answer`; the rest is the main thread's."""

    def __init__(self, state_dir: Path, settings: CoordinatorSettings, scratch: Path) -> None:
        self.state_dir, self.settings = state_dir, settings
        self.identity = pki.identity(state_dir)
        self.release = check_in.this_version()
        self.registry = StationRegistry(state_dir)
        self.cache = HistoryCache(state_dir)
        self.fleet = Fleet(state_dir, self.record_error)
        self.supervisor = SuperLinkSupervisor(scratch)
        self.training = False  # a run is under way, or about to be
        self.console_url: str | None = None
        self.last_error: tuple[str, float] | None = None
        self._connections: dict[str, StationConnection] = {}
        self._schedule_file = state_dir / SCHEDULE_FILE
        self._schedule = Schedule(
            ScheduleState.read(self._schedule_file) if self._schedule_file.exists() else ScheduleState()
        )
        self._progressed = self._paused_until = 0.0
        self._run_to_report = False  # a run has ended, and the schedule has not been told

    def connection(self, name: str) -> StationConnection:
        return self._connections.setdefault(name, StationConnection())

    def checked_in(self, name: str, report: CheckIn) -> None:
        connection = self.connection(name)
        if connection.report is None or connection.report.release != report.release:
            conflict = report.release.conflict(self.release)
            level = logging.WARNING if conflict else logging.INFO
            log.log(level, "%s: %s", name, printable(conflict or "in contact"))
        connection.report, connection.checked_in = report, time.monotonic()

    def answer(self, name: str) -> CheckInReply:
        stalled = self.connection(name).stalled(time.monotonic(), self._deadline())
        refused = (self.labels_refused(name) or "")[: check_in.MAX_TEXT]
        return CheckInReply(self.release, time.time(), self.training, stalled, refused)

    def labels_refused(self, name: str) -> str | None:
        """Why its last update was dropped, until its labels change: no run follows if all are withdrawn."""
        report, record = self.connection(name).report, self.cache.station(name)
        return record.labels_refused if report is None or report.revision == record.refused_revision else None

    def is_ready(self, name: str) -> bool:
        return self.connection(name).ready(time.monotonic(), self._deadline())

    def has_new_labels(self, name: str) -> bool:
        report, record = self.connection(name).report, self.cache.station(name)
        if report is None or report.revision == record.trained_revision:
            return False
        return any(report.labels.values()) or report.windows > 0

    def tick(self) -> None:
        try:
            self._poll_link()
            self._poll_run()
            if self.supervisor.run is None and time.monotonic() >= self._paused_until:
                self._follow_schedule()
            self.fleet.tick(self.registry.stations())
        except (Fl5gError, OSError, httpx.HTTPError) as error:
            self.record_error(error)
            self._paused_until = time.monotonic() + ERROR_PAUSE

    def record_error(self, error: Exception) -> None:
        if self.last_error is None or self.last_error[0] != str(error):
            log.error("%s", error)
        self.last_error = str(error), time.time()

    def _poll_link(self) -> None:
        self.supervisor.poll()
        for name in set(self._connections) - set(self.registry.stations()):
            del self._connections[name]
        if self.supervisor.link is None:
            for connection in list(self._connections.values()):
                connection.disconnect()

    def _poll_run(self) -> None:
        run, now = self.supervisor.run, time.monotonic()
        code = run.server_app.exit_code if run else None
        for record in self.cache.refresh():
            log.info("%s", _summary(record))
            self._progressed = now
            if record.error:
                self.record_error(StateError(record.error))
        if run is None:
            return
        if code is not None:
            failure = run.server_app.exit_message() if code else ""
        elif now - self._progressed > 2 * EXCHANGES_PER_ROUND * run.config.deadline + START_ALLOWANCE:
            failure = "the run stopped making progress"
        else:
            return
        self._paused_until = now + RUN_PAUSE
        self.supervisor.end_run()
        if failure:
            raise StateError(failure)

    def _follow_schedule(self) -> None:
        needs, now = self._needs(), time.time()
        if self._run_to_report:
            self._schedule.ended(needs, now)
            self._run_to_report = False
            self._schedule.state.write(self._schedule_file)
        run_type = self._schedule.due(needs, now, self.settings.interval) if self.supervisor.link else None
        self.training = run_type is not None
        if run_type:
            self._schedule.started(run_type, needs, now)
            self._schedule.state.write(self._schedule_file)
            self._run_to_report, self._progressed = True, time.monotonic()
            config = RunConfig(
                run_type, str(self.state_dir), float(self.settings.deadline), self.settings.learning
            )
            self.supervisor.start_run(config)

    def _needs(self) -> dict[str, StationNeeds]:
        checkpoint = self.cache.checkpoint
        reports = {
            name: report
            for name in self.registry.stations()
            if self.is_ready(name) and (report := self.connection(name).report)
            if not report.release.conflict(self.release)
        }
        may_train = len(reports) >= self.settings.learning.quorum and not checkpoint.pinned
        needs = {}
        for name, report in reports.items():
            record = self.cache.station(name)
            new_labels = may_train and self.has_new_labels(name)
            wanted = not report.pinned and record.refused != checkpoint.global_version
            needs[name] = StationNeeds(
                record.trained_revision,
                new_labels,
                wanted and checkpoint.is_ahead_of(report.model_version or 0, report.has_host),
            )
        return needs

    def _deadline(self) -> float:
        run = self.supervisor.run
        return run.config.deadline if run else self.settings.deadline


def _summary(record: RoundRecord) -> str:
    model = f"model {record.version} " if record.version else ""
    accuracy = f", hold-out accuracy {record.accuracy:.1%}" if record.accuracy is not None else ""
    problems = record.failed | record.dropped | record.refusals
    return printable(
        f"round {record.number}: {model}{record.outcome} in {record.seconds:.0f} s{accuracy}"
        + "".join(f"; {problem}" for problem in by_reason(problems))
    )
