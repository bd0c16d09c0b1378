"""The fleet's models and the checkpoint that says which one is the global model.

A version number is written to the checkpoint before any station sees it, so none is ever used twice. Going
back to an earlier model issues its weights again under a new number.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from fl5g_shared.errors import StateError
from fl5g_shared.federation import packing
from fl5g_shared.files import locked, write_atomically
from fl5g_shared.flows.schema import class_code
from fl5g_shared.formats import Format
from fl5g_shared.model.host import MOST_OWN, OwnClass
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.weights import Weights

FORMAT: Format[dict[str, Any]] = Format()  # of the checkpoint and the weights
KEPT_MODELS = 200
RESTORE_GAP = 1000

# The sources of models that are an earlier one issued again. Stored checkpoints hold these words.
_REISSUED = re.compile(r"(?:rollback to |restore of |(?=\d+ again, ))(\d+)")


class Optimiser(Struct, frozen=True, eq=False):
    """The server optimiser's state."""

    strategy: str = ""
    steps: int = 0
    momentum: Weights | None = None
    variance: Weights | None = None
    variates: dict[str, Weights] = field(default_factory=dict, name="strayed")  # by station; see scaffold.py
    unshifted: dict[str, Weights] = {}  # each station's latest step that was made with no shift
    ignored_shift: frozenset[str] = field(default=frozenset(), name="unsteered")  # stations, in this run


class Entry(Struct):
    version: int
    made: float
    source: str = field(name="origin")  # how it was made
    outcome: Literal["offered", "accepted", "refused"] = "accepted"
    forced: bool = False  # an operator chose it, so stations take it even if it scores worse
    has_host: bool = False  # a host model other than the shipped one


class Checkpoint(Struct):
    federation: str
    global_version: int = field(default=0, name="head")
    last_version: int = field(default=0, name="issued")  # the highest number used
    pinned: bool = False
    rounds_into_run: int = 0  # above 0 only while a run is unfinished
    optimiser: Optimiser = field(default_factory=Optimiser)
    entries: list[Entry] = field(default_factory=list)
    classes: tuple[OwnClass, ...] = ()  # the operator's own, which every later model has

    def entry(self, version: int) -> Entry:
        for entry in self.entries:
            if entry.version == version:
                return entry
        raise StateError(f"there is no model version {version}; the last {KEPT_MODELS} are kept")

    def is_ahead_of(self, version: int, has_host: bool | None) -> bool:
        """A station that took the global model under a release without a host model needs it again."""
        if version == self.global_version > 0:
            return has_host is False and self.entry(version).has_host
        return version < self.global_version

    def earlier(self) -> int:
        """The model before the global one was first issued, and so never one that was rolled back."""
        first = self.global_version
        for entry in reversed(self.entries):
            if entry.version == first and (reissued := _REISSUED.match(entry.source)):
                first = int(reissued[1])
            elif entry.version < first and entry.outcome == "accepted":
                return entry.version
        raise StateError("there is no earlier model")


