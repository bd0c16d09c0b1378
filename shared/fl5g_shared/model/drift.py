"""How far a station's benign traffic is from the benign traffic that its model was trained on."""

from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.model.features import Matrix, features

BINS = 8
MIN_FLOWS = 200
MEMORY_FLOWS = 10_000
ROUNDING = 1e-4  # keeps a common value in one bin, however a processor rounds its logarithm


class Baseline(msgspec.Struct, frozen=True):
    """For each feature: the edges between its bins, and the share of Benign training rows in each bin."""

    edges: tuple[tuple[float, ...], ...]
    shares: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        rows = len(self.edges)
        if np.shape(self.edges) != (rows, BINS - 1) or np.shape(self.shares) != (rows, BINS):
            raise ValueError(f"a baseline needs {BINS} bins for each feature")

    @classmethod
    def of(cls, x: Matrix) -> Self:
        edges = np.quantile(x.astype(np.float64), np.arange(1, BINS) / BINS, axis=0).T + ROUNDING
        shares = _histograms(x, edges) / len(x)
        return cls(*(tuple(map(tuple, table.round(5).tolist())) for table in (edges, shares)))


class Drift:
    """Feed it a sample of the flows classified Benign: an attack is a matter for an alert, not for this."""

    def __init__(self, baseline: Baseline | None) -> None:
        self.baseline = baseline
        self._edges = np.array(baseline.edges if baseline else ())
        self._shares = np.array(baseline.shares if baseline else ())
        self._counts = np.zeros_like(self._shares)

    def observe(self, flows: Flows) -> None:
        if len(self._edges):
            decay = np.exp(-len(flows) / MEMORY_FLOWS)
            self._counts = self._counts * decay + _histograms(features(flows), self._edges)

    def score(self) -> float | None:
        """The features' mean total-variation distance, from 0 (alike) to 1; None until there is one."""
        counts = self._counts
        if not len(counts) or counts[0].sum() < MIN_FLOWS:
            return None
        return float(np.abs(counts / counts[0].sum() - self._shares).sum(axis=1).mean() / 2)


def _histograms(x: Matrix, edges: NDArray[np.float64]) -> NDArray[np.int64]:
    bins = (x[:, :, None] > edges).sum(axis=2) + BINS * np.arange(len(edges))
    return np.bincount(bins.ravel(), minlength=BINS * len(edges)).reshape(-1, BINS)
