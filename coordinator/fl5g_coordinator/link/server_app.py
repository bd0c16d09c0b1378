"""The Flower ServerApp: the round loop, with its messages carried by Flower.

Its process lasts for one run: a series of rounds, or a delivery of the global model.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx
from flwr.app import Context, Message, MessageType
from flwr.serverapp import Grid, ServerApp

from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.link.notices import ServerAppNotices
from fl5g_coordinator.link.superlink import RunConfig
from fl5g_coordinator.training.rounds import RoundLoop
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation.flower import MESSAGE_UNAVAILABLE, NODE_UNAVAILABLE, content_of, payload
from fl5g_shared.federation.messages import MAX_REASON, Failure

GONE, LATE = Failure("it lost its connection"), Failure("it missed the deadline")

POLL_PERIOD = 0.5  # without a notice from the gateway, one station's reply is asked for this often
PULL_PATIENCE = 0.5  # for one reply, before the next is pulled beside it
CHECK_NODES_EVERY = 2.0

_UNAVAILABLE = {NODE_UNAVAILABLE: GONE, MESSAGE_UNAVAILABLE: LATE}

app = ServerApp()


@app.main()
def main(grid: Grid, _: Context) -> None:
    try:
        config = RunConfig.from_environment(os.environ)
        state_dir = Path(config.state_dir)
        transport = GridTransport(
            grid, StationRegistry(state_dir), ServerAppNotices(os.environ), config.deadline
        )
        loop = RoundLoop(state_dir, transport, config.learning)
        if loop.sync() and config.run_type == "train":
            for _record in loop.run():
                pass  # each round is saved in the history, where the coordinator reads it
    except (Fl5gError, OSError) as error:
        print(error, flush=True)  # the coordinator shows the last lines; Flower would print more after them
        os._exit(1)


class _Node(NamedTuple):
    id: int
    since: str  # a SuperNode that has started again has forgotten its message


class GridTransport:
    """Never waits past the deadline."""

    def __init__(
        self, grid: Grid, registry: StationRegistry, notices: ServerAppNotices, deadline: float
    ) -> None:
        self._notices = notices
        self._registry = registry
        self._grid = grid
        self._deadline = deadline

    def stations(self) -> Sequence[str]:
        return sorted(self._nodes())

    def ask(self, requests: Mapping[str, bytes]) -> Mapping[str, bytes | Failure]:
        """A message's TTL is the deadline, so no station starts on one that nobody waits for.

        Each reply is pulled on its own thread: Flower blocks on one that was only half uploaded, and raises
        on one that is malformed, and neither may cost the other stations their round.
        """
        end = time.monotonic() + self._deadline
        nodes = {name: node for name, node in self._nodes().items() if name in requests}
        contents = {request: content_of(request) for request in set(requests.values())}
        messages = [
            Message(contents[requests[name]], node.id, MessageType.TRAIN, ttl=self._deadline)
            for name, node in nodes.items()
        ]
        message_ids = dict(zip(nodes, self._grid.push_messages(messages), strict=True))
        self._notices.pushed()
        replies = self._collect(message_ids, nodes, end)
        missing = GONE if time.monotonic() < end else LATE
        return {name: replies.get(name, missing) for name in requests}

    def _collect(
        self, message_ids: Mapping[str, str], nodes: Mapping[str, _Node], end: float
    ) -> dict[str, bytes | Failure]:
        """Pull a station's reply when the gateway says that it has come, and otherwise each in turn."""
        awaited, noticed = deque(message_ids), deque[str]()
        pulls: dict[str, _Pull] = {}
        next_check = time.monotonic() + CHECK_NODES_EVERY
        while awaited and time.monotonic() < end:
            noticed += self._notices.replied(0 if noticed else POLL_PERIOD)
            awaited.rotate()
            name = noticed.popleft() if noticed else awaited[0]
            if name in awaited:
                if name not in pulls or pulls[name].found_nothing():
                    pulls[name] = _Pull(self._grid, message_ids[name])
                pulls[name].join(min(PULL_PATIENCE, end - time.monotonic()))
            if time.monotonic() >= next_check:
                present, next_check = self._nodes(), time.monotonic() + CHECK_NODES_EVERY
                awaited = deque(one for one in awaited if present.get(one) == nodes[one] or one in noticed)
            awaited = deque(one for one in awaited if one not in pulls or pulls[one].reply is None)
        return {name: pull.reply for name, pull in pulls.items() if pull.reply is not None}

    def _nodes(self) -> dict[str, _Node]:
        """By enrolled key: a node that is revoked, or was registered in any other way, takes no part."""
        return {
            name: _Node(node.node_id, node.last_activated_at)
            for node in self._grid.get_nodes()
            if (name := self._registry.with_key(node.public_key.decode()))
        }


class _Pull(threading.Thread):
    """One try at one reply."""

    def __init__(self, grid: Grid, message_id: str) -> None:
        super().__init__(daemon=True)
        self._grid, self._message_id = grid, message_id
        self.reply: bytes | Failure | None = None
        self.start()

    def run(self) -> None:
        try:
            for message in self._grid.pull_messages([self._message_id]):
                if message.metadata.reply_to_message_id == self._message_id:
                    self.reply = _payload(message)
        except (ValueError, TypeError, KeyError, httpx.HTTPError) as error:
            self.reply = Failure(f"its reply cannot be read: {error!r}"[:MAX_REASON])

    def found_nothing(self) -> bool:
        return not self.is_alive() and self.reply is None


def _payload(reply: Message) -> bytes | Failure:
    if reply.has_error():
        return _UNAVAILABLE.get(reply.error.code, Failure(str(reply.error.reason)[:MAX_REASON]))
    return payload(reply)
