"""The Flower app: its bundle, and how its messages hold a request or a reply.

The bundle has no code, only the names of the installed apps. Stations refuse any other, so its bytes
must stay the same from one release to the next.
"""

import functools
import logging
import re
import secrets
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.proto.runtime_pb2 import AcquireTaskRequest, AcquireTaskResponse
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fl5g_shared.cli.display import printable
from fl5g_shared.files import write_atomically
from fl5g_shared.net import free_port
from fl5g_shared.service import children

RECORD = "fl5g"  # the one record in a Flower message, and the one key in that record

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


@functools.cache
def bundle() -> bytes:
    return build_fab_from_files({"pyproject.toml": PYPROJECT})[0]


def content_of(data: bytes) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({RECORD: data})})


def payload(message: Message) -> bytes:
    data = message.content.config_records[RECORD][RECORD]
    if not isinstance(data, bytes):
        raise TypeError("the message does not hold bytes")
    return data


# MERGED fl5g_shared.federation.flower_process:
# Starting Flower's servers so that they stay within a state directory, and taking tasks from them.
#
# Both run with `--isolation process`, which leaves out SuperExec: it would unpack and run whatever bundle it
# was sent. Its one other job, asking for the next task, is `TaskQueue`.
#


_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CHATTER = re.compile(
    r".{0,32}\b(INFO|WARNING)\b|For more information|Successfully installed|$"
    r"|.*ApiError:2004"  # a key that has no node yet; the gateway then gives it one
)

log = logging.getLogger(__name__)


class FlowerProcess:
    """One of Flower's programs. What it prints beyond routine is logged, and its last error is kept."""

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> None:
        self.name = str(command[0])
        self._last_words: deque[str] = deque(maxlen=3)
        self._child = children.spawn(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.pid = self._child.pid
        self._relay = threading.Thread(target=self._relay_output, name=self.name, daemon=True)
        self._relay.start()

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def obituary(self) -> str:
        self._relay.join(1)
        return f"{self.name} ended with status {self.exit_code}. {' '.join(self._last_words)}".rstrip(". ")

    def stop(self, grace: float = 0) -> None:
        children.stop(self._child, grace)

    def _relay_output(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            for raw in output:
                line = printable(_COLOUR.sub("", raw.decode(errors="replace")).rstrip())
                if not _CHATTER.match(line):
                    log.warning("%s: %s", self.name, line)
                    if not line.startswith(" "):  # not the body of a traceback
                        self._last_words.append(line)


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

    def take(self, task_type: str) -> AcquireTaskResponse | None:
        taken = self._client.AcquireTask(AcquireTaskRequest(supported_task_types=[task_type]))
        return taken if taken.token else None

    def close(self) -> None:
        self._client.close()
