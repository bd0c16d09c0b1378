"""The labelled windows that a station teaches the host model, and whether a model has learnt them.

Labels rank as they do for flows. A window that a higher label covers is left to that label.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fl5g_agent.store import labels, samples, window_samples
from fl5g_agent.store.buffer import BUFFER
from fl5g_agent.store.labels import LABELS, Action, Label
from fl5g_agent.store.window_samples import Windows, concat
from fl5g_shared.errors import Fl5gError
from fl5g_shared.flows.schema import BENIGN
from fl5g_shared.model.host import FIRST_OWN, HostParameters, OwnClass
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.teaching import is_right, teachable

LEARNT_SHARE = 0.5  # a host has several windows, and one that is right is enough to alert or to suppress


class Progress(NamedTuple):
    windows: int  # that a label teaches
    right: int  # of those, under a model

    @property
    def learnt(self) -> bool | None:
        return self.right >= LEARNT_SHARE * self.windows if self.windows else None


def labelled_windows(state_dir: Path, classes: Sequence[OwnClass]) -> Examples:
    """With the host model's outputs as labels. Those of an own class not among `classes` are left out."""
    by_label = _in_force(state_dir)
    with BUFFER.reading(state_dir) as db:
        inputs = concat(
            _not_covered(windows, stratum.origin, list(by_label))
            for stratum, windows in window_samples.read(db)
        )
    own = [_examples(label, windows, classes) for label, windows in by_label.items()]
    return Examples.concat([Examples(inputs["x"], inputs["label"]), *own])


def progress(state_dir: Path, model: HostParameters) -> dict[Label, Progress]:
    found = {}
    for label, windows in _in_force(state_dir).items():
        windows = windows[teachable(Examples(windows["x"], windows["label"]))]
        known = _examples(label, windows, model.classes)
        found[label] = Progress(len(windows), int(is_right(model, known).sum()) if len(known.y) else 0)
    return found


class ProgressWatch:
    """For the running agent's status. `check` only works when the labels or the model have changed."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._checked: tuple[int, HostParameters] | None = None
        self.status: dict[str, Any] = {"learnt": 0, "not_learnt": [], "error": None}

    def check(self, model: HostParameters) -> None:
        try:
            with LABELS.reading(self._state_dir) as db:
                current = samples.revision(db), model
            if current != self._checked:
                learnt = {label.id: each.learnt for label, each in progress(self._state_dir, model).items()}
                waiting = sorted(number for number, done in learnt.items() if done is False)
                self.status = {
                    "learnt": sum(map(bool, learnt.values())),
                    "not_learnt": waiting,
                    "error": None,
                }
                self._checked = current
        except (Fl5gError, OSError) as error:
            self._checked, self.status = None, {**self.status, "error": str(error)}


def _in_force(state_dir: Path) -> dict[Label, Windows]:
    """The operator's labels, lowest priority first, with the windows that no other takes from each."""
    found = {}
    with LABELS.reading(state_dir) as db:
        ranked = sorted(labels.active(db), key=lambda label: label.rank)
        for place, label in enumerate(ranked):
            found[label] = concat(
                _not_covered(windows, stratum.origin, ranked[place + 1 :], label.action == Action.NORMAL)
                for stratum, windows in window_samples.read(db, "label = ?", label.id)
            )
    return found


def _not_covered(windows: Windows, origin: str, higher: Sequence[Label], normal: bool = False) -> Windows:
    """A label covers what had arrived when it was made. A normal period leaves out all of an attack."""
    for label in higher:
        arrived = (windows["arrived"] <= label.made) | (normal and label.code != BENIGN)
        windows = windows[~(arrived & (label.window_selection or label.selection).covers(windows, origin))]
    return windows


def _examples(label: Label, windows: Windows, classes: Sequence[OwnClass]) -> Examples:
    if label.code != FIRST_OWN:
        return Examples(windows["x"], windows["label"])
    names = [each.name for each in classes]
    if label.class_name not in names:
        return Examples(windows["x"][:0], windows["label"][:0])
    return Examples(windows["x"], np.full(len(windows), FIRST_OWN + names.index(label.class_name), np.int8))
