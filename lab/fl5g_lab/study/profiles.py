"""The three ways of preparing the stations' rows, and the settings that go with each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fl5g_coordinator.settings import FedAdagrad, FedAdam, FedProx, FedYogi, LearningSettings
from fl5g_lab.paper import PaperEncoding, PaperRows
from fl5g_lab.study.datasets import TEST_SHARE, StationData, stratified
from fl5g_lab.study.design import Profile, StudyConfig
from fl5g_lab.training import LEAST_SCALE
from fl5g_shared.errors import InputError
from fl5g_shared.federation.plan import MAX_STEPS
from fl5g_shared.model.model import ModelInfo
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.weights import Moments, Scaling, initial_weights
from fl5g_shared.training.dataset import Dataset, Examples, vector_ids

PAPER_DROPOUT, PAPER_STEERING = 0.05, 1.0
KERAS_LEARNING_RATE = 0.001
FLOWER_DEFAULTS = {
    "fedprox": FedProx(proximal_mu=0),
    "fedadam": FedAdam(eta=0.1, beta_1=0.9, beta_2=0.99, tau=1e-3),
    "fedadagrad": FedAdagrad(eta=0.1, tau=1e-3),
    "fedyogi": FedYogi(eta=0.01, beta_1=0.9, beta_2=0.99, tau=1e-3),
}


@dataclass(frozen=True, eq=False)
class Prepared:
    """A station's hold-out is its validation rows."""

    untrained: ModelParameters
    settings: LearningSettings
    stations: list[Dataset]
    tests: list[Examples]
    test_file: Examples | None
    unseen: list[NDArray[np.bool_]]  # marks the test rows whose features occur in no station's training
    dropped: int


def prepare(
    profile: Profile,
    station_data: Sequence[StationData],
    test_file: StationData | None,
    config: StudyConfig,
    seed: int,
) -> Prepared:
    settings = _settings(profile, config, seed, max(int(data.parts(seed)[0].sum()) for data in station_data))
    if profile == "live":
        return _live(station_data, test_file, settings)
    papers = [cast(PaperRows, data.paper) for data in station_data]
    split = _as_published(papers, seed) if profile == "as-published" else _paper(station_data, papers, seed)
    encoding, stations, tests = split
    extra = None if test_file is None else _encoded(encoding, cast(PaperRows, test_file.paper))
    return _assemble(encoding.scaling, encoding.info, settings, stations, tests, extra)


def _settings(profile: Profile, config: StudyConfig, seed: int, largest_station: int) -> LearningSettings:
    """The coordinator's, without the early end. No flows can be generated for rehearsal outside `live`."""
    settings, local = config.learning, config.learning.local
    one_pass = min(MAX_STEPS, math.ceil(largest_station / local.batch_size))
    local = structs.replace(local, steps=config.steps or max(local.steps, one_pass))
    if profile != "live":
        local = structs.replace(local, rehearsal=0.0, emphasis=0.0)
        dropout, steering = settings.dropout or PAPER_DROPOUT, settings.steering or PAPER_STEERING
        settings = structs.replace(settings, safeguards=False, dropout=dropout, steering=steering)
    if profile == "as-published":
        local = structs.replace(local, learning_rate=KERAS_LEARNING_RATE)
        settings = structs.replace(
            settings, decay=1.0, whiten=False, dropout=0.0, steering=0.0, **FLOWER_DEFAULTS
        )
    return structs.replace(settings, local=local, seed=seed, min_rounds=settings.rounds, quorum=1)


def _live(
    station_data: Sequence[StationData], test_file: StationData | None, settings: LearningSettings
) -> Prepared:
    """The mislabelled rows are dropped: relabelled, they would be copies of the other station's flood."""
    stations, tests, dropped = [], [], 0
    for data in station_data:
        rows, correct = Examples.of(data.flows), ~data.flows.mislabelled()
        training, validation, test = (rows.take(part & correct) for part in data.parts(settings.seed))
        stations.append(Dataset(training, validation))
        tests.append(test)
        dropped += int((~correct).sum())
    scaling = Scaling.pooled([Moments.of(station.training.x) for station in stations], LEAST_SCALE)
    extra = None if test_file is None else Examples.of(test_file.flows.take(~test_file.flows.mislabelled()))
    return _assemble(scaling, ModelInfo(), settings, stations, tests, extra, dropped)


def _paper(
    station_data: Sequence[StationData], papers: Sequence[PaperRows], seed: int
) -> tuple[PaperEncoding, list[Dataset], list[Examples]]:
    """Split first. Only training rows lose their duplicates, shape the encoding, and are oversampled."""
    parts = [data.parts(seed) for data in station_data]
    trainings = [paper.take(part[0]).distinct() for paper, part in zip(papers, parts, strict=True)]
    encoding = PaperEncoding.fit(trainings)
    stations, tests = [], []
    for paper, training, (_, validation, test) in zip(papers, trainings, parts, strict=True):
        oversampled = Examples(*encoding.oversampled(*_encoded(encoding, training), seed))
        stations.append(Dataset(oversampled, _encoded(encoding, paper.take(validation))))
        tests.append(_encoded(encoding, paper.take(test)))
    return encoding, stations, tests


def _as_published(
    papers: Sequence[PaperRows], seed: int
) -> tuple[PaperEncoding, list[Dataset], list[Examples]]:
    """Oversample, then split, and choose the round on the test rows, as the paper evidently did."""
    papers = [paper.distinct() for paper in papers]
    encoding = PaperEncoding.fit(papers)
    stations = []
    for paper in papers:
        rows = Examples(*encoding.oversampled(*_encoded(encoding, paper), seed))
        test = stratified(rows.y, TEST_SHARE, np.random.default_rng(seed))
        stations.append(Dataset(rows.take(~test), rows.take(test)))
    return encoding, stations, [station.held_out for station in stations]


def _encoded(encoding: PaperEncoding, rows: PaperRows) -> Examples:
    return Examples(encoding.encode(rows), rows.labels)


def _assemble(
    scaling: Scaling,
    info: ModelInfo,
    settings: LearningSettings,
    stations: list[Dataset],
    tests: list[Examples],
    test_file: Examples | None,
    dropped: int = 0,
) -> Prepared:
    if not any(len(rows.y) for rows in tests) or not any(len(one.held_out.y) for one in stations):
        raise InputError("there are too few labelled rows to split into training, validation and test rows")
    if test_file is not None and not len(test_file.y):
        raise InputError("the --test file has no rows but mislabelled ones")
    trained_on = np.concatenate([vector_ids(station.training.x) for station in stations])
    unseen = [~np.isin(vector_ids(rows.x), trained_on) for rows in ([test_file] if test_file else tests)]
    untrained = ModelParameters(initial_weights(len(info.features), settings.seed), scaling, info)
    return Prepared(untrained.issued("study", 0), settings, stations, tests, test_file, unseen, dropped)
