"""State directories: where they are, which process holds one, and which user writes in it."""

import argparse
import codecs
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fl5g_shared.errors import StateError


def default_state_dir(role: str) -> Path:
    """The installed service's directory where this user may enter it, and otherwise the user's own."""
    service = Path(f"/var/lib/fl5g-{role}")
    if os.access(service, os.X_OK):
        return service
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fl5g" / role


def add_state_dir_flag(parser: argparse.ArgumentParser, role: str) -> None:
    parser.add_argument(
        "--state-dir",
        metavar="DIR",
        type=lambda text: Path(text).absolute(),
        default=default_state_dir(role),
        help=f"the {role}'s state directory (default: %(default)s)",
    )


@contextmanager
def hold(directory: Path) -> Iterator[None]:
    """Make the directory if need be, and be the only instance that runs in it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (directory / "lock").open("a") as lock:
        if not _lock(lock.fileno(), fcntl.LOCK_EX):
            time.sleep(0.1)  # `is_held` takes the lock for an instant
            if not _lock(lock.fileno(), fcntl.LOCK_EX):
                raise StateError(f"{directory} is in use by another process; stop it or use --state-dir")
        yield


def is_held(directory: Path) -> bool:
    try:
        with (directory / "lock").open() as lock:
            return not _lock(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def as_owner(directory: Path) -> Iterator[None]:
    """Under sudo, act as the directory's owner, so that the service can use whatever is written."""
    if os.geteuid() != 0 or not directory.exists():
        yield
        return
    codecs.lookup("utf-8-sig")  # loaded on first use, and the owner may not be able to read root's Python
    owner, group = directory.stat(), os.getegid()
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)


def become_owner(directory: Path) -> None:
    """Become the directory's owner permanently, for a service that root starts by hand."""
    if os.geteuid() == 0 and directory.exists() and (owner := directory.stat()).st_uid:
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)
