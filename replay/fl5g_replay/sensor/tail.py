"""The bytes that are added to a log file, across its rotations."""

import gzip
import logging
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fl5g_shared.errors import InputError

READ_BYTES = 1 << 20
KNOWN_BYTES = 4096  # the last that were read, by which a truncation and the log's copy are recognised
COPY_SECONDS = 2  # a copy is no older than what it holds, give or take a file system's coarse times

log = logging.getLogger(__name__)


class Tail:
    """One open file, which stays readable when it is renamed or deleted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
        self._status = os.fstat(self._file.fileno())
        self._offset, self._known = 0, b""
        if not stat.S_ISREG(self._status.st_mode):
            self.close()
            raise InputError("it is not a regular file")

    def close(self) -> None:
        self._file.close()

    def is_file(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, self._status)

    def skip_to_end(self) -> bytes:
        """Go to the end of the last whole line. Return the first of the lines that were skipped."""
        start = max(self._status.st_size - READ_BYTES, 0)
        last = self._at(start, READ_BYTES)
        last = last[: last.rfind(b"\n") + 1]
        self._offset, self._known = start + len(last), last[-KNOWN_BYTES:]
        first = self._at(0, min(self._offset, READ_BYTES))
        return first[: first.rfind(b"\n") + 1]

    def read(self) -> Iterator[bytes]:
        """Some of what is new, if anything is. An empty piece says that the file has begun again."""
        status = os.fstat(self._file.fileno())
        data = self._at(self._offset - len(self._known), len(self._known) + READ_BYTES)
        if not data.startswith(self._known):
            yield from self._rest_of_copy()
            self._offset, self._known = 0, b""
            yield b""
        elif new := data[len(self._known) :]:
            self._status = status
            yield self._advance(new)

    def _advance(self, new: bytes) -> bytes:
        self._offset += len(new)
        self._known = (self._known + new[-KNOWN_BYTES:])[-KNOWN_BYTES:]
        return new

    def _at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def _rest_of_copy(self) -> Iterator[bytes]:
        """What was written between our last read and a `copytruncate` is only in the copy."""
        for path in self._copies():
            # It may vanish as it is compressed, and then the compressed one is whole.
            opener = gzip.open if path.suffix == ".gz" else open
            with (
                suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error),
                opener(path, "rb") as copy,
            ):
                copy.seek(self._offset - len(self._known))
                if copy.read(len(self._known)) == self._known:
                    while data := copy.read(READ_BYTES):
                        yield self._advance(data)
                    return
        log.warning(
            "%s was truncated, and no readable copy is beside it: any unread lines are lost", self._path
        )

    def _copies(self) -> Iterator[Path]:
        """Recent files beside the log that are named after it."""
        real, names = self._path.resolve(), list[Path]()
        with suppress(OSError):
            names = sorted(path for path in real.parent.iterdir() if path.name.startswith(real.stem))
        for name in names:
            for path in name, name.with_name(f"{name.name}.gz"):
                with suppress(OSError):
                    status = path.stat()
                    recent = status.st_mtime >= self._status.st_mtime - COPY_SECONDS
                    if recent and stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
                        yield path
