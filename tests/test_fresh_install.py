"""fl5g as a new user gets it: installed with the system's Python, outside the checkout."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from fl5g_shared.net import free_port
from fl5g_shared.service import children

REPOSITORY = Path(__file__).parents[1]
NOBODY = 65534
UNPRIVILEGED = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
ENV = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "VIRTUAL_ENV"))}
ENV |= {"PATH": "/usr/bin:/bin", "PIP_COMPILE": "0"}

pytestmark = [pytest.mark.timeout(900), pytest.mark.needs("git", "/usr/bin/python3")]


def call(*command, cwd, check=True, **options):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENV, capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def folder():
    """Unlike pytest's own, one that another user can enter."""
    probe = "import ensurepip, sys; sys.exit(sys.version_info[:2] != (3, 11))"
    if call("python3", "-c", probe, cwd="/", check=False).returncode:
        pytest.skip("the docs are for a system Python 3.11 with venv, as on Debian 12")
    with tempfile.TemporaryDirectory(prefix="fl5g-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def origin(folder):
    """A repository that holds the working tree as it is now."""
    origin = folder / "origin"
    shutil.copytree(
        REPOSITORY, origin, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
    )
    committer = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in ["init"], ["add", "."], [*committer, "commit", "-m", "Test"]:
        call("git", *words, cwd=origin)
    return origin


@pytest.fixture(scope="module")
def wheel(folder, origin):
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", cwd=origin)  # by way of the sdist
    return next(folder.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def tutorial(folder, origin):
    """The folder in which every command of the tutorial has been run, and what they printed."""
    work, page = folder / "tutorial", (REPOSITORY / "docs/tutorial.md").read_text()
    work.mkdir()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S))
    given = {"FL5G_SOURCE": str(origin), "PORT": str(free_port())}
    with (folder / "tutorial.log").open("w+") as log:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=work, env=ENV | given, stdout=log, stderr=log, start_new_session=True
        )
        with suppress(subprocess.TimeoutExpired):
            shell.wait(800)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "tutorial.log").read_text()
    assert shell.wait() == 0, "\n".join([printed, *(log.read_text() for log in work.glob("*.log"))])
    return work, printed


def assert_detects_and_installs(scripts, work):
    call(scripts / "fl5g", "generate", "--out", "flows.csv", "--flows", 20000, cwd=work)
    alerts = call(scripts / "fl5g-agent", "detect", "flows.csv", cwd=work).stdout.splitlines()
    assert json.loads(alerts[0])["event_type"] == "alert"
    program = "import fl5g; print(len(fl5g.detect('flows.csv').verdicts['class']))"
    assert call(scripts / "python", "-c", program, cwd=work).stdout == "20000\n"
    call(scripts / "fl5g", "install", "agent", "--root", "root", "--environment", "/opt/fl5g", cwd=work)
    assert (work / "root/usr/local/lib/systemd/system/fl5g-agent.service").is_file()


def test_without_the_extra(folder, origin, wheel, tmp_path):
    scripts = folder / "base/bin"
    call("python3", "-m", "venv", scripts.parent, cwd=folder)
    for number, source in enumerate([wheel, f"fl5g @ git+file://localhost{origin}"]):
        (work := tmp_path / str(number)).mkdir()
        call(scripts / "pip", "uninstall", "--yes", "fl5g", cwd=work)
        call(scripts / "pip", "install", "-c", origin / "constraints.txt", source, cwd=work)
        assert_detects_and_installs(scripts, work)

    for program in "fl5g", "fl5g-agent", "fl5g-coordinator", "fl5g-replay", "fl5g-sensor":
        assert call(scripts / program, "--version", cwd=work).stdout.startswith("fl5g ")
    for program, *words in (
        ["fl5g", "demo"],
        ["fl5g", "train", "flows.csv", "--out", "model.onnx"],
        ["fl5g", "compare", "flows.csv", "../0/flows.csv", "--out", "study"],
        ["fl5g", "install", "coordinator", "--root", "root"],
        ["fl5g-agent", "join", "north.kit", "--state-dir", "north"],
        ["fl5g-coordinator", "init", "--address", "localhost:8443", "--state-dir", "hub"],
        ["fl5g-coordinator", "run", "--state-dir", "hub"],
    ):
        said = call(scripts / program, *words, cwd=work, check=False)
        assert said.returncode == 1 and "[train]" in said.stderr and "Traceback" not in said.stderr, words
    scripts.parent.chmod(0o700)
    refused = call(scripts / "fl5g", "install", "agent", "--root", "root", cwd=work, check=False)
    assert "the services could not use" in refused.stderr


def test_the_tutorial_leads_to_an_alert_and_a_round_of_two_stations(tutorial):
    work, printed = tutorial
    assert '"event_type": "alert"' in printed
    fleet = json.loads((work / "fleet.json").read_text())
    assert fleet["model_version"] > 0
    assert all("swapped to model" in (work / f"{name}.log").read_text() for name in ("north", "south"))
    assert any(set(record["trained"]) == {"north", "south"} for record in fleet["history"])


def test_with_the_extra(tutorial, origin, wheel, tmp_path):
    """The tutorial's environment has the dependencies already, so only fl5g is replaced."""
    scripts = tutorial[0] / "venv/bin"
    for number, source in enumerate([f"fl5g[train] @ git+file://localhost{origin}", f"{wheel}[train]"]):
        (work := tmp_path / str(number)).mkdir()
        call(scripts / "pip", "uninstall", "--yes", "fl5g", cwd=work)
        call(scripts / "pip", "install", "-c", origin / "constraints.txt", source, cwd=work)
        call(scripts / "fl5g-coordinator", "init", "--address", "localhost:1", "--state-dir", "hub", cwd=work)
    call(scripts / "pip", "check", cwd=work)


@contextmanager
def service(folder, scripts, role):
    """A role, started as systemd would start it, the socket that it notifies, and its `status`."""
    home = Path(tempfile.mkdtemp(dir=folder))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(home / "notify"))
        manager.settimeout(120)
        for path in (home, home / "notify") if UNPRIVILEGED else ():
            os.chown(path, NOBODY, NOBODY)
        program, state = scripts / f"fl5g-{role}", ["--state-dir", home / "state"]
        if role == "coordinator":
            call(program, "init", *state, "--address", f"127.0.0.1:{free_port()}", cwd=home, **UNPRIVILEGED)
        watched = {"NOTIFY_SOCKET": str(home / "notify"), "WATCHDOG_USEC": "1000000", "HOME": str(home)}
        child = children.spawn([program, "run", *state, "--metrics", ""], watched, cwd=home, **UNPRIVILEGED)
        try:
            yield child, manager, lambda: call(program, "status", *state, cwd=home, **UNPRIVILEGED)
        finally:
            children.stop(child, grace=30)


def next_but_feeding(manager):
    while (message := manager.recv(4096)) == b"WATCHDOG=1":
        continue
    return message


@pytest.mark.parametrize("role", ["agent", "coordinator"])
def test_the_notify_protocol_as_an_unprivileged_user(folder, tutorial, role):
    with service(folder, tutorial[0] / "venv/bin", role) as (child, manager, ask_status):
        assert manager.recv(4096) == b"READY=1"
        ask_status()
        assert Path(f"/proc/{child.pid}").stat().st_uid != 0
        assert [manager.recv(4096) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        child.send_signal(signal.SIGHUP)
        assert next_but_feeding(manager).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
        assert next_but_feeding(manager) == b"READY=1"
        child.terminate()
        assert next_but_feeding(manager) == b"STOPPING=1"
        assert child.wait() == 0
