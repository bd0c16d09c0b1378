"""STATE/models/: the model in use, the one before it, those kept to go back to, and the operator's pin."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fl5g_shared.errors import ModelError
from fl5g_shared.learning.model import SHIPPED, Model, load_live
from fl5g_shared.process.state import locked, write_atomically

KEEP = 40


class ModelShelf:
    """The agent swaps whenever current.onnx is replaced. The trainer and the commands may both be at work."""

    def __init__(self, state_dir: Path, initial: Path = SHIPPED) -> None:
        self._initial = initial
        self._folder = state_dir / "models"
        self._kept = self._folder / "kept"
        self._previous = self._folder / "previous.onnx"
        self._pin = self._folder / "pinned"
        self.current = self._folder / "current.onnx"

    @property
    def pinned(self) -> bool:
        return self._pin.exists()

    def in_use(self) -> tuple[Path, Model]:
        """The model that an agent would start with: damaged files are passed over."""
        for path in (self.current, self._previous):
            with suppress(ModelError):
                return path, load_live(path)
        return self._initial, load_live(self._initial)

    def stamp(self) -> int | None:
        """Changes when current.onnx does."""
        return self.current.stat().st_ctime_ns if self.current.exists() else None

    def kept(self) -> dict[int, Path]:
        """The latest federation's models, oldest first. Version 0 is always there: the shipped model."""
        files: dict[int, Path] = {}
        if paths := list(self._kept.glob("*-*.onnx")):
            federation = max(paths, key=_written).stem.rpartition("-")[0]
            named = ((path.stem.rpartition("-"), path) for path in paths)
            files = {int(version): path for (prefix, _, version), path in named if prefix == federation}
        return {0: SHIPPED} | dict(sorted(files.items()))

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