class ModelStore:
    """Keeps nothing in memory, so commands may use it while rounds run."""

    def __init__(self, state_dir: Path, clock: Callable[[], float] = time.time) -> None:
        self._folder = state_dir / "models"
        self.checkpoint_file = self._folder / "checkpoint"
        self._clock = clock

    def create(self, first: ModelParameters) -> None:
        """Start a federation, named in the model's info, from this model as version 0."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.locked():
            if self.checkpoint_file.exists():
                raise StateError(f"{self._folder} already holds a federation's models")
            checkpoint = Checkpoint(first.info.federation, last_version=-1)
            self._add(checkpoint, first, "first model")
            self._save(checkpoint)

    def checkpoint(self) -> Checkpoint:
        checkpoint: Checkpoint = self._read("checkpoint", Checkpoint)
        return checkpoint

    @property
    def pinned(self) -> bool:
        return self.checkpoint().pinned

    def global_model(self) -> ModelParameters:
        return self.load(self.checkpoint().global_version)

    def load(self, version: int) -> ModelParameters:
        self.checkpoint().entry(version)
        model: ModelParameters = self._read(f"{version}.weights", ModelParameters)
        return model

    def checks(self) -> list[Callable[[], object]]:
        """For each model on disk, a call that raises StateError if it cannot be read."""
        return [
            partial(self._read, path.name, ModelParameters) for path in sorted(self._folder.glob("*.weights"))
        ]

    def pin(self, version: int | None = None) -> int:
        """Keep the fleet on a model, by default its present one: no round runs until `unpin`.

        Returns the version that the model has from now on.
        """
        if version is not None:
            self.load(version)
        with self._changing() as checkpoint:
            checkpoint.pinned = True  # first, so that no round comes between
        version = checkpoint.global_version if version is None else version
        if version == checkpoint.global_version == checkpoint.last_version:
            return version
        return self.rollback(version)  # some stations may run a later one

    def unpin(self) -> None:
        with self._changing() as checkpoint:
            checkpoint.pinned = False

    def rollback(self, version: int) -> int:
        return self._override(self.load(version), f"rollback to {version}")

    def reseed(self, model: ModelParameters) -> int:
        return self._override(model, "reseed")

    def add_class(self, new: OwnClass) -> int:
        """Issue the global model again, with one of the host model's spare outputs named."""
        with self._changing() as checkpoint:
            model, forced = self.global_model(), checkpoint.entry(checkpoint.global_version).forced
            classes = checkpoint.classes
            if new.name.lower() in (own.name.lower() for own in classes) or class_code(new.name) >= 0:
                raise StateError(f"there is already a class {new.name}")
            if len(classes) == MOST_OWN:
                raise StateError(f"a federation can have {MOST_OWN} classes of its own, and this one has")
            source = f"{checkpoint.global_version} again, with the class {new.name}"
            named = self._add(checkpoint, model.with_host(classes=(*classes, new)), source)
            checkpoint.global_version, checkpoint.entries[-1].forced = named.info.version, forced
            return checkpoint.global_version

    def restored(self) -> int:
        """Issue a backup's model above any number used since: rounds take well over a second each."""
        checkpoint = self.checkpoint()
        elapsed = max(0, int(self._clock() - checkpoint.entries[-1].made))
        self.skip_to(checkpoint.last_version + elapsed + RESTORE_GAP)
        return self._override(self.global_model(), f"restore of {checkpoint.global_version}")

    def skip_to(self, version: int) -> None:
        """Use no number up to this one."""
        with self._changing() as checkpoint:
            checkpoint.last_version = max(checkpoint.last_version, version)

    def add_candidate(self, model: ModelParameters, source: str) -> ModelParameters | None:
        """Number a model made from the global one, unless an operator has since replaced or pinned that."""
        with self._changing() as checkpoint:
            if checkpoint.pinned or checkpoint.global_version != model.info.version:
                return None
            candidate = self._add(checkpoint, model, source)
            checkpoint.entries[-1].outcome = "offered"
            return candidate

    def accept(self, version: int, optimiser: Optimiser) -> None:
        """Build on a candidate from now on, unless an operator has issued a later one."""
        with self._changing() as checkpoint:
            checkpoint.entry(version).outcome = "accepted"
            if version > checkpoint.global_version:
                checkpoint.global_version, checkpoint.optimiser = version, optimiser
                checkpoint.rounds_into_run += 1

    def discard(self, version: int) -> None:
        """Mark a candidate as refused, in a round that may yet offer another."""
        with self._changing() as checkpoint:
            checkpoint.entry(version).outcome = "refused"

    def refuse(self, version: int, revert: bool) -> None:
        """Drop a candidate, and the momentum that led to it. `revert` if some station has taken it."""
        with self._changing() as checkpoint:
            checkpoint.entry(version).outcome = "refused"
            if version > checkpoint.global_version:
                checkpoint.optimiser = Optimiser()
                checkpoint.rounds_into_run += 1
                if revert:
                    source = f"{checkpoint.global_version} again, in place of {version}"
                    checkpoint.global_version = self._add(
                        checkpoint, self.global_model(), source
                    ).info.version

    def finish_run(self) -> None:
        with self._changing() as checkpoint:
            checkpoint.optimiser, checkpoint.rounds_into_run = Optimiser(), 0

    def locked(self) -> AbstractContextManager[None]:
        """Keep every other thread and process from changing the store."""
        self._require(self._folder)
        return locked(self._folder)

    @contextmanager
    def _changing(self) -> Iterator[Checkpoint]:
        with self.locked():
            checkpoint = self.checkpoint()
            yield checkpoint
            self._save(checkpoint)

    def _override(self, model: ModelParameters, source: str) -> int:
        with self._changing() as checkpoint:
            model = _with_classes(model, checkpoint.classes)
            checkpoint.global_version = self._add(checkpoint, model, source).info.version
            checkpoint.entries[-1].forced = True
            checkpoint.optimiser, checkpoint.rounds_into_run = Optimiser(), 0
            return checkpoint.global_version

    def _add(self, checkpoint: Checkpoint, model: ModelParameters, source: str) -> ModelParameters:
        model.check(like=model.info)
        checkpoint.last_version += 1
        model = model.issued(checkpoint.federation, checkpoint.last_version)
        write_atomically(
            self._folder / f"{checkpoint.last_version}.weights", packing.pack(model, FORMAT.version)
        )
        checkpoint.entries.append(
            Entry(checkpoint.last_version, self._clock(), source, has_host=model.host is not None)
        )
        checkpoint.classes = model.host.classes if model.host else ()
        return model

    def _save(self, checkpoint: Checkpoint) -> None:
        """Write the checkpoint, then remove what it no longer names, and what a crash left half written."""
        older, recent = checkpoint.entries[:-KEPT_MODELS], checkpoint.entries[-KEPT_MODELS:]
        checkpoint.entries = [
            entry for entry in older if entry.version in (0, checkpoint.global_version)
        ] + recent
        write_atomically(self.checkpoint_file, packing.pack(checkpoint, FORMAT.version))
        kept = {f"{entry.version}.weights" for entry in checkpoint.entries}
        for path in (*self._folder.glob("*.weights"), *self._folder.glob(".*")):
            if path.name not in kept:
                path.unlink()

    def _read(self, name: str, kind: type) -> Any:
        path = self._folder / name
        self._require(path)
        return packing.read(path, kind, FORMAT)

    @staticmethod
    def _require(path: Path) -> None:
        if not path.exists():
            raise StateError(f"{path} is missing; run `fl5g-coordinator init`, or restore a backup")


def _with_classes(model: ModelParameters, classes: tuple[OwnClass, ...]) -> ModelParameters:
    """Stations hold labels of the federation's own classes, so no rollback or reseed takes one away."""
    its = model.host.classes if model.host else ()
    if its[: len(classes)] != classes[: len(its)]:
        theirs, ours = (", ".join(own.name for own in each) for each in (its, classes))
        raise StateError(f"the model's own classes ({theirs}) are not this federation's ({ours})")
    return model.with_host(classes=classes) if len(its) < len(classes) else model
