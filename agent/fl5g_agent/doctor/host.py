"""Checks of files and programs, which need no running agent."""

import os
import shlex
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fl5g_agent.doctor.finding import Finding, fail, ok, warn
from fl5g_agent.model_shelf import ModelShelf
from fl5g_agent.settings import AgentSettings
from fl5g_shared.capture import argus
from fl5g_shared.errors import Fl5gError
from fl5g_shared.learning.model import SHIPPED, load_live
from fl5g_shared.process import config, state

LEAST_FREE, LOW_FREE = 200e6, 1e9  # bytes


def configuration(path: Path | None, state_dir: Path) -> tuple[AgentSettings, Finding]:
    """The settings, or the defaults if they cannot be read, so that the other checks can go on."""
    if path is None:
        return AgentSettings(), ok("configuration", "the defaults; name a file with --config")
    try:
        settings = config.load(AgentSettings, path)
        with state.as_owner(state_dir):
            path.read_bytes()
    except Fl5gError as error:
        fix = "correct the file; a running agent keeps its settings, but would not start again"
        return AgentSettings(), fail("configuration", error, fix)
    except OSError as error:
        fix = "make the file readable by the agent's user, or name another with --config"
        return AgentSettings(), fail("configuration", error, fix)
    return settings, ok("configuration", str(path))


def argus_runs(*, needed: bool) -> Finding:
    try:
        programs = [argus.locate(name) for name in ("argus", "ra")]
        argus.try_out()
        return ok("argus", " and ".join(programs))
    except (Fl5gError, OSError) as error:
        fix = "sudo apt install --reinstall argus-server argus-client; a sensor and packet captures need them"
        return (fail if needed else warn)("argus", error, fix)


def permissions(state_dir: Path) -> Finding:
    folder, quoted = state_dir.stat(), shlex.quote(str(state_dir))
    closing, exposed = f"chmod 700 {quoted}", False
    for path, found in _entries(state_dir):
        if found.st_uid != folder.st_uid:
            fix = f"sudo chown -R --reference={quoted} {quoted}"
            return fail("permissions", f"{path} does not belong to the owner of {state_dir}", fix)
        if not found.st_mode & stat.S_IRUSR or (path.is_dir() and not found.st_mode & stat.S_IWUSR):
            return fail("permissions", f"the agent cannot use {path}", f"chmod -R u+rwX {quoted}")
        exposed |= path.parent == state_dir and bool(found.st_mode & stat.S_IROTH)
    if folder.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        return fail("permissions", f"the agent cannot write in {state_dir}", closing)
    if folder.st_mode & stat.S_IWOTH or (exposed and folder.st_mode & stat.S_IXOTH):
        return fail("permissions", f"other users can read or change files in {state_dir}", closing)
    if folder.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return warn("permissions", f"other users can enter {state_dir}", closing)
    return ok("permissions", f"{state_dir} is its owner's alone")


def _entries(state_dir: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in state_dir.rglob("*"):
        with suppress(FileNotFoundError, PermissionError):  # files come and go while the agent runs
            if not path.is_symlink():
                yield path, path.stat()


def disk(state_dir: Path) -> Finding:
    if os.statvfs(state_dir).f_flag & os.ST_RDONLY:
        return fail("disk", f"{state_dir} is on a read-only file system", "check the disk, and remount it")
    free = shutil.disk_usage(state_dir).free
    detail = f"{free / 1e9:.1f} GB free for {state_dir}"
    if free >= LOW_FREE:
        return ok("disk", detail)
    fix = "free space: on a full disk, labels, history, new models and undelivered alerts are not kept"
    return (fail if free < LEAST_FREE else warn)("disk", detail, fix)


def model(state_dir: Path, initial: Path | None) -> Finding:
    current = ModelShelf(state_dir).current
    path, fix = SHIPPED, "install fl5g again"
    try:
        load_live(path)
        if initial:
            path, fix = initial, "set `model` to a live-profile model from `fl5g train`, or remove the key"
            load_live(path)
        if current.exists():
            path, fix = current, f"delete {current}; a federation delivers its model again"
        return ok("model", f"version {load_live(path).info.version} loads from {path}")
    except (Fl5gError, OSError) as error:
        return fail("model", error, fix)


def firewall() -> Finding:
    with suppress(FileNotFoundError):
        listing = subprocess.run(
            ["/usr/sbin/nft", "list", "chain", "ip", "fl5g", "output"], capture_output=True
        )
        if b"reject" in listing.stdout:
            return ok("firewall", "other users cannot reach the SuperNode")
    fix = "sudo systemctl reload-or-restart fl5g-agent"
    return fail("firewall", "the rule that keeps other users from the SuperNode is not loaded", fix)
