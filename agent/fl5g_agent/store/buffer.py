"""The labelled flows that a station trains on: a sample of labelled input, and the operator's labels.

Where several labels cover a flow, labelled input has the lowest priority, then a period declared normal, and
then the operator's other labels, the newest highest.
"""

import sqlite3
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fl5g_agent.settings import BufferSettings
from fl5g_agent.store import labels, samples, window_samples
from fl5g_agent.store.labels import LABELS, OPERATOR, Action, Label
from fl5g_agent.store.reservoir import Reservoir
from fl5g_agent.store.sampling import Sample, flow_hashes
from fl5g_shared.database import Database, Writer
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES

BUFFER = Database("buffer.db", samples.SCHEMA)
WRITE_DELAY_SECONDS = 0.4
WINDOWS_PER_CLASS = 1000


class TrainingBuffer:
    """Each class has a quota, which its origins share."""

    def __init__(self, state_dir: Path, settings: BufferSettings) -> None:
        self._reservoir = Reservoir(settings.per_class, lambda flows: flows.label, lambda _, kind: kind)
        self._windows = window_samples.WindowQueue(WINDOWS_PER_CLASS)
        self._writer = Writer(BUFFER, state_dir, self._write, WRITE_DELAY_SECONDS)
        self._labels_check = Writer(LABELS, state_dir, labels.active, 0)  # finds and reports damage
        self._stored = 0

    def __enter__(self) -> Self:
        self._writer.start()
        self._labels_check.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.stop()
        self._labels_check.stop()

    def add(self, flows: Flows, origin: str) -> None:
        """Take the labelled ones among these flows. They are on the disk within a second."""
        labelled = flows.label >= 0
        count = np.count_nonzero(labelled)
        if count:
            chosen = flows if count == len(flows) else flows.take(labelled)
            self._writer.wake(urgent=self._reservoir.offer(chosen, origin, 0, time.time()))

    def add_windows(self, windows: window_samples.Windows, origin: str) -> None:
        codes = windows["label"]
        for code in np.unique(codes[codes >= 0]).tolist():
            chosen = windows.compress(codes == code)
            self._writer.wake(urgent=self._windows.offer(window_samples.Stratum(code, origin), chosen))

    def status(self) -> dict[str, Any]:
        return {
            "flows": self._stored,
            "offered": self._reservoir.offered,
            "shed": self._reservoir.dropped,
            "error": self._writer.error or self._labels_check.error,
        }

    def _write(self, db: sqlite3.Connection) -> None:
        self._windows.write(db)
        self._reservoir.write(db, time.time())
        self._stored = samples.count(db)


@dataclass(frozen=True)
class BufferSummary:
    """Stored labels, where a flow that was labelled twice counts twice."""

    labels: dict[str, int]  # by class, all of CLASSES in order
    origins: dict[str, dict[str, int]]  # labelled input, by origin and class
    operator: dict[str, int]  # by class
    revision: int  # 0 until the first label, and different after each change


def summary(state_dir: Path) -> BufferSummary:
    """Reads counts only, so it is cheap enough to poll."""
    inputs, revision = _counts(BUFFER, state_dir)
    operators, labels_revision = _counts(LABELS, state_dir)
    operator = operators.get(OPERATOR, {})
    totals = {name: sum(each.get(name, 0) for each in [*inputs.values(), operator]) for name in CLASSES}
    return BufferSummary(totals, inputs, operator, revision ^ labels_revision)


def read_buffer(state_dir: Path) -> Flows:
    """All labelled flows. Where labels disagree on a flow, the operator's wins."""
    chunks: dict[str, list[Sample]] = {}
    with BUFFER.reading(state_dir) as db:
        for stratum, sample in samples.read(db):
            chunks.setdefault(stratum.origin, []).append(sample)
    ranked, flows, owner, winner = _rank(read_labels(state_dir))
    inputs = Flows.concat(
        [_overruled(Sample.concat(each), origin, ranked) for origin, each in chunks.items()]
    )
    if not ranked:
        return inputs
    both = Flows.concat([inputs, flows.take(owner == winner)])
    layer = (np.arange(len(both)) >= len(inputs)).astype(np.intp)
    return both.take(layer == _highest_among_copies(both, layer))


