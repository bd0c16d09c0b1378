"""Asking a running agent or coordinator how it is. Its main loop answers, so the counters agree."""

import functools
import json
import logging
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fl5g_shared.cli.display import Status
from fl5g_shared.errors import StateError
from fl5g_shared.net import socket_path
from fl5g_shared.service.state import is_held

ANSWER_SECONDS = 10
HANDOVER_SECONDS = 0.05
HANDOVER_RATE = 200_000  # bytes a second; a large fleet's status does not fit in the socket's buffer
QUESTION_SECONDS, QUESTION_BYTES, QUESTION_TRIES = 0.005, 256, 5
FAILURE_PAUSE = 0.005

log = logging.getLogger(__name__)


@contextmanager
def listening(state_dir: Path) -> Iterator[socket.socket]:
    path = _path(state_dir)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path(path))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        yield listener
    path.unlink(missing_ok=True)


def answer(
    listener: socket.socket, status: Callable[[], Status], reply: Callable[[str], Status] | None = None
) -> None:
    """Answer one caller and hang up, so that no connection stays open. With no question, send the status."""
    try:
        with listener.accept()[0] as connection:
            connection.settimeout(HANDOVER_SECONDS)
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            if reply and poller.poll(1000 * QUESTION_SECONDS) and (asked := connection.recv(QUESTION_BYTES)):
                found = {"answer": reply(asked.decode(errors="replace"))}
            else:
                found = status()
            data = json.dumps(found).encode()
            connection.settimeout(min(HANDOVER_SECONDS + len(data) / HANDOVER_RATE, ANSWER_SECONDS / 2))
            connection.sendall(data)
    except (ConnectionError, TimeoutError, BlockingIOError):  # whoever asked has gone
        pass
    except OSError as error:  # out of descriptors, most likely; the caller stays queued
        _report(error.strerror, time.monotonic() // 60)
        time.sleep(FAILURE_PAUSE)


def put_question(state_dir: Path, role: str, question: str) -> Status:
    """The main loop hardly waits for a question, so one that comes late is put again."""
    for _ in range(QUESTION_TRIES - 1):
        with suppress(StateError, KeyError):
            return dict(ask(state_dir, role, question, ANSWER_SECONDS / QUESTION_TRIES)["answer"])
    if "answer" not in (found := ask(state_dir, role, question, ANSWER_SECONDS / QUESTION_TRIES)):
        raise StateError(f"the {role} in {state_dir} runs an older release; restart it")
    return dict(found["answer"])


def ask(state_dir: Path, role: str, question: str = "", seconds: float = ANSWER_SECONDS) -> Status:
    if not is_held(state_dir):
        raise StateError(f"no {role} is running in {state_dir}")
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as reply:
            connection.settimeout(seconds)
            connection.connect(socket_path(_path(state_dir)))
            if question:
                connection.sendall(question.encode())
            connection.shutdown(socket.SHUT_WR)
            return dict(json.load(reply))
    except (OSError, ValueError) as error:
        raise StateError(
            f"the {role} in {state_dir} does not answer; it is starting, stopping or stuck"
        ) from error


@functools.lru_cache(maxsize=1)
def _report(cause: str, _minute: float) -> None:
    log.warning("cannot answer a request for the status: %s", cause)


def _path(state_dir: Path) -> Path:
    return state_dir / "control.sock"
