"""Writing a file where the user asked for it."""

from pathlib import Path

from fl5g_shared.errors import ConfigError
from fl5g_shared.process.state import write_atomically


def write_new(path: Path, content: bytes) -> None:
    """For its owner's eyes only, and never in place of something else."""
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        raise ConfigError(f"{path} exists; choose a new file")
    try:
        write_atomically(path, content)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
