"""Writing a file where the user asked for it."""

from pathlib import Path

from fl5g_shared.errors import ConfigError
from fl5g_shared.service.state import write_atomically


def write_new_file(path: Path, content: bytes) -> None:
    """For its owner's eyes only, and never in place of something else."""
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        raise ConfigError(f"{path} exists; choose a new file")
    try:
        write_atomically(path, content)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


# MERGED fl5g_agent.watching:
# Noticing that a file has been replaced or edited.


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
