"""The flow meter: captured frames in, flow records out, in about the order of their start times."""

from collections.abc import Iterable
from typing import Any

from fl5g_shared.flows.batch import Flows
from fl5g_shared.meter.floods import AGE, Floods
from fl5g_shared.meter.packets import Frames
from fl5g_shared.meter.parser import Parser
from fl5g_shared.meter.records import as_flows
from fl5g_shared.meter.table import SECOND, Slices, Table
from fl5g_shared.sessions.events import Event
from fl5g_shared.sessions.follower import Follower

MAX_FLOWS = 1 << 19

_NOTHING = Flows.of(0)


class Meter:
    """With `details`, records carry `Flows.details`. Other options are the parser's."""

    def __init__(
        self, max_flows: int = MAX_FLOWS, *, early: bool = False, details: bool = False, **parsing: Any
    ) -> None:
        self._parser = Parser(**parsing)
        self._table = Table(max_flows)
        self._floods = Floods() if early else None
        self._details = details
        self._follower = Follower()
        self.sessions: list[Event] = []  # what the frames of the last `feed` said of sessions
        self._examined = self._early_records = 0

    def feed(self, frames: Frames) -> Flows:
        """The records that are due by the time of these frames."""
        packets = self._parser.parse(frames)
        self.sessions = self._follower.feed(frames.data, *self._parser.pfcp) if self._parser.pfcp else []
        return self._records(self._table.add(packets))

    def expire(self, now: float) -> Flows:
        """The records that are due at `now`, in seconds, on a quiet link. Many take several calls."""
        return self._records(self._table.expire(round(now * SECOND)))

    def early(self) -> Flows:
        """Provisional copies of a flood's flows, as of the last `feed` or `expire`. Each is given once."""
        if self._floods is None:
            return _NOTHING
        first = max(self._examined, self._table.waiting)
        self._examined = self._table.first_younger(AGE, first)
        flows = self._records(map(self._floods.pick, self._table.between(first, self._examined)))
        self._early_records += len(flows)
        return flows

    def finish(self, most: int | None = None) -> Flows:
        """All the records that are left, or the oldest `most` of them."""
        return self._records(self._table.finish(most))

    def counters(self) -> dict[str, int]:
        """`evicted` counts the records that a full table reported before their time."""
        return {
            **self._parser.counters(),
            "records": self._table.waiting - 1,
            "open_flows": self._table.next - self._table.waiting,
            "evicted": self._table.evicted,
            "pfcp_skipped": self._follower.skipped,
            "early_records": self._early_records,
        }

    def _records(self, parts: Iterable[Slices]) -> Flows:
        batches = [as_flows(part, self._details) for part in parts if len(part.flows)]
        return Flows.concat(batches) if batches else _NOTHING
