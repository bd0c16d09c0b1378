"""Counting the messages that never arrived, also across a restart, by the numbers that senders give."""

import hashlib
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Self

from fl5g_shared.formats import Format

FORMAT: Format[list[tuple[bytes, int]]] = Format()
SENDERS = 255

_MAGIC = b"fl5g-seq"
_SLOT = struct.Struct("<8sQ")  # a sender's digest and its next number; the first holds _MAGIC and FORMAT


class Numbering:
    """Each message updates one slot of a small file in place, so the count is exact even after kill -9."""

    def __init__(self, path: Path) -> None:
        self.lost = 0
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        size = _SLOT.size * (SENDERS + 1)
        (magic, version), *slots = _SLOT.iter_unpack(os.pread(self._file, size, 0).ljust(size, b"\0"))
        if magic == _MAGIC:
            slots = FORMAT.upgrade(slots, version, path)
        # In order of last use, the free slots first.
        free = {b"free %d" % place: (place, 0) for place, (_, due) in enumerate(slots, 1) if not due}
        self._senders = free | {digest: (place, due) for place, (digest, due) in enumerate(slots, 1) if due}
        self._write(0, [(_MAGIC, FORMAT.version), *slots])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)

    def note(self, sender: str, number: int) -> int:
        """Return how many messages are missing just before this one."""
        digest = hashlib.blake2b(sender.encode(), digest_size=8).digest()
        if digest in self._senders:
            place, due = self._senders.pop(digest)
        else:
            place, due = self._senders.pop(next(iter(self._senders)))[0], 0
        self._senders[digest] = place, number + 1
        self._write(place, [(digest, number + 1)])
        missing = max(0, number - due)
        self.lost += missing
        return missing

    def _write(self, place: int, slots: list[tuple[bytes, int]]) -> None:
        with suppress(OSError):  # on a full disk the count goes on in memory, and the stores report the disk
            os.pwrite(self._file, b"".join(_SLOT.pack(*slot) for slot in slots), place * _SLOT.size)
