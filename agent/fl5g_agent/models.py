"""STATE/models/: the model in use, the one before it, those kept to go back to, and the operator's pin."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fl5g_shared.errors import ConfigError, ModelError
from fl5g_shared.files import WatchedFile, locked, write_atomically
from fl5g_shared.flows.schema import CLASSES, parse_class
from fl5g_shared.model.model import DEFAULT_MODEL, Model, load_live

KEEP = 40

log = logging.getLogger(__name__)


class ModelStore:
    """The agent swaps whenever current.onnx is replaced. The trainer and the commands may both be at work."""

    def __init__(self, state_dir: Path, initial: Path = DEFAULT_MODEL) -> None:
        self._initial = initial
        self._folder = state_dir / "models"
        self._kept = self._folder / "kept"
        self._previous = self._folder / "previous.onnx"
        self._pin = self._folder / "pinned"
        self.current = self._folder / "current.onnx"

    @property
    def pinned(self) -> bool:
        return self._pin.exists()

    def in_use(self, on_error: Callable[[Exception], None] = lambda _: None) -> tuple[Path, Model]:
        """The current model, or else the previous one, or else the initial one."""
        for path in filter(Path.exists, (self.current, self._previous)):
            try:
                return path, load_live(path)
            except ModelError as error:
                on_error(error)
        return self._initial, load_live(self._initial)

    def change_time(self) -> int | None:
        """Changes when current.onnx does."""
        return self.current.stat().st_ctime_ns if self.current.exists() else None

    def kept(self) -> dict[int, Path]:
        """The latest federation's models, oldest first. Version 0 is always there: the default model."""
        files: dict[int, Path] = {}
        if paths := list(self._kept.glob("*-*.onnx")):
            federation = max(paths, key=_written).stem.rpartition("-")[0]
            named = ((path.stem.rpartition("-"), path) for path in paths)
            files = {int(version): path for (prefix, _, version), path in named if prefix == federation}
        return {0: DEFAULT_MODEL} | dict(sorted(files.items()))

    def path_of(self, version: int) -> Path:
        kept = self.kept()
        if version not in kept:
            raise ModelError(f"model {version} is not kept here; these are: {', '.join(map(str, kept))}")
        return kept[version]

    def install(self, content: bytes) -> None:
        """Keep a model from the federation, and put it to use unless a pin has come first."""
        info = load_live(content).info
        with self._locked():
            self._kept.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._kept / f"{info.federation}-{info.version}.onnx", content)
            for old in sorted(self._kept.iterdir(), key=_written)[:-KEEP]:
                old.unlink()
            if not self.pinned:
                self._use(content)

    def pin(self, version: int | None) -> None:
        """Stay on that version, or on the model in use."""
        with self._locked():
            if version is not None:
                load_live(self.path_of(version))
                self._use(self.path_of(version).read_bytes())
            self._pin.touch(0o600)

    def unpin(self) -> None:
        self._pin.unlink(missing_ok=True)

    def _use(self, content: bytes) -> None:
        if self.in_use()[0] == self.current:
            write_atomically(self._previous, self.current.read_bytes())
        write_atomically(self.current, content)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with locked(self._folder):
            for half_written in self._folder.rglob(".*"):
                half_written.unlink()
            yield


def _written(path: Path) -> int:
    return path.stat().st_mtime_ns


class ModelLoader:
    """Loads and warms each new model on a thread of its own, so that detection does not pause."""

    def __init__(self, state_dir: Path, initial: Path | None) -> None:
        if initial:
            load_live(initial)  # a wrong setting stops the start, even while a delivered model is in use
        store = ModelStore(state_dir, initial or DEFAULT_MODEL)
        self._swaps = 0
        self._error: str | None = None
        self._current = WatchedFile(store.current)
        self._current.changed()
        path, self.model = store.in_use(self._report)
        self._installed = path.stat().st_mtime

    def reload(self, swap: Callable[[Model], None]) -> None:
        """If current.onnx has been replaced, hand the new model to `swap`."""
        if not self._current.changed():
            return
        try:
            installed, model = self._current.path.stat().st_mtime, load_live(self._current.path)
        except (ModelError, OSError) as error:
            self._report(error)
            return
        swap(model)
        self.model, self._installed, self._error = model, installed, None
        self._swaps += 1
        log.info("swapped to model %d", model.info.version)

    def status(self) -> dict[str, Any]:
        info = self.model.info
        about = {"federation": info.federation, "age": time.time() - self._installed, "error": self._error}
        return {"model_version": info.version, "swaps": self._swaps, "model": about}

    def _report(self, error: Exception) -> None:
        self._error = f"{error}; detection goes on with the last good model"
        log.error("%s", self._error)


def class_named(text: str, state_dir: Path) -> str:
    """A built-in class, or one of the operator's own that the model in use has."""
    with suppress(ValueError):
        return parse_class(text)
    own = [each.name for each in ModelStore(state_dir).in_use()[1].host.parameters.classes]
    for name in own:
        if name.lower() == text.strip().lower():
            return name
    raise ConfigError(
        f"class {text!r} is not one of {', '.join([*CLASSES, *own])};"
        " a class of your own is added at the coordinator, and comes with its next model"
    )