def read_labels(state_dir: Path) -> dict[Label, Sample]:
    """The operator's labels, oldest first, with the flows kept for each."""
    with LABELS.reading(state_dir) as db:
        return {label: labels.flows_of(db, label) for label in labels.active(db)}


def _counts(database: Database, state_dir: Path) -> tuple[dict[str, dict[str, int]], int]:
    counts: dict[str, dict[str, int]] = {}
    with database.reading(state_dir) as db:
        for origin, kind, size in db.execute("SELECT origin, kind, sum(size) FROM lots GROUP BY 1, 2"):
            counts.setdefault(origin, {})[CLASSES[kind]] = size
        return counts, samples.revision(db)


def conflicts(labelled: Mapping[Label, Sample]) -> dict[tuple[Label, Label], int]:
    """For a label and one of another class that overrules it, how many of its flows it loses."""
    ranked, _, owner, winner = _rank(labelled)
    pairs = Counter(zip(owner.tolist(), winner.tolist(), strict=True))
    return {
        (ranked[loser], ranked[other]): flows
        for (loser, other), flows in pairs.items()
        if ranked[loser].class_name != ranked[other].class_name
    }


def in_force(labelled: Mapping[Label, Sample], label: Label) -> Flows:
    """The flows of one label that no other takes from it."""
    ranked, flows, owner, winner = _rank(labelled)
    return flows.take((owner == ranked.index(label)) & (owner == winner))


def count_contradicted(flows: Flows) -> int:
    """How many of the flows are also there under another class."""
    classes = flows.label.astype(np.intp)
    highest, lowest = _highest_among_copies(flows, classes), -_highest_among_copies(flows, -classes)
    return int(np.count_nonzero(highest != lowest))


class _Ranking(NamedTuple):
    """The operator's labels, lowest priority first, and all their flows. The arrays index `labels`."""

    labels: list[Label]
    flows: Flows
    owner: NDArray[np.intp]  # the label that each flow was kept for
    winner: NDArray[np.intp]  # the label that decides its class


def _rank(labelled: Mapping[Label, Sample]) -> _Ranking:
    ranked = sorted(labelled, key=lambda label: label.rank)
    sample = Sample.concat([labelled[label] for label in ranked])
    owner = np.repeat(np.arange(len(ranked)), [len(labelled[label]) for label in ranked])
    normal = np.array([label.action == Action.NORMAL for label in ranked], np.bool_)[owner]
    winner = _highest_among_copies(sample.flows, owner)
    for rank, label in enumerate(ranked):
        selection, code = label.selection, label.code
        takes = np.zeros(len(sample), np.bool_)
        # A label applies to flows that it covers but did not sample. Only their label knows their origin.
        same_origin = np.array([selection.origin in (None, each.selection.origin) for each in ranked])[owner]
        conflicting = (
            same_origin & (winner < rank) & (sample.flows.label != code) & (sample.arrived <= label.made)
        )
        if label.trains and conflicting.any():
            takes |= conflicting & replace(selection, origin=None).matches(sample, "")
        # A normal period leaves out the time and hosts of whatever the operator has called an attack.
        if code != BENIGN and normal.any():
            takes |= (
                normal & (winner < rank) & replace(selection, origin=None, classes=()).matches(sample, "")
            )
        winner[takes] = rank
    return _Ranking(ranked, sample.flows, owner, winner)


def _overruled(sample: Sample, origin: str, ranked: Sequence[Label]) -> Flows:
    """A label also applies to flows that it covers but did not sample, if they had arrived by then."""
    classes = sample.flows.label.copy()
    for label in ranked:
        if label.trains:
            covered = label.selection.matches(sample, origin) & (sample.arrived <= label.made)
            classes[covered] = label.code
    return sample.flows.labelled(classes)


def _highest_among_copies(flows: Flows, values: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each flow, the highest value that any record of that same flow has."""
    identity = np.unique(flow_hashes(flows), return_inverse=True)[1]
    highest = np.full(len(flows), np.iinfo(np.intp).min)
    np.maximum.at(highest, identity, values)
    return highest[identity]
