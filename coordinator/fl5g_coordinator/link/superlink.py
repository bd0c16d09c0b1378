"""Keeps a SuperLink running on loopback, with at most one run on it.

A SuperLink keeps its state in memory. All that must last is in the coordinator's own files, so it can be
replaced at any time: its nodes are registered again as they come back.
"""

import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx
import msgspec

from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.link.notices import GatewayNotices
from fl5g_coordinator.schedule import RunType
from fl5g_coordinator.settings import LearningSettings
from fl5g_shared.errors import StateError
from fl5g_shared.federation.flower import ControlClient, FlowerProcess, TaskQueue
from fl5g_shared.files import write_atomically
from fl5g_shared.net import Address
from fl5g_shared.service.cpu_usage import CpuMonitor

HOST = "127.0.0.1"
VARIABLE = "FL5G_ORDER"
CHECK_EVERY = 5.0
SILENCE = 60.0  # a SuperLink that does not respond for this long, not counting waits for a core, is frozen
RESTART_PAUSE = 2.0
MAX_RUNS = 100  # Flower keeps every run's record and log, and every node's; a new SuperLink forgets them


class RunConfig(msgspec.Struct, frozen=True):
    """For the ServerApp alone. Flower's own run configuration would be sent to every station."""

    run_type: RunType = msgspec.field(name="errand")
    state_dir: str
    deadline: float
    learning: LearningSettings

    def environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        return msgspec.json.decode(environment[VARIABLE], type=cls)


class LoopbackTls:
    """Flower checks node keys only over TLS. This certificate lives as long as the coordinator's process."""

    def __init__(self, scratch: Path) -> None:
        signer = pki.new_authority("loopback")
        self.authority = pki.without_key(signer)
        self.authority_file, self.server_file = scratch / "loopback-ca.pem", scratch / "loopback.pem"
        write_atomically(self.authority_file, self.authority)
        write_atomically(self.server_file, pki.issue(signer, HOST, pki.AUTHORITY_DAYS))
        self.context = ssl.create_default_context(cadata=self.authority.decode())


class SuperLink:
    def __init__(self, scratch: Path, tls: LoopbackTls) -> None:
        self._tls, self._token_file = tls, scratch / "token"
        self._tasks = TaskQueue(scratch, HOST, 0, tls.authority)
        self.address = Address.parse(self._tasks.address)
        self.url = f"https://{self._tasks.address}"
        self.process = FlowerProcess(
            [
                *("flower-superlink", *self._tasks.server_options),
                *("--ssl-ca-certfile", tls.authority_file),
                *("--ssl-certfile", tls.server_file, "--ssl-keyfile", tls.server_file),
                *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
            ]
        )
        self.runs = 0
        self.control = ControlClient(self.url, tls.context)

    def responds(self) -> bool:
        try:
            return httpx.get(f"{self.url}/health", verify=self._tls.context, timeout=2).is_success
        except httpx.TransportError:
            return False

    def submit(self, config: RunConfig, notices: GatewayNotices) -> tuple[int, FlowerProcess]:
        """Start a run of our own bundle, and the ServerApp for it. No other run is ever given a process."""
        run_id = self.control.start_run()
        self.runs += 1
        if (token := self._tasks.take_server_app(run_id)) is None:
            raise StateError("the SuperLink did not hand over the run")
        write_atomically(self._token_file, token.encode())  # anyone can read a command line
        command: list[str | Path] = [
            *("flwr-serverapp", "--runtime-api-address", self._tasks.address),
            *("--root-certificates", self._tls.authority_file, "--token-file", self._token_file),
        ]
        env = config.environment() | notices.environment()
        return run_id, FlowerProcess(command, env, pass_fds=[notices.server_app_end.fileno()])

    def extend_start(self, run_id: int) -> None:
        self.control.extend_start(run_id, self._token_file.read_text())

    def stop(self) -> None:
        self.process.stop()
        self.control.close()
        self._tasks.close()


@dataclass
class ActiveRun:
    id: int
    config: RunConfig
    server_app: FlowerProcess


class SuperLinkSupervisor:
    """Only `link` and `notices` are for other threads. `link` is None while no SuperLink responds."""

    def __init__(self, scratch: Path) -> None:
        self.tls = LoopbackTls(scratch)
        self.notices = GatewayNotices()
        self.link: SuperLink | None = None
        self.run: ActiveRun | None = None
        self._scratch = scratch
        self._started: SuperLink | None = None
        self._cpu = CpuMonitor()
        self._responded = self._cpu.latest
        self._next_check = 0.0

    def poll(self) -> None:
        """Raise if the SuperLink has failed; a later call starts another."""
        now = time.monotonic()
        if self._started and self._started.process.exit_code is not None:
            self._fail(self._started.process.exit_message())
        if now < self._next_check:
            return
        if self._started is None:
            self._started = SuperLink(self._scratch, self.tls)
            self._cpu = CpuMonitor(self._started.process.pid)
            self._responded = self._cpu.latest
        elif self._started.runs >= MAX_RUNS and self.run is None:
            self.close()
        elif self._started.responds():
            self.link = self._started
            self._responded, self._next_check = self._cpu.sample(), now + CHECK_EVERY
            if self.run:
                self.link.extend_start(self.run.id)
        elif self._cpu.sample().since(self._responded) > SILENCE:
            self._fail("the SuperLink stopped responding")

    def start_run(self, config: RunConfig) -> None:
        assert self.link
        run_id, server_app = self.link.submit(config, self.notices)
        self.run = ActiveRun(run_id, config, server_app)

    def end_run(self) -> None:
        if run := self.run:
            self.run = None
            run.server_app.stop()
            if self.link:
                self.link.control.end_run(run.id)

    def close(self) -> None:
        self.link = None
        self.end_run()
        if self._started:
            self._started.stop()
            self._started = None

    def _fail(self, reason: str) -> None:
        self.close()
        self._next_check = time.monotonic() + RESTART_PAUSE
        raise StateError(f"{reason}; starting another")
