"""The trainer's check-ins with the coordinator, and its pulse to the agent."""

import logging
import os
import threading
import time
from typing import BinaryIO

import msgspec

from fl5g_agent.federation import membership
from fl5g_agent.federation.local_state import LocalState
from fl5g_agent.federation.pulse import STARVED, Pulse
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import check_in
from fl5g_shared.federation.check_in import Report
from fl5g_shared.federation.kit import Kit
from fl5g_shared.process.cpu_usage import CpuMonitor
from fl5g_shared.vocabulary import CLASSES

TICK = 1.0
SOON = 3.0
STEP_WITHIN = 45.0  # for a SuperNode to start or a message to be answered, not counting waits for a core

log = logging.getLogger(__name__)


class Reporter(threading.Thread):
    """Runs beside the training, so that a station that is busy is not taken for one that is gone."""

    def __init__(self, kit: Kit, station: LocalState, agent: BinaryIO) -> None:
        super().__init__(name="reporter", daemon=True)
        self.pulse = Pulse()
        self.admitted = threading.Event()
        self.trouble = ""  # with the last message
        self._kit, self._station, self._agent = kit, station, agent
        self._release = check_in.this_release()
        self.cpu = CpuMonitor(os.getpid())
        self._progressed = self.cpu.latest
        self._obstacle = ""  # between the station and its coordinator
        self._sent: Report | None = None
        self._due = 0.0

    def run(self) -> None:
        while True:
            self.cpu.sample()
            report = self._report()
            if time.monotonic() >= self._due or (report != self._sent and self.pulse.connected):
                self._check_in(report)
            self.pulse.pinned = report.pinned
            self.beat(self._obstacle or report.error)
            time.sleep(TICK)

    def note_progress(self) -> None:
        self._progressed = self.cpu.latest

    def beat(self, error: str) -> None:
        self.pulse.error = error[: check_in.MAX_TEXT] or None
        self._agent.write(msgspec.json.encode(self.pulse) + b"\n")

    def _report(self) -> Report:
        try:
            labels, version, pinned = self._station.labels(), self._station.version(), self._station.pinned
        except (Fl5gError, OSError) as error:
            return Report(self._release, error=str(error)[: check_in.MAX_TEXT])
        trouble = self._obstacle or self.trouble or (STARVED if self.cpu.starved else "")
        counts = dict(zip(CLASSES, labels.counts, strict=True))
        return Report(self._release, counts, labels.revision, version, pinned, trouble[: check_in.MAX_TEXT])

    def _check_in(self, report: Report) -> None:
        try:
            contact = membership.contact(self._kit, report)
        except membership.ContactError as error:
            self.pulse.connected = self.pulse.training = False
            self._due = time.monotonic() + SOON
            self._note(str(error))
            return
        self._sent = report
        self._due = time.monotonic() + (SOON if contact.answer.training else check_in.PERIOD)
        self._note(self._release.conflict(contact.answer.release) or contact.clock_problem)
        if not self._obstacle and not self.admitted.is_set():
            self.note_progress()
            self.admitted.set()
        self.pulse.connected, self.pulse.last_contact = True, time.time()
        self.pulse.certificate_expires = contact.certificate_expires
        self.pulse.training = contact.answer.training
        # The coordinator goes by the wall clock, so it cannot tell a slow station from one that hangs.
        self.pulse.stalled = contact.answer.stalled and self.cpu.latest.since(self._progressed) > STEP_WITHIN

    def _note(self, obstacle: str) -> None:
        if obstacle and obstacle != self._obstacle:
            log.warning("%s", obstacle)
        elif self._obstacle and not obstacle:
            log.info("in contact with the coordinator at %s", self._kit.address)
        self._obstacle = obstacle
