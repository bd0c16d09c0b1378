"""All that follows a verdict: incidents, alerts, the buffer, history and drift.

These cost much the same for one flow as for a thousand, so small batches are gathered for a moment first.
Verdicts have gone out by then, and a batch that follows a lull is not held at all. While messages keep
coming, the work is done in short steps between them.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents import eve
from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.stage import IncidentStage, Steps
from fl5g_agent.store.buffer import TrainingBuffer
from fl5g_agent.store.history import History
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model.drift import Drift
from fl5g_shared.model.model import ModelInfo, Verdicts

GATHER_SECONDS = 0.1
# A steady stream is weighed often, or the next verdicts would wait. One beyond that needs large batches.
STEADY_ROWS, STEADY_GATHER_SECONDS = range(600, 3000), 0.012
MOST_ROWS, MOST_BATCHES = 12_000, 256
TICK_SECONDS = 0.5
DRIFT_ROWS_PER_TICK = 32

_DONE = object()


class ClassifiedBatch(NamedTuple):
    flows: Flows
    verdicts: Verdicts
    origin: str
    model: ModelInfo


class Aftercare:
    def __init__(
        self,
        stage: IncidentStage,
        buffer: TrainingBuffer,
        history: History,
        host: str,
        emit: Callable[[bytes], None],
    ) -> None:
        self.host = host
        self._stage, self._buffer, self._history, self._emit = stage, buffer, history, emit
        self._gathered: dict[tuple[str, int], list[ClassifiedBatch]] = {}
        self._steps: Steps[None] | None = None  # of the weighing that is under way
        self._rows = self._batches = 0
        self._weighed_at = self._ticked_at = -math.inf
        self._tally = VerdictStats()
        self._alerts = 0
        self._drift, self._drift_of = Drift(None), ModelInfo().baseline
        self._drift_wants_flows = True

    def close_left_open(self, now: float) -> None:
        for last in self._history.left_open():
            self._send(None, eve.interrupted(last, now))

    def gather(self, judged: ClassifiedBatch, now: float) -> None:
        """Weighs at once if much is waiting, so that a large message is never held whole."""
        self._gathered.setdefault((judged.origin, judged.model.version), []).append(judged)
        self._rows += len(judged.flows)
        self._batches += 1
        if self._rows >= MOST_ROWS:
            self.catch_up(now)

    def work(self, now: float) -> float:
        """Take a short step, if one is due, so that no message waits long. Return the seconds to the next."""
        age = abs(now - self._weighed_at)
        if self._steps is None and self._rows and (age >= self._patience() or self._batches >= MOST_BATCHES):
            self._steps = self._weigh(now)
        if self._steps is not None and next(self._steps, _DONE) is not _DONE:
            return 0
        self._steps = None
        self._tick_if_due(now)
        return max(0, self._patience() - abs(now - self._weighed_at)) if self._rows else TICK_SECONDS

    def take_all_steps(self) -> None:
        for _ in self._steps or ():
            pass
        self._steps = None

    def catch_up(self, now: float) -> None:
        self.take_all_steps()
        self._steps = self._weigh(now)
        self.take_all_steps()

    def finish(self, now: float) -> None:
        self.catch_up(now)
        self._raise(self._stage.close_all(now))

    def status(self) -> dict[str, Any]:
        return {
            "verdicts": self._tally.by_class(),
            "labelled": self._tally.labelled,
            "agreed": self._tally.agreed,
            "alerts": self._alerts,
            "drift": self._drift.score(),
            "incidents": self._stage.status(),
            "buffer": self._buffer.status(),
            "history": self._history.status(),
        }

    def _tick_if_due(self, now: float) -> None:
        if abs(now - self._ticked_at) >= TICK_SECONDS:
            self._ticked_at, self._drift_wants_flows = now, True
            self._raise(self._stage.tick(now))

    def _patience(self) -> float:
        return STEADY_GATHER_SECONDS if self._rows in STEADY_ROWS else GATHER_SECONDS

    def _weigh(self, now: float) -> Steps[None]:
        gathered, self._gathered = self._gathered, {}
        self._rows = self._batches = 0
        for (origin, version), batches in gathered.items():
            self._weighed_at = now
            flows = Flows.concat([batch.flows for batch in batches])
            verdicts = Verdicts(
                *map(np.concatenate, zip(*(batch.verdicts for batch in batches), strict=True))
            )
            self._raise((yield from self._stage.observing(flows, verdicts, origin, version, now)))
            yield
            self._tally.add(verdicts.classes, flows.label)
            self._buffer.add(flows, origin)
            self._history.remember(flows, verdicts, origin, now)
            yield
            if self._drift_wants_flows:
                self._sample_drift(flows, verdicts, batches[0].model)

    def _sample_drift(self, flows: Flows, verdicts: Verdicts, model: ModelInfo) -> None:
        self._drift_wants_flows = False
        if model.baseline != self._drift_of:
            self._drift, self._drift_of = Drift(model.baseline), model.baseline
        ordinary = np.flatnonzero(verdicts.classes == BENIGN)
        self._drift.observe(flows.take(ordinary[:: 1 + len(ordinary) // DRIFT_ROWS_PER_TICK]))

    def _raise(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self._send(alert, eve.to_eve(alert, self.host))

    def _send(self, alert: Alert | None, record: dict[str, Any]) -> None:
        self._alerts += 1
        self._history.record(alert, record)
        self._emit(msgspec.json.encode(record))


# MERGED fl5g_agent.stream.tally:
# What the stream has judged, and how quickly.


LATENCY_BOUNDS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0)


class VerdictStats:
    def __init__(self) -> None:
        self._by_class = np.zeros(len(CLASSES), np.int64)
        self.labelled = self.agreed = 0

    def add(self, classes: NDArray[np.int8], labels: NDArray[np.int8]) -> None:
        self._by_class += np.bincount(classes, minlength=len(CLASSES))
        self.labelled += int(np.count_nonzero(labels >= 0))
        self.agreed += int(np.count_nonzero(labels == classes))

    def by_class(self) -> dict[str, int]:
        return dict(zip(CLASSES, self._by_class.tolist(), strict=True))


class LatencyStats:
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
