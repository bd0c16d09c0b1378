"""A station's SuperNode, whose messages go to the installed ClientApp.

Flower's own runner starts a process for each message, which would import TensorFlow every time, and runs the
bundle that the coordinator sends. This one stays loaded, and never opens a bundle: it only compares it with
ours.
"""

import logging
from functools import partial
from http import HTTPStatus
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message, UserConfig
from flwr.clientapp import ClientApp

from fl5g_agent.settings import FederationSettings
from fl5g_shared.errors import StateError
from fl5g_shared.federation.flower import APP_RAISED, FlowerProcess, TaskQueue
from fl5g_shared.federation.kit import Kit
from fl5g_shared.files import write_atomically

STOP_GRACE = 3.0  # to tell the coordinator that it is going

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
            raise StateError(self._process.exit_message())
        try:
            return self._tasks.take_client_app()
        except httpx.TimeoutException as error:
            if starved:
                return None
            raise StateError("the SuperNode stopped responding") from error
        except httpx.TransportError:  # it is still starting, or has just ended
            return None

    def run_task(self, token: str, app: ClientApp, node_config: UserConfig) -> Message | None:
        """Reply to the task's message, and give that reply, or None if the SuperNode no longer wants one.

        It gives a task up after a minute without a heartbeat, and tells the coordinator. A starved trainer
        can spend that long within one call, such as loading TensorFlow, and must not lose that work.
        """
        try:
            return self._tasks.reply(token, partial(_call, app, node_config))
        except httpx.HTTPStatusError as error:
            if error.response.status_code != HTTPStatus.UNAUTHORIZED:
                raise
            log.warning("the trainer took too long over a message, and skips this round")
            return None


def _call(app: ClientApp, node_config: UserConfig, message: Message, context: Context) -> Message:
    context.node_config = node_config
    try:
        return app(message, context)
    except Exception as error:
        log.exception("a message from the coordinator could not be handled")
        # The error's own text might quote data.
        reason = f"the trainer raised {type(error).__name__}; see the station's log"
        return Message(Error(APP_RAISED, reason), reply_to=message)
