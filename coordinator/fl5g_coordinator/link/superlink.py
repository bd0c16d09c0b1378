"""What the coordinator tells its ServerApp. A run's own configuration would be sent to every station."""

import hashlib
import ssl
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx
import msgspec
from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.run_pb2 import Run
from flwr.proto.runtime_pb2 import SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.schedule import RunType
from fl5g_coordinator.settings import LearningSettings
from fl5g_shared.errors import StateError
from fl5g_shared.federation.flower import FlowerProcess, TaskQueue, bundle
from fl5g_shared.files import write_atomically
from fl5g_shared.service.cpu_usage import CpuMonitor

VARIABLE = "FL5G_ORDER"


class RunConfig(msgspec.Struct, frozen=True):
    errand: RunType
    state_dir: str
    deadline: float
    learning: LearningSettings

    def environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        return msgspec.json.decode(environment[VARIABLE], type=cls)


# MERGED fl5g_coordinator.link.superlink:
# The SuperLink, on loopback, and the few Control API calls that the coordinator makes to it.
#
# It keeps its state in memory. All that must last is in the coordinator's own files, so a SuperLink can be
# replaced at any time: its nodes are registered again as they come back.
#


HOST = "127.0.0.1"
CALL_TIMEOUT = 10.0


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
        self._control = ControlHttpClient(self.url, verify=tls.context, timeout=CALL_TIMEOUT)

    def responds(self) -> bool:
        try:
            return httpx.get(f"{self.url}/health", verify=self._tls.context, timeout=2).is_success
        except httpx.TransportError:
            return False

    def register(self, public_key: str) -> int | None:
        """Give a key a node. If it has one already, give that node's id instead."""
        for node in self._control.ListNodes(control_pb2.ListNodesRequest()).nodes_info:
            if node.public_key == public_key.encode():
                return int(node.node_id)
        self._control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key.encode()))
        return None

    def submit(self, env: dict[str, str]) -> tuple[int, FlowerProcess]:
        """Start a run of our own bundle, and the ServerApp for it. No other run is ever given a process."""
        fab = Fab(hash_str=hashlib.sha256(bundle()).hexdigest(), content=bundle())
        run_id = self._control.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id
        self.runs += 1
        while taken := self._tasks.take(TaskType.SERVER_APP):
            if taken.task.run_id == run_id:
                write_atomically(self._token_file, taken.token.encode())  # anyone can read a command line
                command: list[str | Path] = [
                    *("flwr-serverapp", "--runtime-api-address", self._tasks.address),
                    *("--root-certificates", self._tls.authority_file, "--token-file", self._token_file),
                ]
                return run_id, FlowerProcess(command, env)
        raise StateError("the SuperLink did not hand over the run")

    def extend_start(self, run_id: int) -> None:
        """Flower gives a ServerApp 30 s to start, too little on a busy host. Send its heartbeat till then."""
        run = self._run(run_id)
        if not run.running_at and not run.finished_at:
            signer = RuntimeTokenHttpInterceptor(self._token_file.read_text())
            client = RuntimeHttpClient(
                self.url, interceptors=[signer], verify=self._tls.context, timeout=CALL_TIMEOUT
            )
            with closing(client):
                client.SendTaskHeartbeat(SendTaskHeartbeatRequest())

    def end(self, run_id: int) -> None:
        """Free the messages that nobody collected. Listing a run that has finished does that."""
        if not self._run(run_id).finished_at:
            self._control.StopRun(control_pb2.StopRunRequest(run_id=run_id))

    def stop(self) -> None:
        self.process.stop()
        self._control.close()
        self._tasks.close()

    def _run(self, run_id: int) -> Run:
        run: Run = self._control.ListRuns(control_pb2.ListRunsRequest(run_id=run_id)).run_dict[run_id]
        return run


# MERGED fl5g_coordinator.link.keeper:
# Keeps a SuperLink running, and at most one run on it.


CHECK_EVERY = 5.0
SILENCE = 60.0  # a SuperLink that does not respond for this long, not counting waits for a core, is frozen
RESTART_PAUSE = 2.0
MAX_RUNS = 100  # Flower keeps every run's record and log, and every node's; a new SuperLink forgets them


@dataclass
class ActiveRun:
    id: int
    order: RunConfig
    server_app: FlowerProcess


class SuperLinkSupervisor:
    """Only `link` is for other threads. It is None while no SuperLink responds."""

    def __init__(self, scratch: Path) -> None:
        self.tls = LoopbackTls(scratch)
        self.link: SuperLink | None = None
        self.run: ActiveRun | None = None
        self._scratch = scratch
        self._started: SuperLink | None = None
        self._cpu = CpuMonitor()
        self._responded = self._cpu.latest
        self._next_check = 0.0

    def tend(self) -> None:
        """Raise if the SuperLink has failed; a later call starts another."""
        now = time.monotonic()
        if self._started and self._started.process.exit_code is not None:
            self._fail(self._started.process.obituary())
        if now < self._next_check:
            return
        if self._started is None:
            self._started = SuperLink(self._scratch, self.tls)
            self._cpu = CpuMonitor(self._started.process.pid)
            self._responded = self._cpu.latest
        elif self._started.runs >= MAX_RUNS and self.run is None:
            self.close()
        elif self._started.responds():
            self.link, self._responded, self._next_check = (
                self._started,
                self._cpu.sample(),
                now + CHECK_EVERY,
            )
            if self.run:
                self.link.extend_start(self.run.id)
        elif self._cpu.sample().since(self._responded) > SILENCE:
            self._fail("the SuperLink stopped responding")

    def start_run(self, order: RunConfig) -> None:
        assert self.link
        run_id, server_app = self.link.submit(order.environment())
        self.run = ActiveRun(run_id, order, server_app)

    def end_run(self) -> None:
        if run := self.run:
            self.run = None
            run.server_app.stop()
            if self.link:
                self.link.end(run.id)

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
