"""Child processes that die with their parent."""

import os
import signal
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
