"""Flower's app bundle (FAB), processes and APIs. No other module uses the private parts of Flower.

Its servers run with `--isolation process`, which leaves out SuperExec: that would unpack and run whatever
bundle it was sent. Its one other job, asking for the next task, is `TaskQueue`.
"""

import functools
import hashlib
import logging
import re
import secrets
import ssl
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import httpx
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, run_pb2, runtime_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fl5g_shared.cli.display import printable
from fl5g_shared.files import write_atomically
from fl5g_shared.net import free_port
from fl5g_shared.service import children

RECORD = "fl5g"  # the one record in a Flower message, and the one key in that record
CHANGED_BUNDLE = "the coordinator sent an app bundle that is not fl5g's own; it was not run"
NODE_UNAVAILABLE, MESSAGE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE, ErrorCode.MESSAGE_UNAVAILABLE
APP_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
CALL_TIMEOUT = 10.0

# The bundle has no code, only the names of the installed apps. Stations refuse any other, so its bytes must
# stay the same from one release to the next.
PYPROJECT = b"""\
[project]
name = "fl5g"
version = "1.0.0"
description = "Names the apps that fl5g installs"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fl5g"

[tool.flwr.app.components]
serverapp = "fl5g_coordinator.link.server_app:app"
clientapp = "fl5g_agent.federation.client_app:app"
"""

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ROUTINE = re.compile(
    r".{0,32}\b(INFO|WARNING)\b|For more information|Successfully installed|$"
    r"|.*ApiError:2004"  # a key that has no node yet; the gateway then gives it one
)

log = logging.getLogger(__name__)


@functools.cache
def bundle() -> bytes:
    return build_fab_from_files({"pyproject.toml": PYPROJECT})[0]


def content_of(data: bytes) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({RECORD: data})})


def allow_messages() -> None:
    """Outside a Flower run, give this process the identity that making a Message needs."""
    try:
        _ = TaskIdentity.task_id
    except RuntimeError:
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 0


def payload(message: Message) -> bytes:
    data = message.content.config_records[RECORD][RECORD]
    if not isinstance(data, bytes):
        raise TypeError("the message does not hold bytes")
    return data


def deactivation(node_id: int) -> bytes:
    """The body of the Fleet API's `deactivate-node` call."""
    return bytes(fleet_pb2.DeactivateNodeRequest(node_id=node_id).SerializeToString())


class FlowerProcess:
    """One of Flower's programs. What it prints beyond routine is logged, and its last error is kept."""

    def __init__(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name = str(command[0])
        self._log_tail: deque[str] = deque(maxlen=3)
        self._child = children.spawn(
            command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, pass_fds=pass_fds
        )
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._log_output, name=self.name, daemon=True)
        self._reader.start()

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def exit_message(self) -> str:
        self._reader.join(1)
        return f"{self.name} ended with status {self.exit_code}. {' '.join(self._log_tail)}".rstrip(". ")

    def stop(self, grace: float = 0) -> None:
        children.stop(self._child, grace)

    def _log_output(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            for raw in output:
                line = printable(_COLOUR.sub("", raw.decode(errors="replace")).rstrip())
                if not _ROUTINE.match(line):
                    log.warning("%s: %s", self.name, line)
                    if not line.startswith(" "):  # not the body of a traceback
                        self._log_tail.append(line)


class TaskQueue:
    """A Runtime API on loopback, which hands out tasks only to the holder of a secret made here."""

    def __init__(self, folder: Path, host: str, port: int, authority: bytes | None = None) -> None:
        port = free_port(host, port)
        self.address = f"{host}:{port}"
        secret, secret_file = secrets.token_bytes(32), folder / "secret"
        write_atomically(secret_file, secret)
        self.server_options = [
            *("--host", host, "--port", str(port)),
            *("--isolation", "process", "--superexec-auth-secret-file", str(secret_file)),
        ]
        signer = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._client = RuntimeHttpClient.from_server_address(self.address, not authority, authority, [signer])

    def take_client_app(self) -> str | None:
        """The token of a message that waits for the ClientApp, if one does."""
        return self._take(TaskType.CLIENT_APP).token or None

    def take_server_app(self, run_id: int) -> str | None:
        """The token for this run's ServerApp. Any other run's is thrown away."""
        while (taken := self._take(TaskType.SERVER_APP)).token:
            if taken.task.run_id == run_id:
                return str(taken.token)
        return None

    def reply(self, token: str, app: Callable[[Message, Context], Message]) -> Message:
        """Send, and return, the app's reply to a task's message. A changed bundle gets an error instead."""
        interceptors = [RuntimeTokenHttpInterceptor(token)]
        with closing(RuntimeHttpClient.from_server_address(self.address, True, None, interceptors)) as client:
            heartbeat = HeartbeatSender(lambda: _try_heartbeat(client))
            heartbeat.start()
            try:
                message, context, _, fab = pull_task_input(client)
                if fab.content == bundle():
                    reply = app(message, context)
                else:
                    log.error(CHANGED_BUNDLE)
                    reply = Message(Error(ErrorCode.INVALID_FAB, CHANGED_BUNDLE), reply_to=message)
                push_message(client, reply, context)
            finally:
                heartbeat.stop()
            push_task_output(client, None, SubStatus.COMPLETED, "")
        return reply

    def close(self) -> None:
        self._client.close()

    def _take(self, task_type: str) -> runtime_pb2.AcquireTaskResponse:
        return self._client.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[task_type]))


class ControlClient:
    """The few calls that a coordinator makes to its SuperLink."""

    def __init__(self, url: str, tls: ssl.SSLContext) -> None:
        self._url, self._tls = url, tls
        self._client = ControlHttpClient(url, verify=tls, timeout=CALL_TIMEOUT)

    def register(self, public_key: str) -> int | None:
        """Give a key a node. If it has one already, return that node's id instead."""
        for node in self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info:
            if node.public_key == public_key.encode():
                return int(node.node_id)
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key.encode()))
        return None

    def start_run(self) -> int:
        fab = fab_pb2.Fab(hash_str=hashlib.sha256(bundle()).hexdigest(), content=bundle())
        return int(self._client.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id)

    def extend_start(self, run_id: int, token: str) -> None:
        """Flower gives a ServerApp 30 s to start, too little on a busy host. Send its heartbeat till then."""
        run = self._run(run_id)
        if not run.running_at and not run.finished_at:
            signer = RuntimeTokenHttpInterceptor(token)
            with closing(
                RuntimeHttpClient(self._url, interceptors=[signer], verify=self._tls, timeout=CALL_TIMEOUT)
            ) as client:
                client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())

    def end_run(self, run_id: int) -> None:
        """Free the messages that nobody collected. Listing a run that has finished does that."""
        if not self._run(run_id).finished_at:
            self._client.StopRun(control_pb2.StopRunRequest(run_id=run_id))

    def close(self) -> None:
        self._client.close()

    def _run(self, run_id: int) -> run_pb2.Run:
        run: run_pb2.Run = self._client.ListRuns(control_pb2.ListRunsRequest(run_id=run_id)).run_dict[run_id]
        return run


def _try_heartbeat(client: RuntimeHttpClient) -> bool:
    """Flower's own heartbeat raises, or interrupts the process, once its task has been given up."""
    try:
        return bool(client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest()).success)
    except httpx.HTTPError:  # it is tried again, and the reply meets whatever is still wrong then
        return False
