"""Starting Flower's servers so that they stay within a state directory, and taking tasks from them.

Both run with `--isolation process`, which leaves out SuperExec: it would unpack and run whatever bundle it
was sent. Its one other job, asking for the next task, is `TaskQueue`.
"""

import logging
import re
import secrets
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from flwr.proto.runtime_pb2 import AcquireTaskRequest, AcquireTaskResponse
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fl5g_shared.process import supervision
from fl5g_shared.process.display import printable
from fl5g_shared.process.ports import free_port
from fl5g_shared.process.state import write_atomically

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
        self._child = supervision.spawn(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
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
        supervision.stop(self._child, grace)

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
