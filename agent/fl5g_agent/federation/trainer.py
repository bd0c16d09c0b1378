"""The trainer: the agent's low-priority child. It checks in, runs the SuperNode and answers messages."""

import argparse
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import httpx
import msgspec
from flwr.app import Message, UserConfig

from fl5g_agent.federation import client, client_app
from fl5g_agent.federation.client_app import LocalState
from fl5g_agent.federation.supernode import SuperNode
from fl5g_agent.federation.supervisor import STARVED, TrainerStatus
from fl5g_agent.settings import FederationSettings
from fl5g_shared.cli import command
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import check_in, messages
from fl5g_shared.federation.check_in import CheckIn
from fl5g_shared.federation.flower import payload
from fl5g_shared.federation.kit import Kit
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import DEFAULT_MODEL
from fl5g_shared.service import runtime
from fl5g_shared.service.cpu_usage import CpuMonitor

TICK = 1.0
SHORT_PERIOD = 3.0
STEP_TIMEOUT = 45.0  # for a SuperNode to start or a message to be answered, not counting waits for a core
IDLE_POLL, BUSY_POLL = 1.0, 0.1
BUSY_FOR = 10.0
EXIT_AFTER_IDLE = 60.0
MAX_MESSAGES = 1000

log = logging.getLogger(__name__)


class CheckInThread(threading.Thread):
    """Runs beside the training, so that a station that is busy is not taken for one that is gone."""

    def __init__(self, kit: Kit, station: LocalState, agent: BinaryIO) -> None:
        super().__init__(name="check-in", daemon=True)
        self.status = TrainerStatus()
        self.admitted = threading.Event()
        self.message_error = ""
        self._kit, self._station, self._agent = kit, station, agent
        self._release = check_in.this_version()
        self.cpu = CpuMonitor(os.getpid())
        self._progressed = self.cpu.latest
        self._contact_error = ""
        self._sent: CheckIn | None = None
        self._due = 0.0

    def run(self) -> None:
        while True:
            self.cpu.sample()
            report = self._report()
            if time.monotonic() >= self._due or (report != self._sent and self.status.connected):
                self._check_in(report)
            self.status.pinned = report.pinned
            self.send_heartbeat(self._contact_error or report.error)
            time.sleep(TICK)

    def note_progress(self) -> None:
        self._progressed = self.cpu.latest

    def send_heartbeat(self, error: str) -> None:
        self.status.error = error[: check_in.MAX_TEXT] or None
        self._agent.write(msgspec.json.encode(self.status) + b"\n")

    def _report(self) -> CheckIn:
        try:
            labels, version, pinned = self._station.labels(), self._station.version(), self._station.pinned
            has_host = self._station.current().host is not None
        except (Fl5gError, OSError) as error:
            return CheckIn(self._release, error=str(error)[: check_in.MAX_TEXT])
        problem = self._contact_error or self.message_error or (STARVED if self.cpu.starved else "")
        counts = dict(zip(CLASSES, labels.counts, strict=True))
        problem = problem[: check_in.MAX_TEXT]
        return CheckIn(
            self._release, counts, labels.revision, version, pinned, problem, labels.windows, has_host
        )

    def _check_in(self, report: CheckIn) -> None:
        try:
            contact = client.contact(self._kit, report)
        except client.ContactError as error:
            self.status.connected = self.status.training = False
            self._due = time.monotonic() + SHORT_PERIOD
            self._set_contact_error(str(error))
            return
        self._sent = report
        self._due = time.monotonic() + (SHORT_PERIOD if contact.reply.training else check_in.PERIOD)
        self._set_contact_error(self._release.conflict(contact.reply.release) or contact.clock_problem)
        if not self._contact_error and not self.admitted.is_set():
            self.note_progress()
            self.admitted.set()
        self.status.connected, self.status.last_contact = True, time.time()
        self.status.certificate_expires = contact.certificate_expires
        self.status.training = contact.reply.training
        self.status.labels_refused = printable(contact.reply.labels_refused) or None
        # The coordinator goes by the wall clock, so it cannot tell a slow station from one that hangs.
        self.status.stalled = contact.reply.stalled and self.cpu.latest.since(self._progressed) > STEP_TIMEOUT

    def _set_contact_error(self, error: str) -> None:
        if error and error != self._contact_error:
            log.warning("%s", error)
        elif self._contact_error and not error:
            log.info("in contact with the coordinator at %s", self._kit.address)
        self._contact_error = error


def main() -> None:
    runtime.tune_runtime()  # Keras would import pandas, SciPy and scikit-learn, for 100 MB
    parser = argparse.ArgumentParser(prog="fl5g-trainer", description=__doc__)
    parser.add_argument("state_dir", type=Path)
    parser.add_argument("--settings", type=msgspec.json.Decoder(FederationSettings).decode, required=True)
    parser.add_argument("--initial", type=Path, default=DEFAULT_MODEL)
    parser.set_defaults(handler=train)
    try:
        command.run(parser)
    except SystemExit as end:
        os._exit(int(end.code or 0))  # unloading TensorFlow takes seconds, and the agent may be waiting


def train(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    agent = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is not a heartbeat
    kit = Kit.read(client.kit_file(args.state_dir))
    check_ins = CheckInThread(kit, LocalState(args.state_dir, args.initial), agent)
    check_ins.start()
    check_ins.admitted.wait()
    try:
        with closing(SuperNode(kit, Path(tempfile.gettempdir()), args.settings)) as node:
            check_ins.cpu.pids.append(node.pid)
            _serve(node, check_ins, {"state-dir": str(args.state_dir), "initial": str(args.initial)})
    except (Fl5gError, OSError) as error:
        check_ins.send_heartbeat(str(error))
        return 1
    except httpx.HTTPError as error:
        check_ins.send_heartbeat(f"a call to the SuperNode failed: {error}")
        return 1
    return 0


def _serve(node: SuperNode, check_ins: CheckInThread, node_config: UserConfig) -> None:
    """Return some time after a run. Starting afresh gives back TensorFlow's memory and the SuperNode's."""
    status, last = check_ins.status, -EXIT_AFTER_IDLE
    while True:
        if token := node.next_task(check_ins.cpu.starved):
            check_ins.note_progress()
            reply = node.run_task(token, client_app.app, node_config)
            check_ins.message_error = _error_in(reply) if reply else ""
            check_ins.note_progress()
            status.messages += 1
            last = time.monotonic()
        idle = time.monotonic() - last
        due_to_exit = status.messages > MAX_MESSAGES or (status.messages and idle > EXIT_AFTER_IDLE)
        if due_to_exit and not status.training and idle > BUSY_FOR:
            return
        time.sleep(BUSY_POLL if idle < BUSY_FOR else IDLE_POLL)


def _error_in(reply: Message) -> str:
    if reply.has_error():
        return str(reply.error.reason)
    sent = messages.decode_reply(payload(reply))
    return sent.reason if isinstance(sent, messages.ErrorReply) else ""


if __name__ == "__main__":
    main()
