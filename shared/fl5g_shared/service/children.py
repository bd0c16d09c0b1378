"""Child processes and threads that end with their parent, and a scratch folder for them."""

import os
import shutil
import signal
import subprocess
import sysconfig
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any


def spawn(
    command: Sequence[str | os.PathLike[str]], env: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a child in its own process group, with this environment's scripts first on its PATH.

    The kernel kills the child when the *thread* that started it ends, so call this from one that lasts.
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), "/usr/sbin"])
    return subprocess.Popen(
        ["setpriv", "--pdeathsig", "KILL", "--", *command],
        env={**os.environ, "PATH": path, **(env or {})},
        start_new_session=True,
        **{"stdin": subprocess.DEVNULL, **options},
    )


def stop(child: subprocess.Popen[bytes], grace: float = 10) -> None:
    """Ask a child to end, then kill whatever is left of its process group."""
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(grace)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def fresh_scratch(folder: Path) -> dict[str, str]:
    """Empty the folder, and give an environment in which Flower and Keras write there and use no proxy."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(mode=0o700)
    return {
        **dict.fromkeys(["FLWR_HOME", "KERAS_HOME", "MPLCONFIGDIR", "TMPDIR"], str(folder)),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "*"),
        "OMP_NUM_THREADS": "1",
        "FLWR_LOG_LEVEL": "ERROR",
        "PYTHONUNBUFFERED": "1",
    }


def in_background(work: Callable[[], None]) -> Future[None]:
    """Run in a daemon thread. Unlike an executor's, it may block on a pipe and not hold up the exit."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001  (raised where the result is asked for)
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return outcome
