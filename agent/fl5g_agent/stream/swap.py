"""The model in use. A new one is loaded and warmed away from the stream, and then takes its place."""

import logging
import time
from pathlib import Path
from typing import Any

from fl5g_agent.watching import WatchedFile
from fl5g_shared.errors import ModelError
from fl5g_shared.learning.model import SHIPPED, load_live

log = logging.getLogger(__name__)


class ActiveModel:
    """Read `model` once for each batch: a swap is one assignment to it."""

    def __init__(self, state_dir: Path, initial: Path | None) -> None:
        self._current = WatchedFile(state_dir / "models/current.onnx")
        self._swaps = 0
        self._error: str | None = None
        self.model = load_live(initial or SHIPPED)
        self._made = (initial or SHIPPED).stat().st_mtime
        if self._current.changed() and not self._adopt(self._current.path):
            previous = self._current.path.with_name("previous.onnx")
            if previous.exists():
                self._adopt(previous)

    def refresh(self) -> None:
        """Swap if the model's file has been replaced."""
        if self._current.changed() and self._adopt(self._current.path):
            self._swaps += 1
            self._error = None
            log.info("swapped to model %d", self.model.info.version)

    def status(self) -> dict[str, Any]:
        info = self.model.info
        about = {"federation": info.federation, "age": time.time() - self._made, "error": self._error}
        return {"model_version": info.version, "swaps": self._swaps, "model": about}

    def _adopt(self, path: Path) -> bool:
        try:
            made = path.stat().st_mtime
            self.model = load_live(path)
        except (ModelError, OSError) as error:
            self._error = f"{error}; detection goes on with the last good model"
            log.error("%s", self._error)
            return False
        self._made = made
        return True
