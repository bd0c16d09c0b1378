"""Running a function in a process of its own.

Training holds TensorFlow to one thread and hides GPUs from it, so that a seed gives one model, and Flower
sets up its own logging. Neither can be undone, so neither may happen in the caller's process.
"""

import importlib.util
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from fl5g._logs import collected_warnings
from fl5g_shared import errors
from fl5g_shared.cli.command import LOGGERS, NEEDS_TRAIN, TRAIN_MODULES
from fl5g_shared.errors import ConfigError, MissingExtraError
from fl5g_shared.service import children

P = ParamSpec("P")
T = TypeVar("T")

MAX_OUTPUT = 4000  # of what a worker printed, in characters, when it has died

log = logging.getLogger("fl5g_lab.worker")


def in_worker(function: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
    """The worker's log records, result and exception become this process's."""
    if absent := sorted(name for name in TRAIN_MODULES if importlib.util.find_spec(name) is None):
        raise MissingExtraError(f"{absent[0]} is not installed; {NEEDS_TRAIN}")
    import cloudpickle  # unlike pickle, it can send a class that a notebook defines

    try:
        job = cloudpickle.dumps((function, args, options))
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(f"an argument cannot be copied to the training process: {error}") from error
    ours, theirs = Pipe()
    with ours, theirs, tempfile.TemporaryDirectory(prefix="fl5g-") as scratch, collected_warnings():
        output = Path(scratch, "output")
        with output.open("wb") as file:
            child = children.spawn(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                {
                    "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
                    "OPENBLAS_NUM_THREADS": "1",
                    "TMPDIR": scratch,
                },
                stdin=None,
                stdout=file,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        try:
            theirs.close()
            ours.send_bytes(job)
            outcome = _outcome(ours)
        except (EOFError, ConnectionError):
            status, printed = child.wait(), output.read_text(errors="replace")[-MAX_OUTPUT:]
            raise RuntimeError(f"the training process ended with status {status}\n{printed}") from None
        finally:
            children.stop(child)
        if printed := output.read_text(errors="replace").strip():
            log.info("the training process printed:\n%s", printed)
    if isinstance(outcome, Exception):
        raise outcome
    return cast(T, outcome)


def _outcome(connection: Connection) -> object:
    while isinstance(message := connection.recv(), logging.LogRecord):
        if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
            logger.handle(message)
    return message


class _ToCaller(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        cast(Connection, self.queue).send(record)


def serve(descriptor: int) -> None:
    """The worker's side."""
    connection = Connection(descriptor)
    for name in LOGGERS:
        logging.getLogger(name).addHandler(_ToCaller(cast(Any, connection)))
        logging.getLogger(name).setLevel(logging.INFO)
    try:
        try:
            function, args, options = pickle.loads(connection.recv_bytes())
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"an argument cannot be imported in the training process: {error}") from error
        outcome = function(*args, **options)
    except Exception as error:  # noqa: BLE001  (raised again by the caller)
        outcome = _portable(error)
    sys.stdout.flush()
    connection.send(outcome)


def _portable(error: Exception) -> Exception:
    """Of a class that the caller has without importing more."""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ in ("builtins", errors.__name__))
    plain = error if kind is type(error) else kind(str(error))
    if not isinstance(plain, errors.Fl5gError | OSError):
        plain.add_note("In the training process:\n" + "".join(traceback.format_exception(error)))
    return plain
