"""A station's SuperNode, and the handing of its messages to the installed ClientApp.

Flower's own runner starts a process for each message, which would import TensorFlow every time, and runs the
bundle that the coordinator sends. This one stays warm, and never opens a bundle: it only compares it with
ours.
"""

import logging
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message
from flwr.app.user_config import UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fl5g_agent.settings import FederationSettings
from fl5g_shared.errors import StateError
from fl5g_shared.federation.flower import FlowerProcess, TaskQueue, bundle
from fl5g_shared.federation.kit import Kit
from fl5g_shared.files import write_atomically

STOP_GRACE = 3.0  # to tell the coordinator that it is going
CHANGED_BUNDLE = "the coordinator sent an app bundle that is not fl5g's own; it was not run"

log = logging.getLogger(__name__)


class SuperNode:
    def __init__(self, kit: Kit, scratch: Path, settings: FederationSettings) -> None:
        authority, key = scratch / "authority.pem", scratch / "key"
        write_atomically(authority, kit.authority.encode())
        write_atomically(key, kit.key.encode())
        self._tasks = TaskQueue(scratch, settings.runtime_host, settings.runtime_port)
        self._process = FlowerProcess(
            [
                *("flower-supernode", *self._tasks.server_options, "--superlink", kit.address),
                *("--root-certificates", authority, "--auth-supernode-private-key", key),
            ]
        )
        self.pid = self._process.pid

    def close(self) -> None:
        self._tasks.close()
        self._process.stop(STOP_GRACE)

    def next_task(self, starved: bool) -> str | None:
        """The token of a message that waits, if one does."""
        if self._process.exit_code == 0:  # Flower's answer to an HTTP 401
            raise StateError("the SuperNode was signed out, as it is when the coordinator restarts")
        if self._process.exit_code is not None:
            raise StateError(self._process.obituary())
        try:
            taken = self._tasks.take(TaskType.CLIENT_APP)
        except httpx.TimeoutException as error:
            if starved:
                return None
            raise StateError("the SuperNode stopped responding") from error
        except httpx.TransportError:  # it is still starting, or has just ended
            return None
        return taken.token if taken else None

    def carry_out(self, token: str, app: ClientApp, node_config: UserConfig) -> Message | None:
        """Reply to the task's message, and give that reply, or None if the SuperNode no longer wants one.

        It gives a task up after a minute without a heartbeat, and tells the coordinator. A starved trainer
        can spend that long within one call, such as loading TensorFlow, and must not lose that work.
        """
        interceptors = [RuntimeTokenHttpInterceptor(token)]
        with closing(
            RuntimeHttpClient.from_server_address(self._tasks.address, True, None, interceptors)
        ) as client:
            heartbeat = HeartbeatSender(lambda: _beat(client))
            heartbeat.start()
            try:
                message, context, _, fab = pull_task_input(client)
                context.node_config = node_config
                reply = _reply(app, message, context, fab.content)
                push_message(client, reply, context)
            except httpx.HTTPStatusError as error:
                if error.response.status_code != HTTPStatus.UNAUTHORIZED:
                    raise
                log.warning("the trainer took too long over a message, and sits this round out")
                return None
            finally:
                heartbeat.stop()
            push_task_output(client, None, SubStatus.COMPLETED, "")
        return reply


def _beat(client: RuntimeHttpClient) -> bool:
    """Flower's own heartbeat raises, or interrupts the process, once its task has been given up."""
    try:
        return bool(client.SendTaskHeartbeat(SendTaskHeartbeatRequest()).success)
    except httpx.HTTPError:  # it is tried again, and the reply meets whatever is still wrong then
        return False


def _reply(app: ClientApp, message: Message, context: Context, sent_bundle: bytes) -> Message:
    if sent_bundle != bundle():
        log.error(CHANGED_BUNDLE)
        return Message(Error(ErrorCode.INVALID_FAB, CHANGED_BUNDLE), reply_to=message)
    try:
        return app(message, context)
    except Exception as error:
        log.exception("a message from the coordinator could not be handled")
        reason = (
            f"the trainer raised {type(error).__name__}; see the station's log"  # its text might quote data
        )
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
