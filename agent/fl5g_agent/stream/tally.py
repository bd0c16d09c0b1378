"""What the stream has judged, and how quickly."""

import bisect
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.vocabulary import CLASSES

LATENCY_BOUNDS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0)


class VerdictTally:
    def __init__(self) -> None:
        self._by_class = np.zeros(len(CLASSES), np.int64)
        self.labelled = self.agreed = 0

    def add(self, classes: NDArray[np.int8], labels: NDArray[np.int8]) -> None:
        self._by_class += np.bincount(classes, minlength=len(CLASSES))
        self.labelled += int(np.count_nonzero(labels >= 0))
        self.agreed += int(np.count_nonzero(labels == classes))

    def by_class(self) -> dict[str, int]:
        return dict(zip(CLASSES, self._by_class.tolist(), strict=True))


class LatencyTally:
    """Seconds from taking a batch off the socket to its verdicts, as a Prometheus histogram has them."""

    def __init__(self) -> None:
        self._counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1
        self._sum += seconds

    def status(self) -> dict[str, Any]:
        bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
        return {"up_to": dict(zip(bounds, itertools.accumulate(self._counts), strict=True)), "sum": self._sum}
