"""Running the installed commands as a user would."""

import json
import subprocess
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path

from fl5g_shared.errors import StateError
from fl5g_shared.service import children, status_socket

SCRIPTS = Path(sysconfig.get_path("scripts"))


def run(program, *args, check=True, **options):
    done = subprocess.run([SCRIPTS / program, *map(str, args)], capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


@contextmanager
def running(program, *args, **options):
    child = children.spawn([program, *map(str, args)], **options)
    try:
        yield child
    finally:
        children.stop(child, grace=30)


def wait_for(condition, timeout=60, every=0.1):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(every)
    return value


def status(state_dir, program="fl5g-agent"):
    """What `status --json` prints, or {} while nothing runs there."""
    done = run(program, "status", "--state-dir", state_dir, "--json", check=False)
    return json.loads(done.stdout) if done.returncode == 0 else {}


def _answers(state_dir):
    """Without the command, whose starts would cost as much as the agent's."""
    try:
        return status_socket.ask(Path(state_dir), "agent")
    except StateError:
        return {}


@contextmanager
def agent(state_dir, *args, **options):
    """An agent that is ready for flows."""
    with running("fl5g-agent", "run", "--state-dir", state_dir, *args, **options) as child:
        wait_for(lambda: child.poll() is not None or _answers(state_dir))
        assert child.poll() is None, "the agent did not start"
        yield child
