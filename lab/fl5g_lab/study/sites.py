"""From files to stations, and from a station's rows to its training, validation and test parts."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_lab.labelled import live_rows, paper_rows
from fl5g_lab.paper import PaperRows
from fl5g_lab.study.design import Design
from fl5g_lab.study.published import COMBINED_ROWS, STATION_1_ROWS
from fl5g_shared.errors import InputError
from fl5g_shared.flows import Flows
from fl5g_shared.reading.files import read_flows

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.15  # of the rest
INDEX_NAMES = ("", "Unnamed: 0")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Site:
    """Labelled rows as released. Which of them are for testing does not depend on the seed."""

    flows: Flows
    paper: PaperRows | None  # None if the file lacks the paper profile's columns
    test: NDArray[np.bool_]

    @classmethod
    def of(cls, flows: Flows, paper: PaperRows | None) -> Self:
        return cls(flows, paper, stratified(flows.label, TEST_SHARE, np.random.default_rng(0)))

    def take(self, rows: NDArray[Any]) -> Self:
        paper = None if self.paper is None else self.paper.take(rows)
        return type(self)(self.flows.take(rows) if paper is None else paper.flows, paper, self.test[rows])

    def parts(self, seed: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
        """Masks of the training, validation and test rows."""
        validation = np.zeros_like(self.test)
        rng = np.random.default_rng([seed, 1])
        validation[~self.test] = stratified(self.flows.label[~self.test], VALIDATION_SHARE, rng)
        return ~(validation | self.test), validation, self.test


def stratified(labels: NDArray[Any], share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Mark this share of each class, at random."""
    marked = np.zeros(len(labels), np.bool_)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        marked[rows[: round(share * len(rows))]] = True
    return marked


def read_site(path: Path, design: Design) -> Site:
    if design.tracks != ("live",):
        try:
            paper = paper_rows([path])
            return Site.of(paper.flows, paper)
        except InputError as error:
            if design.tracks[0] != "live" or "as-published" in design.tracks:
                raise
            flows = live_rows([path], correct=False).flows
            log.warning("the paper profile is left out: %s", str(error).partition(". ")[0])
            return Site.of(flows, None)
    return Site.of(live_rows([path], correct=False).flows, None)


def read_sites(design: Design) -> list[Site]:
    """A site for each file, or the two of Combined.csv, or a single one that is to be dealt out."""
    sites = [read_site(Path(name), design) for name in design.files]
    if len(sites) > 1 or design.stations:
        return sites
    whole = sites[0]
    first = np.arange(len(whole.flows)) < _second_station(Path(design.files[0]), len(whole.flows))
    return [Site.of(part.flows, part.paper) for part in (whole.take(first), whole.take(~first))]


def deal(whole: Site, stations: int, skew: float | None, seed: int) -> list[Site]:
    """Share out each class evenly, or in shares drawn from Dirichlet(skew)."""
    rng = np.random.default_rng([seed, 2])
    owner = np.empty(len(whole.flows), np.intp)
    for label in np.unique(whole.flows.label):
        rows = rng.permutation(np.flatnonzero(whole.flows.label == label))
        shares = np.full(stations, 1 / stations) if skew is None else rng.dirichlet([skew] * stations)
        owner[rows] = np.searchsorted(shares.cumsum()[:-1], (np.arange(len(rows)) + 0.5) / len(rows))
    return [whole.take(owner == station) for station in range(stations)]


def _second_station(path: Path, rows: int) -> int:
    """The row at which station 2 begins: where Combined.csv's index starts again."""
    if rows == COMBINED_ROWS:
        return STATION_1_ROWS
    for name in INDEX_NAMES:
        try:
            extras = [reading.extra for reading in read_flows(path, {name: pa.float64()})]
        except InputError:  # the file has been read once already, so all that it can lack is this column
            continue
        index = np.concatenate([extra[name].to_numpy() for extra in extras if extra is not None])
        restarts = np.flatnonzero(np.diff(index) < 0)
        if len(restarts) == 1 and len(index) == rows:
            return int(restarts[0]) + 1
    raise InputError(
        f"{path} does not hold two stations as Combined.csv does. Give a file for each station, "
        "or deal this one out with --stations N"
    )
