"""Bounded reads, atomic writes, locking a folder, and noticing that a file has changed."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fl5g_shared.errors import ConfigError


def read_limited(path: Path, limit: int) -> bytes:
    """Read a user's file. One that is over the limit gives a byte more, for the caller to refuse."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace a file so that a reader, or a restart after a power cut, sees the old or the new one whole."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_new_file(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read. Refuse to overwrite one."""
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        raise ConfigError(f"{path} exists; choose a new file")
    try:
        write_atomically(path, content)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on a folder, waiting for it if need be."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen: tuple[int, int, int] | None = None

    def changed(self) -> bool:
        """Whether it has appeared, changed or gone since the last call."""
        before = self._seen
        try:
            found = self.path.stat()
            self._seen = found.st_ino, found.st_mtime_ns, found.st_size
        except OSError:
            self._seen = None
        return self._seen != before
