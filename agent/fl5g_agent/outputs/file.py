"""Alerts as lines in a file that is rotated by size."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from fl5g_agent.outputs import Output
from fl5g_agent.settings import FileSettings

log = logging.getLogger(__name__)


class RotatedFile(Output):
    """Opens the file for each alert, so that anything else may move or delete it.

    Behind a link, such as /dev/stdout, it is the file that is rotated and never the link.
    """

    def __init__(self, settings: FileSettings, state_dir: Path) -> None:
        self._settings = settings
        path = state_dir / settings.path
        self._path = path.resolve() if os.path.isfile(path) else path  # noqa: PTH113  (it never raises)
        try:
            if not self._path.exists():  # a shipper needs a file to open before the first alert
                os.close(self._open(str(self._path), os.O_WRONLY | os.O_CREAT))
        except OSError as error:
            log.warning("cannot make %s, and alerts will wait for it: %s", self._path, error.strerror)

    def deliver(self, line: bytes) -> None:
        size = self._path.stat().st_size if self._path.exists() else 0
        if size and size + len(line) >= self._settings.max_megabytes * 1e6:
            self._rotate()
            size = 0
        with open(self._path, "ab", buffering=0, opener=self._open) as file:
            rest = line + b"\n"
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                if self._path.is_file():
                    file.truncate(size)  # a full disk must not leave half a record
                raise

    def _open(self, path: str, flags: int) -> int:
        new = not self._path.exists()
        descriptor = os.open(path, flags, 0o600)
        if new and self._settings.group_readable:
            os.fchmod(descriptor, 0o640)
        return descriptor

    def _rotate(self) -> None:
        for number in range(self._settings.backups, 0, -1):
            newer = Path(f"{self._path}.{number - 1}") if number > 1 else self._path
            with suppress(FileNotFoundError):
                newer.replace(f"{self._path}.{number}")
