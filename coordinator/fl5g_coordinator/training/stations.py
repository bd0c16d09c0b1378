"""Asking the stations something, and noting in the history what their replies tell of them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from fl5g_coordinator.training.history import StationRecord
from fl5g_shared.cli.display import printable
from fl5g_shared.federation import messages
from fl5g_shared.federation.messages import Failure, MessageError, Transport
from fl5g_shared.flows.schema import CLASSES

R = TypeVar("R", bound=messages.Reply)
log = logging.getLogger(__name__)


class StationRpc:
    def __init__(
        self, transport: Transport, records: dict[str, StationRecord], clock: Callable[[], float]
    ) -> None:
        self._transport = transport
        self._clock = clock
        self.records = records
        self.reset_counters()

    def reset_counters(self) -> None:
        self.bytes_sent = self.bytes_received = 0
        self.failures: dict[str, str] = {}

    def reachable(self) -> list[str]:
        return sorted(self._transport.stations())

    def ask(self, request: messages.Request, expected: type[R], stations: Sequence[str]) -> dict[str, R]:
        """The well-formed replies of the expected kind. Anything else is that station's last error."""
        return self._ask(dict.fromkeys(stations, messages.encode(request)), expected)

    def ask_each(self, requests: Mapping[str, messages.Request], expected: type[R]) -> dict[str, R]:
        return self._ask({name: messages.encode(request) for name, request in requests.items()}, expected)

    def _ask(self, requests: Mapping[str, bytes], expected: type[R]) -> dict[str, R]:
        answers = self._transport.ask(requests) if requests else {}
        self.bytes_sent += sum(map(len, requests.values()))
        replies: dict[str, R] = {}
        for name in requests:
            self.records.setdefault(name, StationRecord())
            reply = self._read(name, answers.get(name, Failure("no reply before the deadline")))
            if isinstance(reply, expected):
                replies[name] = reply
                self._update_record(self.records[name], reply)
            elif isinstance(reply, Failure | messages.ErrorReply):
                self.failures[name] = self.record_error(name, reply.reason)
            else:
                self.failures[name] = self.record_error(name, "its reply is to another request")
        return replies

    def record_error(self, name: str, reason: str) -> str:
        """Make this a station's last error, and return it in a form that is safe to show."""
        record, reason = self.records[name], printable(reason)[: messages.MAX_REASON]
        if reason != record.last_error:
            log.warning("station %s: %s", name, reason)
        record.last_error, record.last_error_at = reason, self._clock()
        return reason

    def _read(self, name: str, answer: bytes | Failure) -> messages.Reply | Failure:
        if isinstance(answer, Failure):
            return answer
        self.bytes_received += len(answer)
        self.records[name].last_contact = self._clock()
        try:
            return messages.decode_reply(answer)
        except MessageError as error:
            return Failure(str(error))

    def _update_record(self, record: StationRecord, reply: messages.Reply) -> None:
        match reply:
            case messages.StatusReply(version=version, pinned=pinned, labels=labels):
                record.model_version, record.pinned, record.revision = version, pinned, labels.revision
                record.labels = {name: n for name, n in zip(CLASSES, labels.counts, strict=True) if n}
            case messages.DeployReply(status=status):
                self._update_record(record, status)
                running = (reply.previous if reply.refusal else reply.candidate).scores
                record.accuracy = running.accuracy if running.rows else None
                record.false_alarm_rate = running.false_alarm_rate
