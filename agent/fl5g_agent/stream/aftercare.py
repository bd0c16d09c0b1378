"""All that follows a verdict: incidents, alerts, the buffer, history and drift.

These cost much the same for one flow as for a thousand, so small batches are gathered for a moment first.
Verdicts have gone out by then, and a batch that follows a lull is not held at all. While messages keep
coming, the work is done in short steps between them.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fl5g_agent.incidents import eve
from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.stage import IncidentStage, Steps
from fl5g_agent.store.buffer import Buffer
from fl5g_agent.store.history import History
from fl5g_agent.stream.tally import VerdictTally
from fl5g_shared.flows import Flows
from fl5g_shared.learning.drift import Drift
from fl5g_shared.learning.model import ModelInfo, Verdicts
from fl5g_shared.vocabulary import BENIGN

GATHER_SECONDS = 0.1
# A steady stream is weighed often, or the next verdicts would wait. One beyond that needs large batches.
STEADY_ROWS, STEADY_GATHER_SECONDS = range(600, 3000), 0.012
MOST_ROWS, MOST_BATCHES = 12_000, 256
TICK_SECONDS = 0.5
DRIFT_ROWS_PER_TICK = 32

_DONE = object()


class Judged(NamedTuple):
    flows: Flows
    verdicts: Verdicts
    origin: str
    model: ModelInfo


class Aftercare:
    def __init__(
        self, stage: IncidentStage, buffer: Buffer, history: History, host: str, emit: Callable[[bytes], None]
    ) -> None:
        self.host = host
        self._stage, self._buffer, self._history, self._emit = stage, buffer, history, emit
        self._gathered: dict[tuple[str, int], list[Judged]] = {}
        self._steps: Steps[None] | None = None  # of the weighing that is under way
        self._rows = self._batches = 0
        self._weighed_at = self._ticked_at = -math.inf
        self._tally = VerdictTally()
        self._alerts = 0
        self._drift, self._drift_of = Drift(None), ModelInfo().baseline
        self._drift_wants_flows = True

    def close_left_open(self, now: float) -> None:
        for last in self._history.left_open():
            self._send(None, eve.interrupted(last, now))

    def gather(self, judged: Judged, now: float) -> None:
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
