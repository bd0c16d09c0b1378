"""The Flower ServerApp: the round loop, with its messages carried by Flower.

Its process lasts for one run: a series of rounds, or a delivery of the global model.
"""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx
from flwr.app import Context, Message, MessageType
from flwr.serverapp import Grid, ServerApp

from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.link.superlink import RunConfig, poll_period
from fl5g_coordinator.training.rounds import RoundLoop
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation.flower import MESSAGE_UNAVAILABLE, NODE_UNAVAILABLE, content_of, payload
from fl5g_shared.federation.messages import MAX_REASON, Failure

GONE, LATE = Failure("it lost its connection"), Failure("it missed the deadline")

_UNAVAILABLE = {NODE_UNAVAILABLE: GONE, MESSAGE_UNAVAILABLE: LATE}

app = ServerApp()


@app.main()
def main(grid: Grid, _: Context) -> None:
    try:
        config = RunConfig.from_environment(os.environ)
        state_dir = Path(config.state_dir)
        transport = GridTransport(grid, StationRegistry(state_dir), config.deadline)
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

    def __init__(self, grid: Grid, registry: StationRegistry, deadline: float) -> None:
        self._registry = registry
        self._grid = grid
        self._deadline = deadline

    def stations(self) -> Sequence[str]:
        return sorted(self._nodes())

    def ask(self, requests: Mapping[str, bytes]) -> Mapping[str, bytes | Failure]:
        """A message's TTL is the deadline, so no station starts on one that nobody waits for.

        Each reply is awaited on its own thread: Flower blocks on one that was only half uploaded, and raises
        on one that is malformed, and neither may cost the other stations their round.
        """
        end = time.monotonic() + self._deadline
        nodes = {name: node for name, node in self._nodes().items() if name in requests}
        contents = {request: content_of(request) for request in set(requests.values())}
        messages = [
            Message(contents[requests[name]], node.id, MessageType.TRAIN, ttl=self._deadline)
            for name, node in nodes.items()
        ]
        pause = poll_period(len(nodes))
        awaited = {
            name: _ReplyWaiter(self._grid, message_id, end, pause)
            for name, message_id in zip(nodes, self._grid.push_messages(messages), strict=True)
        }
        for name, one in awaited.items():
            while one.is_alive() and time.monotonic() < end and self._nodes().get(name) == nodes[name]:
                one.join(1)
        missing = GONE if time.monotonic() < end else LATE
        replies = {name: one.give_up() for name, one in awaited.items()}
        return {name: missing if (reply := replies.get(name)) is None else reply for name in requests}

    def _nodes(self) -> dict[str, _Node]:
        """By enrolled key: a node that is revoked, or was registered in any other way, takes no part."""
        return {
            name: _Node(node.node_id, node.last_activated_at)
            for node in self._grid.get_nodes()
            if (name := self._registry.with_key(node.public_key.decode()))
        }


class _ReplyWaiter(threading.Thread):
    def __init__(self, grid: Grid, message_id: str, end: float, pause: float) -> None:
        super().__init__(daemon=True)
        self._grid, self._message_id, self._end, self._pause = grid, message_id, end, pause
        self._reply: bytes | Failure | None = None
        self.start()

    def run(self) -> None:
        while self._reply is None and time.monotonic() < self._end:
            time.sleep(self._pause)
            try:
                for message in self._grid.pull_messages([self._message_id]):
                    if message.metadata.reply_to_message_id == self._message_id:
                        self._reply = _payload(message)
            except (ValueError, TypeError, KeyError, httpx.HTTPError) as error:
                self._reply = Failure(f"its reply cannot be read: {error!r}"[:MAX_REASON])

    def give_up(self) -> bytes | Failure | None:
        self._end = 0
        return self._reply


def _payload(reply: Message) -> bytes | Failure:
    if reply.has_error():
        return _UNAVAILABLE.get(reply.error.code, Failure(str(reply.error.reason)[:MAX_REASON]))
    return payload(reply)
