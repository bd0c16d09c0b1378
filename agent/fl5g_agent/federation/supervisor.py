"""Keeps a joined station's trainer running. The detecting process holds no more of the federation."""

import importlib.util
import logging
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from fl5g_agent.federation import client
from fl5g_agent.settings import FederationSettings
from fl5g_shared.cli.command import NEEDS_TRAIN
from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.federation.kit import Kit
from fl5g_shared.service import children
from fl5g_shared.service.backoff import Backoff
from fl5g_shared.service.children import fresh_scratch
from fl5g_shared.service.cpu_usage import CpuMonitor

TICK = 0.5
HEARTBEAT_TIMEOUT = 60.0  # not counting waits for a core
STOP_GRACE = 5.0
MAX_PAUSE = 30.0
OOM_SCORE_ADJ = "1000"  # first to go when memory runs out
STARVED = (
    "the trainer is starved of CPU, with under a fifth of a core; it carries on, and skips any round "
    "whose deadline it misses"
)

log = logging.getLogger(__name__)


class TrainerStatus(msgspec.Struct):
    """The trainer's heartbeat to the agent: a line of JSON every second or so."""

    connected: bool = False
    last_contact: float | None = None
    certificate_expires: float | None = None
    training: bool = False
    pinned: bool = False
    messages: int = 0
    stalled: bool = False
    labels_refused: str | None = None  # why the coordinator dropped this station's update
    error: str | None = None


class TrainerSupervisor:
    """Idle until the station has joined. The SuperNode is the trainer's child, so they restart together."""

    def __init__(self, state_dir: Path, settings: FederationSettings, initial: Path | None = None) -> None:
        """`initial` is the model that the agent runs until the federation delivers one."""
        self._initial = initial
        self._state_dir = state_dir.absolute()
        self._settings = settings
        self._kit: Kit | None = None
        self._status = TrainerStatus()
        self._starved = False  # a trainer that is starting, or loading TensorFlow, cannot say so itself
        self._restarts = 0
        self._last_failure: str | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="federation")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def status(self) -> dict[str, Any]:
        kit = self._kit
        if kit is None:
            return {"joined": False, "error": self._status.error}
        return {
            **{"joined": True, "name": kit.name, "coordinator": kit.address},
            **msgspec.structs.asdict(self._status),
            "error": self._status.error or (STARVED if self._starved else None),
            **{"restarts": self._restarts, "last_failure": self._last_failure},
        }

    def _supervise(self) -> None:
        report = partial(log.error, "%s; detection goes on, and training will be tried again")
        backoff = Backoff(2 * TICK, MAX_PAUSE, report)
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                self._kit = client.joined(self._state_dir)
                if self._kit:
                    self._run_trainer()
                else:
                    self._status = TrainerStatus()
                backoff.reset()
            except (Fl5gError, OSError, msgspec.DecodeError) as error:
                if time.monotonic() - started > MAX_PAUSE:
                    backoff.reset()
                backoff.fail(error)
                self._last_failure = str(error)
                self._status = TrainerStatus(last_contact=self._status.last_contact, error=str(error))
                self._restarts += 1
            self._stopping.wait(backoff.pause or TICK)

    def _run_trainer(self) -> None:
        """Return when the trainer exits with 0, the kit changes or the agent stops. Otherwise raise."""
        if importlib.util.find_spec("flwr") is None:
            raise StateError(f"the station has joined a federation, but {NEEDS_TRAIN}")
        scratch = client.kit_file(self._state_dir).with_name("scratch")
        nice = str(self._settings.nice)
        command: list[str | Path] = [
            *("nice", "-n", nice, "choom", "-n", OOM_SCORE_ADJ, "--"),
            *(sys.executable, "-P", "-m", "fl5g_agent.federation.trainer", self._state_dir),
            *("--settings", msgspec.json.encode(self._settings).decode()),
            *(("--initial", self._initial) if self._initial else ()),
        ]
        trainer = children.spawn(command, fresh_scratch(scratch), stdout=subprocess.PIPE, bufsize=0)
        with suppress(OSError):  # only some kernels share out time by session, where nice alone does nothing
            Path(f"/proc/{trainer.pid}/autogroup").write_text(nice)
        with trainer:
            try:
                self._monitor(trainer)
            finally:
                self._starved = False
                trainer.send_signal(signal.SIGCONT)
                children.stop(trainer, STOP_GRACE)

    def _monitor(self, trainer: subprocess.Popen[bytes]) -> None:
        assert trainer.stdout
        cpu = CpuMonitor(trainer.pid)
        heard = cpu.latest
        while not self._stopping.is_set() and client.joined(self._state_dir) == self._kit:
            readable = select.select([trainer.stdout], [], [], TICK)[0]
            now, self._starved = cpu.sample(), cpu.starved
            if readable:
                if not (lines := trainer.stdout.read(2**16).splitlines()):
                    return self._explain_exit(trainer.wait())
                self._status, heard = msgspec.json.decode(lines[-1], type=TrainerStatus), now
                self._last_failure = self._status.error or self._last_failure
            if self._status.stalled:
                raise StateError("the SuperNode stopped asking for messages")
            if now.since(heard) > HEARTBEAT_TIMEOUT:
                raise StateError("the trainer stopped responding")
        return None

    def _explain_exit(self, code: int) -> None:
        if code < 0:
            raise StateError(f"the trainer was killed by signal {-code}")
        if code > 0:
            raise StateError(self._status.error or f"the trainer ended with status {code}")
