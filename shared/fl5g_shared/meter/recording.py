"""A recording's frames through one meter, to batches of flows."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.meter.meter import Meter
from fl5g_shared.meter.packets import Frames
from fl5g_shared.sessions.events import Event

BATCH_FLOWS = 8192
CURRENT_SECONDS = 60  # a pipe whose packets are dated this near to now carries a live capture
STALL_SECONDS = 5  # any other is only slow, unless it is silent for this long

log = logging.getLogger(__name__)


def metered(
    batches: Iterable[Frames],
    name: str,
    gtpu_ports: Sequence[int],
    piped: bool = False,
    details: bool = False,
) -> Iterator[ParsedBatch]:
    """A failure to read is raised after the flows of all the packets before it."""
    meter, clock = Meter(details=details, gtpu_ports=tuple(gtpu_ports)), _PipeClock()
    held: list[Flows] = []
    sessions: list[Event] = []
    rows, link, failure = 0, None, None
    try:
        for frames in batches:
            if len(frames.frames):
                link = link or int(frames.frames["link"][0])
                if piped:
                    clock.saw(frames, time.time())
                flows = meter.feed(frames)
                sessions += meter.sessions
            elif piped and (moment := clock.in_silence(time.time())):
                flows = meter.expire(moment)
            else:
                continue
            if len(flows):
                held.append(flows)
                rows += len(flows)
            if sessions and (piped or max(rows, len(sessions)) >= BATCH_FLOWS):
                yield ParsedBatch(Flows.of(0), sessions=sessions)
                sessions = []
            if held and (piped or rows >= BATCH_FLOWS):
                yield from map(ParsedBatch, _in_batches(held))
                held, rows = [], 0
    except InputError as error:
        failure = error
    if sessions:
        yield ParsedBatch(Flows.of(0), sessions=sessions)
    while len(flows := Flows.concat([*held, meter.finish(BATCH_FLOWS)])):
        yield ParsedBatch(flows)
        held = []
    counters = meter.counters()
    packets, unparsed = counters["packets"], counters["unparsed"]
    if 2 * unparsed > packets:
        log.warning(
            "%s: %d of %d packets could not be parsed, so what they carry was not examined (link type %d)",
            *(name, unparsed, packets, link or 0),
        )
    if skipped := counters["pfcp_skipped"]:
        log.warning(
            "%s: %d PFCP datagrams came too fast to follow, so subscribers may go unnamed", name, skipped
        )
    if failure:
        raise failure


def _in_batches(held: Sequence[Flows]) -> Iterator[Flows]:
    """Small ones joined and large ones cut, since the stages after this are quickest near BATCH_FLOWS."""
    *small, last = held
    for flows in [Flows.concat(small), last] if len(last) >= BATCH_FLOWS else [Flows.concat(held)]:
        yield from flows.pieces(2 * BATCH_FLOWS)


class _PipeClock:
    """What time it is in a capture while its pipe is silent."""

    def __init__(self) -> None:
        self._packet_time = self._arrival = 0.0

    def saw(self, frames: Frames, now: float) -> None:
        latest = np.sort(frames.frames["time"][-3:])  # the middle one is not a wild one
        self._packet_time, self._arrival = int(latest[(len(latest) - 1) // 2]) / 1e6, now

    def in_silence(self, now: float) -> float | None:
        current, silence = abs(self._arrival - self._packet_time) < CURRENT_SECONDS, now - self._arrival
        return self._packet_time + silence if self._arrival and (current or silence > STALL_SECONDS) else None
