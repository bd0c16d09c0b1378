"""Noticing that a file has been replaced or edited."""

from pathlib import Path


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
