"""The labelled flows that a station trains on: a sample of labelled input, and the operator's labels."""

import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl5g_agent.store import labels, shelves
from fl5g_agent.store.database import Database
from fl5g_agent.store.labels import LABELS, OPERATOR, Label
from fl5g_agent.store.precedence import resolve
from fl5g_agent.store.reservoir import Reservoir
from fl5g_agent.store.sampling import Sample
from fl5g_agent.store.settings import BufferSettings
from fl5g_agent.store.writer import Writer
from fl5g_shared.flows import Flows
from fl5g_shared.vocabulary import CLASSES

BUFFER = Database("buffer.db", shelves.SCHEMA)
WRITE_DELAY_SECONDS = 0.4


class Buffer:
    """Each class is a pool, and each origin has a shelf in it."""

    def __init__(self, state_dir: Path, settings: BufferSettings) -> None:
        self._reservoir = Reservoir(settings.per_class, lambda flows: flows.label, lambda slot, kind: kind)
        self._writer = Writer(BUFFER, state_dir, self._write, WRITE_DELAY_SECONDS)
        self._labels_check = Writer(LABELS, state_dir, labels.standing, 0)  # finds and reports damage
        self._streamed = 0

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
            self._writer.wake(hurry=self._reservoir.offer(chosen, origin, 0, time.time()))

    def status(self) -> dict[str, Any]:
        return {
            "flows": self._streamed,
            "offered": self._reservoir.offered,
            "shed": self._reservoir.shed,
            "error": self._writer.error or self._labels_check.error,
        }

    def _write(self, db: sqlite3.Connection) -> None:
        self._reservoir.write(db, time.time())
        self._streamed = shelves.count(db)


@dataclass(frozen=True)
class Summary:
    """Stored labels, where a flow that was labelled twice counts twice."""

    labels: dict[str, int]  # by class, all of CLASSES in order
    origins: dict[str, dict[str, int]]  # labelled input, by origin and class
    operator: dict[str, int]  # by class
    revision: int  # 0 until the first label, and different after each change


def summary(state_dir: Path) -> Summary:
    """Reads counts only, so it is cheap enough to poll."""
    streamed, revision = _counts(BUFFER, state_dir)
    operators, labels_revision = _counts(LABELS, state_dir)
    operator = operators.get(OPERATOR, {})
    totals = {name: sum(each.get(name, 0) for each in [*streamed.values(), operator]) for name in CLASSES}
    return Summary(totals, streamed, operator, revision ^ labels_revision)


def read_buffer(state_dir: Path) -> Flows:
    """All labelled flows. Where labels disagree on a flow, the operator's wins."""
    with BUFFER.reading(state_dir) as db:
        lots: dict[str, list[Sample]] = {}
        for shelf, sample in shelves.read(db):
            lots.setdefault(shelf.origin, []).append(sample)
    return resolve({origin: Sample.concat(parts) for origin, parts in lots.items()}, read_labels(state_dir))


def read_labels(state_dir: Path) -> dict[Label, Sample]:
    """The operator's labels, oldest first, with the flows kept for each."""
    with LABELS.reading(state_dir) as db:
        return {label: labels.flows_of(db, label) for label in labels.standing(db)}


def _counts(database: Database, state_dir: Path) -> tuple[dict[str, dict[str, int]], int]:
    counts: dict[str, dict[str, int]] = {}
    with database.reading(state_dir) as db:
        for origin, kind, size in db.execute("SELECT origin, kind, sum(size) FROM lots GROUP BY 1, 2"):
            counts.setdefault(origin, {})[CLASSES[kind]] = size
        return counts, shelves.revision(db)
