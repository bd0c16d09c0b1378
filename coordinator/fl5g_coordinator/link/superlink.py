"""The SuperLink, on loopback, and the few Control API calls that the coordinator makes to it.

It keeps its state in memory. All that must last is in the coordinator's own files, so a SuperLink can be
replaced at any time: its nodes are registered again as they come back.
"""

import hashlib
import ssl
from contextlib import closing
from pathlib import Path

import httpx
from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.run_pb2 import Run
from flwr.proto.runtime_pb2 import SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fl5g_coordinator.enrolment import certificates
from fl5g_shared.errors import StateError
from fl5g_shared.federation.bundle import bundle
from fl5g_shared.federation.flower_process import FlowerProcess, TaskQueue
from fl5g_shared.process.state import write_atomically

HOST = "127.0.0.1"
CALL_TIMEOUT = 10.0


class LoopbackTls:
    """Flower checks node keys only over TLS. This certificate lives as long as the coordinator's process."""

    def __init__(self, scratch: Path) -> None:
        signer = certificates.new_authority("loopback")
        self.authority = certificates.without_key(signer)
        self.authority_file, self.server_file = scratch / "loopback-ca.pem", scratch / "loopback.pem"
        write_atomically(self.authority_file, self.authority)
        write_atomically(self.server_file, certificates.issue(signer, HOST, certificates.AUTHORITY_DAYS))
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
