"""From messages to flows, with a count of everything that was not one."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fl5g_agent.transport.origins import GapCounter, Origins
from fl5g_shared import wire
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.notice import FormatNotice
from fl5g_shared.sessions.events import Event

UNNAMED_ORIGIN = "unnamed"
PIECE_ROWS = 12_000  # of a large message, classified at once
WARNINGS_PER_MINUTE = 60

log = logging.getLogger(__name__)


class RawMessage(NamedTuple):
    body: wire.Frame | None  # None if it was too large to keep
    metadata: bytes | None = None
    refusal: str = ""  # which limit it passed


class Arrival(NamedTuple):
    origin: str
    flows: Flows
    early: bool  # provisional copies, which are in no count of flows


class _Body(NamedTuple):
    origin: str
    frame: wire.Frame
    early: bool


@dataclass
class MessageCounts:
    total: int = 0
    empty: int = 0
    garbage: int = 0  # malformed
    oversized: int = 0


class MessageDecoder:
    """`received` counts every record, and `rejected` the invalid ones. A refused message counts as one."""

    def __init__(self, gaps: GapCounter, origins: Origins) -> None:
        self.received = self.rejected = self.unknown_labels = 0
        self.on_sessions: Callable[[Sequence[Event]], None] | None = None
        self._on_n4: deque[str] = deque(maxlen=255)  # origins that have sent sessions
        self._gaps = gaps
        self._notice = FormatNotice()
        self._messages = MessageCounts()
        self._origins = origins
        self._last_warning: str | None = None
        self._minute, self._warnings = 0, 0

    def decode(self, messages: Sequence[RawMessage], now: float) -> Iterator[Arrival]:
        """The flows in order of arrival."""
        bodies = [one for message in messages if (one := self._unwrap(message, now))]
        for (origin, early, header), run in itertools.groupby(
            bodies, lambda one: (one.origin, one.early, wire.header_line(one.frame))
        ):
            for batch in self._read([one.frame for one in run], header, origin, now):
                flows = batch.flows
                self.received += batch.rejected + (0 if early else len(flows))
                self.rejected += batch.rejected
                self.unknown_labels += batch.unknown_labels
                if batch.layout.convert and (news := self._notice.news(batch)):
                    log.warning("%s: %s", printable(origin), news)
                for place, fault in itertools.islice(batch.errors.items(), WARNINGS_PER_MINUTE):
                    self._warn(origin, f"{'line' if header else 'row'} {place} skipped: {fault.cause}", now)
                if len(flows) and not early:
                    heard = self._origins.heard(origin, now)
                    heard.flows += len(flows)
                    heard.last_flow = now
                yield from (Arrival(origin, piece, early) for piece in flows.pieces(PIECE_ROWS))

    def status(self) -> dict[str, Any]:
        return {
            "received": self.received,
            "rejected": self.rejected,
            "unknown_labels": self.unknown_labels,
            "last_rejection": self._last_warning,
            "messages": asdict(self._messages) | {"lost": self._gaps.lost},
            "origins": self._origins.status(),
            "sensors": {"error": self._origins.error},
        }

    def _unwrap(self, message: RawMessage, now: float) -> _Body | None:
        self._messages.total += 1
        origin, heartbeat, early = UNNAMED_ORIGIN, False, False
        if message.metadata:
            try:
                metadata = wire.decode_metadata(message.metadata)
                origin = self._record_metadata(metadata, now)
                heartbeat, early = metadata.health is not None, metadata.early
            except InputError as error:
                self._warn(origin, str(error), now)  # its flows are still used
        if message.body:
            return _Body(origin, message.body, early)
        if message.body is None:
            self._messages.oversized += 1
            self._refuse(origin, message.refusal, now)
        elif not heartbeat:
            self._messages.empty += 1
            self._refuse(origin, "it is empty", now)
        return None

    def _record_metadata(self, metadata: wire.Metadata, now: float) -> str:
        origin = printable(metadata.origin)
        lost = metadata.number is not None and self._gaps.note(metadata.sender or origin, metadata.number)
        if lost:
            self._warn(origin, f"{lost} messages were lost on the way", now)
        if metadata.health is not None:
            self._origins.heard(origin, now, metadata.health)
        if (lost or metadata.number == 0) and origin in self._on_n4 and self.on_sessions:
            self.on_sessions([Event("gap", now)])  # sessions may have changed hands meanwhile
        if metadata.sessions and self.on_sessions:
            if origin not in self._on_n4:
                self._on_n4.append(origin)
            self.on_sessions(metadata.sessions)
        return origin

    def _read(
        self, bodies: list[wire.Frame], header: bytes, origin: str, now: float
    ) -> Iterator[ParsedBatch]:
        """Consecutive messages with the same header are parsed as one, unless one has a bad row."""
        if header and len(bodies) > 1 and (joined := wire.decode_together(bodies, header)):
            yield from joined
            return
        for body in bodies:
            try:
                yield from wire.decode_body(body)
            except InputError as error:
                self._messages.garbage += 1
                self._refuse(origin, str(error), now)

    def _refuse(self, origin: str, why: str, now: float) -> None:
        self.received += 1
        self.rejected += 1
        self._warn(origin, f"message refused: {why}", now)

    def _warn(self, origin: str, what: str, now: float) -> None:
        self._last_warning = f"{origin}: {printable(what)}"
        if now // 60 != self._minute:
            self._minute, self._warnings = int(now // 60), 0
        self._warnings += 1
        if self._warnings <= WARNINGS_PER_MINUTE:
            last = self._warnings == WARNINGS_PER_MINUTE
            log.warning(
                "%s%s", self._last_warning, "; the rest of this minute's are only counted" if last else ""
            )
