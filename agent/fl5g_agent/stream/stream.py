"""The stream: messages in, verdicts out, and the rest when there is a moment."""

import time
from typing import Any

from fl5g_agent.stream.aftercare import Aftercare, Judged
from fl5g_agent.stream.intake import Intake
from fl5g_agent.stream.sockets import Inlet, Publisher
from fl5g_agent.stream.swap import ActiveModel
from fl5g_agent.stream.tally import LatencyTally


class Stream:
    def __init__(
        self, inlet: Inlet, intake: Intake, active: ActiveModel, publisher: Publisher, aftercare: Aftercare
    ) -> None:
        self._inlet, self._intake, self._active = inlet, intake, active
        self._publisher, self._aftercare = publisher, aftercare
        self._classified = 0
        self._backlog = 0
        self._latency = LatencyTally()

    def classify_arrivals(self) -> None:
        began = time.perf_counter()
        if not (messages := self._inlet.receive()):
            return
        model = self._active.model
        for origin, flows in self._intake.take(messages, time.time()):
            verdicts = model.classify(flows)
            self._publisher.verdicts(verdicts, self._classified, origin, model.info.version)
            self._classified += len(flows)
            self._aftercare.gather(Judged(flows, verdicts, origin, model.info), time.time())
        self._backlog = len(messages) - 1
        self._latency.add(time.perf_counter() - began)

    def note_lull(self) -> None:
        self._backlog = 0
        self._aftercare.take_all_steps()

    def finish(self) -> None:
        """Classify what senders have already handed over, then close every incident."""

        def take() -> None:
            self.classify_arrivals()
            self._aftercare.work(time.time())

        self._inlet.drain(take)
        self._aftercare.finish(time.time())

    def status(self) -> dict[str, Any]:
        self._aftercare.catch_up(time.time())
        return {
            "classified": self._classified,
            **self._intake.status(),
            **self._active.status(),
            **self._aftercare.status(),
            "backlog": self._backlog,
            "latency": self._latency.status(),
            "listen": self._inlet.listener.endpoint,
            "publish": self._publisher.listener.endpoint,
            "publish_dropped": dict(self._publisher.dropped),
            "connections": {
                name: {"open": len(listener.connections), "dropped": listener.dropped}
                for name, listener in (
                    ("listen", self._inlet.listener),
                    ("publish", self._publisher.listener),
                )
            },
        }
