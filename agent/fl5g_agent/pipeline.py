"""What happens to every flow, in `detect` and in `run`. It has no socket, thread or clock of its own.

A verdict is published at once. Detection and storage cost much the same for one flow as for a thousand, so
small batches are queued for them, for FLUSH_SECONDS at most.
"""

import logging
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from fl5g_agent.detection.engine import Engine
from fl5g_agent.incidents import eve
from fl5g_agent.incidents.alert import Alert
from fl5g_agent.settings import AgentSettings
from fl5g_agent.store.window_samples import stamped
from fl5g_agent.subscribers.naming import Subscribers
from fl5g_agent.subscribers.sessions import SessionTable
from fl5g_shared.cli.display import printable
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES, NO_VERDICT, Missing
from fl5g_shared.model.drift import Drift
from fl5g_shared.model.model import Model, Verdicts
from fl5g_shared.sessions.events import Event

if TYPE_CHECKING:
    from fl5g_agent.store.buffer import TrainingBuffer
    from fl5g_agent.store.history import History

log = logging.getLogger(__name__)

FLUSH_SECONDS = 0.02
FLUSH_ROWS = 24_000
TICK_SECONDS = 0.5
DRIFT_ROWS_PER_TICK = 32


class Stores(NamedTuple):
    buffer: "TrainingBuffer"
    history: "History"

    def keep_windows(self, windows: NDArray[Any], origin: str, now: float) -> None:
        stored = stamped(windows, now)
        self.buffer.add_windows(stored, origin)
        self.history.add_windows(stored, origin, now)


