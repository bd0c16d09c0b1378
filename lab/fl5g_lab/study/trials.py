"""A trial: one method (a strategy or a baseline) on one seed, scored after each round."""

import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training.history import RoundRecord
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_coordinator.training.rounds import RoundLoop
from fl5g_lab.study.design import ALONE, CENTRAL, TREES
from fl5g_lab.study.profiles import Prepared
from fl5g_shared.federation.messages import Confusion, Failure, LabelCounts
from fl5g_shared.federation.plan import MAX_STEPS
from fl5g_shared.federation.station import answer
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.host import FIRST_OWN, HOST_FEATURES, OwnClass
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.scores import Scores
from fl5g_shared.training.dataset import Dataset, Examples

MAX_TREE_ROWS = 200_000
NO_WINDOWS = Examples(np.zeros((0, len(HOST_FEATURES)), np.float32), np.zeros(0, np.int8))

Classifier = Callable[[Matrix], NDArray[Any]]


class Round(Struct, frozen=True):
    validation: float  # accuracy, on the rows of those who took part
    stations: list[Confusion]  # on each station's test rows
    test_file: Confusion | None
    unseen: Confusion  # on the test rows whose features occur in no training row
    seconds: float
    bytes: int = 0
    refused: bool = False
    error: str = ""  # of the user's own strategy

    @property
    def pooled(self) -> Scores:
        return Scores.pooled(station.scores for station in self.stations)

    @property
    def primary(self) -> Scores:
        return self.test_file.scores if self.test_file else self.pooled


@dataclass
class LocalStation:
    rows: Dataset
    model: ModelParameters
    pinned: bool = False
    taught: Examples = NO_WINDOWS

    def labels(self) -> LabelCounts:
        counts = sum(np.bincount(part.y, minlength=len(CLASSES)) for part in self.rows)
        return LabelCounts(
            tuple(np.asarray(counts).tolist()), f"{counts} {len(self.taught.y)}", len(self.taught.y)
        )

    def examples(self) -> Dataset:
        return self.rows

    def windows(self, classes: Sequence[OwnClass]) -> Examples:
        return self.taught.take(self.taught.y < FIRST_OWN + len(classes))

    def current(self) -> ModelParameters:
        return self.model

    def install(self, model: ModelParameters) -> None:
        self.model = model


@dataclass
class LocalFleet:
    """Stations in this process, which get the same messages and run the same code as deployed ones."""

    members: dict[str, LocalStation]

    def stations(self) -> Sequence[str]:
        return list(self.members)

    def ask(self, requests: Mapping[str, bytes]) -> dict[str, bytes | Failure]:
        return {name: answer(request, self.members[name]) for name, request in requests.items()}


def trial(method: str, prepared: Prepared, given: object = None) -> Iterator[Round]:
    settings, stations = prepared.settings, prepared.stations
    if method == TREES:
        return _trees(prepared)
    if method == CENTRAL:  # with as many steps as all the stations take together
        local = structs.replace(settings.local, steps=min(MAX_STEPS, settings.local.steps * len(stations)))
        together = Dataset(*(Examples.concat(parts) for parts in zip(*stations, strict=True)))
        return _federate(prepared, [together], structs.replace(settings, strategy="fedavg", local=local))
    if method.startswith(ALONE):
        alone = stations[int(method.removeprefix(ALONE)) - 1]
        return _federate(prepared, [alone], structs.replace(settings, strategy="fedavg"))
    return _federate(prepared, stations, structs.replace(settings, strategy=method), given)


def _federate(
    prepared: Prepared, stations: Sequence[Dataset], settings: LearningSettings, given: object = None
) -> Iterator[Round]:
    """Score the global model after each round. After a refusal, that is still the earlier one."""
    fleet = LocalFleet(
        {f"{n:03}": LocalStation(rows, prepared.untrained) for n, rows in enumerate(stations, 1)}
    )
    with tempfile.TemporaryDirectory(prefix="fl5g-compare-") as folder:
        store = ModelStore(Path(folder))
        store.create(prepared.untrained)
        random.seed(settings.seed)  # Flower's strategies draw nodes and noise from these two
        np.random.seed(settings.seed)
        loop = RoundLoop(Path(folder), fleet, settings, strategy=given)
        for record in islice(_rounds(loop), settings.rounds):
            scored = _score(store.global_model().classes, prepared, stations, record.seconds)
            moved = record.bytes_sent + record.bytes_received
            yield structs.replace(
                scored, bytes=moved, refused=record.outcome != "accepted", error=record.error
            )


def _rounds(loop: RoundLoop) -> Iterator[RoundRecord]:
    """A run that a strategy's failure has interrupted goes on at once."""
    failed = True
    while failed:
        for record in loop.run():
            failed = record.outcome == "failed"
            yield record


def _trees(prepared: Prepared) -> Iterator[Round]:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    started, seed = time.monotonic(), prepared.settings.seed
    rng = np.random.default_rng(seed)
    parts = [station.training for station in prepared.stations]
    kept = MAX_TREE_ROWS / sum(len(part.y) for part in parts)
    rows = Examples.concat([part.take(rng.random(len(part.y)) < kept) for part in parts])
    trees = HistGradientBoostingClassifier(l2_regularization=1.0, early_stopping=False, random_state=seed)
    with threadpool_limits(1):  # like the MLP; and OpenMP's threads spin when the cores are shared
        trees.fit(rows.x, rows.y)
        scored = _score(trees.predict, prepared, prepared.stations, time.monotonic() - started)
    yield scored


def _score(classify: Classifier, prepared: Prepared, members: Sequence[Dataset], seconds: float) -> Round:
    def verdicts(rows: Examples) -> NDArray[Any]:
        return classify(rows.x) if len(rows.y) else rows.y

    validation = Scores.pooled(Scores.of(one.held_out.y, verdicts(one.held_out)) for one in members)
    own = [(rows.y, verdicts(rows)) for rows in prepared.tests]
    extra = [(rows.y, verdicts(rows)) for rows in [prepared.test_file] if rows]
    primary = zip(extra or own, prepared.unseen, strict=True)
    unseen = Scores.pooled(Scores.of(truth[new], given[new]) for (truth, given), new in primary)
    test_file = Confusion.of(Scores.of(*extra[0])) if extra else None
    stations = [Confusion.of(Scores.of(*pair)) for pair in own]
    return Round(validation.accuracy, stations, test_file, Confusion.of(unseen), seconds)
