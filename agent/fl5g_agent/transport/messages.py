"""From messages to flows, with a count of everything that was not one."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fl5g_agent.transport.origins import GapCounter, Origins
from fl5g_shared import wire
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch

UNNAMED_ORIGIN = "unnamed"
PIECE_ROWS = 12_000  # of a large message, judged at once
COMPLAINTS_PER_MINUTE = 60

log = logging.getLogger(__name__)


class RawMessage(NamedTuple):
    body: wire.Frame | None  # None if it was too large to keep
    envelope: bytes | None = None
    refusal: str = ""  # in what way


@dataclass
class MessageCounts:
    total: int = 0
    empty: int = 0
    garbage: int = 0
    oversized: int = 0


class MessageDecoder:
    """`received` counts every record, and `rejected` those of no use. A useless message counts as one."""

    def __init__(self, numbering: GapCounter, origins: Origins) -> None:
        self.received = self.rejected = self.relabelled = self.unknown_labels = 0
        self._numbering = numbering
        self._messages = MessageCounts()
        self._origins = origins
        self._last_complaint: str | None = None
        self._minute, self._complaints = 0, 0

    def take(self, messages: Sequence[RawMessage], now: float) -> Iterator[tuple[str, Flows]]:
        """The flows in order of arrival, with their origins and with corrected labels."""
        opened = [one for message in messages if (one := self._open(message, now))]
        for (origin, header), run in itertools.groupby(
            opened, lambda one: (one[0], wire.header_line(one[1]))
        ):
            for reading in self._read([body for _, body in run], header, origin, now):
                flows, relabelled = reading.flows.corrected()
                self.received += len(flows) + reading.rejected
                self.rejected += reading.rejected
                self.relabelled += relabelled
                self.unknown_labels += reading.unknown_labels
                for place, fault in itertools.islice(reading.faults.items(), COMPLAINTS_PER_MINUTE):
                    self._complain(
                        origin, f"{'line' if header else 'row'} {place} skipped: {fault.cause}", now
                    )
                if len(flows):
                    heard = self._origins.heard(origin, now)
                    heard.flows += len(flows)
                    heard.last_flow = now
                    yield from ((origin, piece) for piece in flows.pieces(PIECE_ROWS))

    def status(self) -> dict[str, Any]:
        return {
            "received": self.received,
            "rejected": self.rejected,
            "relabelled": self.relabelled,
            "unknown_labels": self.unknown_labels,
            "last_rejection": self._last_complaint,
            "messages": asdict(self._messages) | {"lost": self._numbering.lost},
            "origins": self._origins.status(),
            "sensors": {"error": self._origins.error},
        }

    def _open(self, message: RawMessage, now: float) -> tuple[str, wire.Frame] | None:
        self._messages.total += 1
        origin, heartbeat = UNNAMED_ORIGIN, False
        if message.envelope:
            try:
                origin, heartbeat = self._note(wire.decode_metadata(message.envelope), now)
            except InputError as error:
                self._complain(origin, str(error), now)  # its flows are none the worse for that
        if message.body:
            return origin, message.body
        if message.body is None:
            self._messages.oversized += 1
            self._refuse(origin, message.refusal, now)
        elif not heartbeat:
            self._messages.empty += 1
            self._refuse(origin, "it is empty", now)
        return None

    def _note(self, envelope: wire.Metadata, now: float) -> tuple[str, bool]:
        origin = printable(envelope.origin)
        if envelope.number is not None and (
            lost := self._numbering.note(envelope.sender or origin, envelope.number)
        ):
            self._complain(origin, f"{lost} messages were lost on the way", now)
        if envelope.health is not None:
            self._origins.heard(origin, now, envelope.health)
        return origin, envelope.health is not None

    def _read(
        self, bodies: list[wire.Frame], header: bytes, origin: str, now: float
    ) -> Iterator[ParsedBatch]:
        """Messages that waited together under one header cost one parse, unless something is amiss."""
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
        self._complain(origin, f"message refused: {why}", now)

    def _complain(self, origin: str, what: str, now: float) -> None:
        self._last_complaint = f"{origin}: {printable(what)}"
        if now // 60 != self._minute:
            self._minute, self._complaints = int(now // 60), 0
        self._complaints += 1
        if self._complaints <= COMPLAINTS_PER_MINUTE:
            last = self._complaints == COMPLAINTS_PER_MINUTE
            log.warning(
                "%s%s", self._last_complaint, "; the rest of this minute's are only counted" if last else ""
            )