class Pipeline:
    """`send_verdicts` also gets the number of the batch's first flow, its origin and the model's version."""

    def __init__(
        self,
        settings: AgentSettings,
        model: Model,
        send_verdicts: Callable[[Verdicts, int, str, int], None],
        send_alert: Callable[[bytes], None],
        stores: Stores | None = None,
    ) -> None:
        self.host = settings.host
        self.model = model  # another thread swaps it, by one assignment
        self.engine = Engine(settings.incidents)
        self.engine.keep_windows = stores.keep_windows if stores else None
        self.subscribers = Subscribers(settings.subscribers)
        self._rules_only = settings.incidents.rules_only
        self._send_verdicts, self._send_alert, self._stores = send_verdicts, send_alert, stores
        self._queue: dict[tuple[str, int], list[tuple[Flows, Verdicts]]] = {}  # by origin and model version
        self._queued = 0
        self._flushed_at = self._ticked_at = -math.inf
        self._counts = dict.fromkeys(
            ("classified", "no_verdict", "labelled", "compared", "agreed", "relabelled", "alerts"), 0
        )
        self._explained: set[tuple[bool, bool]] = set()
        self._by_class = np.zeros(len(CLASSES), np.int64)
        self._drift, self._drift_due = Drift(model.info.baseline), True

    def process(self, flows: Flows, origin: str, now: float) -> None:
        model = self.model
        flows, relabelled = flows.corrected()
        verdicts = model.classify(flows)
        self._send_verdicts(verdicts, self._counts["classified"], origin, model.info.version)
        if self._count(flows, verdicts, relabelled):
            self._explain(flows, verdicts, origin, model)
        self._queue.setdefault((origin, model.info.version), []).append((flows, verdicts))
        self._queued += len(flows)
        if self._queued >= FLUSH_ROWS:
            self.flush(now)

    def process_early(self, flows: Flows, origin: str, now: float) -> None:
        """Provisional copies of flows that will come again: never counted, published or stored."""
        model = self.model
        self._alert(
            self.engine.observe(flows, model.classify(flows), origin, model.info.version, now, early=True)
        )

    def follow(self, events: Iterable[Event]) -> None:
        for event in events:
            self.subscribers.sessions.apply(event)

    def to_eve(self, alert: Alert) -> dict[str, Any]:
        record = eve.to_eve(alert, self.host)
        record["alert"]["metadata"] |= self.subscribers.metadata(alert)
        return record

    def flush(self, now: float) -> None:
        """Detect, alert and store, for all that is queued."""
        self.engine.decisions.model = None if self._rules_only else self.model.host
        queue, self._queue, self._queued, self._flushed_at = self._queue, {}, 0, now
        for (origin, version), batches in queue.items():
            flows = Flows.concat([flows for flows, _ in batches])
            verdicts = Verdicts(*map(np.concatenate, zip(*(one for _, one in batches), strict=True)))
            self._alert(self.engine.observe(flows, verdicts, origin, version, now))
            if self._stores:
                if (rows := flows.distinct()) is not None:
                    flows = flows.take(rows)
                    verdicts = Verdicts(verdicts.classes[rows], verdicts.confidence[rows])
                self._stores.buffer.add(flows, origin)
                self._stores.history.add(flows, verdicts, origin, now)
                self._sample_drift(flows, verdicts)

    def tick(self, now: float) -> float:
        """When due, flush and close incidents that have timed out. Return the seconds to the next call."""
        if self._queued and abs(now - self._flushed_at) >= FLUSH_SECONDS:
            self.flush(now)
        if abs(now - self._ticked_at) >= TICK_SECONDS:
            self._ticked_at, self._drift_due = now, True
            self._alert(self.engine.tick(now))
        return FLUSH_SECONDS - abs(now - self._flushed_at) if self._queued else TICK_SECONDS

    def close_interrupted(self, now: float) -> None:
        """Close the incidents that a crash left open."""
        for last in self._stores.history.left_open() if self._stores else ():
            self._send(None, eve.interrupted(last, now))

    def close(self, now: float) -> None:
        """The input has ended: close every incident, and forget its sessions."""
        self.flush(now)
        self._alert(self.engine.close_all(now))
        self.subscribers.sessions = SessionTable()

    def status(self) -> dict[str, Any]:
        return {
            **self._counts,
            "verdicts": dict(zip(CLASSES, self._by_class.tolist(), strict=True)),
            "drift": self._drift.score(),
            "incidents": self.engine.status(),
        }

    def _count(self, flows: Flows, verdicts: Verdicts, relabelled: int) -> int:
        """Returns how many of the flows have no verdict."""
        counts = np.bincount(verdicts.classes - NO_VERDICT, minlength=len(CLASSES) + 1)
        self._by_class += counts[1:]
        self._counts["no_verdict"] += (unjudged := int(counts[0]))
        self._counts["classified"] += len(flows)
        self._counts["relabelled"] += relabelled
        if labelled := int(np.count_nonzero(flows.label >= 0)):
            self._counts["labelled"] += labelled
            compared = (flows.label >= 0) & (verdicts.classes != NO_VERDICT)
            self._counts["compared"] += int(np.count_nonzero(compared))
            self._counts["agreed"] += int(np.count_nonzero(compared & (flows.label == verdicts.classes)))
        return unjudged

    def _explain(self, flows: Flows, verdicts: Verdicts, origin: str, model: Model) -> None:
        """Say once why flows get no verdict, and what follows."""
        row = int(verdicts.classes.argmin())
        case = able, addressed = model.info.takes_partial, bool(flows.dst[row].as_py())
        if case not in self._explained:
            self._explained.add(case)
            log.warning(
                "no verdict for flows from %s that lack columns (%s): %s. %s",
                printable(origin),
                Missing(int(flows.missing[row])).spelling.replace("+", ", "),
                "too little is left"
                if able
                else "this model was trained on whole Argus records only; use the default model, or make "
                "one with `fl5g train`, and start a federation from that",
                "The rules and the host model still work"
                if addressed
                else "They have no addresses either, so they can raise no alert",
            )

    def _alert(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self._send(alert, self.to_eve(alert))

    def _send(self, alert: Alert | None, record: dict[str, Any]) -> None:
        self._counts["alerts"] += 1
        if self._stores:
            self._stores.history.record(alert, record)
        self._send_alert(msgspec.json.encode(record))

    def _sample_drift(self, flows: Flows, verdicts: Verdicts) -> None:
        if self._drift_due:
            self._drift_due = False
            if (baseline := self.model.info.baseline) != self._drift.baseline:
                self._drift = Drift(baseline)
            benign = np.flatnonzero((verdicts.classes == BENIGN) & (flows.missing == 0))
            self._drift.observe(flows.take(benign[:: 1 + len(benign) // DRIFT_ROWS_PER_TICK]))
