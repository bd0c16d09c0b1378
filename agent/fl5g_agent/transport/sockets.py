"""The agent's two ZeroMQ endpoints: flows in; alerts and verdicts out."""

import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import zmq

from fl5g_agent.transport.connection import Connection, Role
from fl5g_agent.transport.listener import Listener
from fl5g_agent.transport.messages import RawMessage
from fl5g_shared import wire
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import Verdicts

# A connection takes one descriptor, or four with CURVE: at most 640 of the usual 1,024.
SENDERS = Role(zmq.PULL, (b"PUSH",), wire.MAX_MESSAGE_BYTES, connections=128)
SUBSCRIBERS = Role(zmq.XPUB, (b"SUB", b"XSUB"), 1024, connections=32)

ALLOWANCE_BYTES = 768 << 10  # of an unfinished message; to be read further, a sender needs a credit
CREDITS = 2
CREDIT_SECONDS = 10  # for each further ALLOWANCE_BYTES, while others wait for the credit
BATCH_BYTES, BATCH_MESSAGES, BATCH_READS = 2 << 20, 256, 16
DRAIN_SECONDS, LINGER_SECONDS, QUIET_SECONDS = 3, 1, 0.1
VERDICTS_PER_MESSAGE = 2048
TOPICS = ALERTS, VERDICTS = b"alerts", b"verdicts"

_NAMES = np.array([*CLASSES, None], object)  # NO_VERDICT is the last


class FlowListener:
    """A PULL socket whose senders share one bound on memory."""

    def __init__(self, endpoint: str, state_dir: Path) -> None:
        self.listener = Listener(endpoint, SENDERS, state_dir)
        self._credits: dict[Connection, float] = {}  # when each last finished a message or ALLOWANCE_BYTES
        self._waiting: list[Connection] = []

    def receive(self) -> list[RawMessage]:
        """Take what has arrived. That is nothing, if no message is whole yet."""
        messages: list[RawMessage] = []
        size, now = 0, time.monotonic()
        for _ in range(BATCH_READS):
            if not (ready := self.listener.ready(now)):
                break
            for sender in ready:
                progress = sender.held // ALLOWANCE_BYTES
                arrived = self.listener.advance(sender, now)
                messages += arrived
                size += sum(len(message.body or b"") for message in arrived)
                self._update_credit(sender, bool(arrived) or sender.held // ALLOWANCE_BYTES > progress, now)
                if size >= BATCH_BYTES or len(messages) >= BATCH_MESSAGES:
                    return messages
        return messages

    def check(self, now: float) -> None:
        self.listener.check(now)
        self._grant(now)
        for sender, since in self._credits.items():
            if self._waiting and now - since > CREDIT_SECONDS:
                self.listener.drop(sender, "it was too slow with a large message, while others waited")
        self._grant(now)

    def drain(self, take: Callable[[], None]) -> None:
        """Accept no more senders, and call `take` until all that they sent has been read."""
        self.listener.stop_accepting()
        deadline = time.monotonic() + DRAIN_SECONDS  # senders over TCP cannot be turned away, and may go on
        if self.listener.endpoint.startswith("ipc://"):
            deadline = math.inf
            for sender in self.listener.connections:
                with suppress(OSError):
                    sender.socket.shutdown(socket.SHUT_RDWR)
        while time.monotonic() < deadline and self.listener.wait(QUIET_SECONDS):
            take()

    def _update_credit(self, sender: Connection, progressed: bool, now: float) -> None:
        if sender.held <= ALLOWANCE_BYTES:
            self._credits.pop(sender, None)
            if sender.paused:  # with CURVE, a message can come out whole while its sender waits
                self._waiting.remove(sender)
                self._pause(sender, False)
        elif sender not in self._credits and not sender.paused:
            self._waiting.append(sender)
            self._pause(sender, True)
        elif sender in self._credits and progressed:
            self._credits[sender] = now
        if self._waiting or self._credits:
            self._grant(now)

    def _grant(self, now: float) -> None:
        """Hand free credits to those that have waited longest."""
        self._credits = {one: since for one, since in self._credits.items() if self.listener.is_open(one)}
        self._waiting = list(filter(self.listener.is_open, self._waiting))
        while self._waiting and len(self._credits) < CREDITS:
            sender = self._waiting.pop(0)
            self._credits[sender] = sender.last_bytes = now
            self._pause(sender, False)

    def _pause(self, sender: Connection, paused: bool) -> None:
        if self.listener.is_open(sender):
            with self.listener.using(sender):
                sender.paused = paused


class Publisher:
    """A PUB socket with a queue for each subscriber. Verdicts that nobody wants are not even written."""

    def __init__(self, endpoint: str, state_dir: Path) -> None:
        self.listener = Listener(endpoint, SUBSCRIBERS, state_dir)
        self.dropped = {topic.decode(): 0 for topic in TOPICS}  # records, once for each subscriber

    def alert(self, line: bytes) -> None:
        self._send(ALERTS, line, 1)

    def verdicts(self, verdicts: Verdicts, first: int, origin: str, model_version: int) -> None:
        if not self._subscribers(VERDICTS):
            return
        names = _NAMES.take(verdicts.classes).tolist()
        confidence = (np.rint(verdicts.confidence * np.float64(1e4)) / 1e4).tolist()
        for start in range(0, len(names), VERDICTS_PER_MESSAGE):
            rows = slice(start, start + VERDICTS_PER_MESSAGE)
            about = {"origin": origin, "model_version": model_version, "first": first + start}
            body = msgspec.json.encode(about | {"class": names[rows], "confidence": confidence[rows]})
            self._send(VERDICTS, body, min(VERDICTS_PER_MESSAGE, len(names) - start))

    def serve(self) -> None:
        """Take in subscribers and subscriptions, and write to those that have room again."""
        now = time.monotonic()
        for subscriber in self.listener.ready(now):
            _subscribe(subscriber, self.listener.advance(subscriber, now))

    def close(self) -> None:
        self.listener.stop_accepting()
        deadline = time.monotonic() + LINGER_SECONDS
        while time.monotonic() < deadline and (subscribers := self.listener.connections):
            if self.listener.wait(QUIET_SECONDS):
                self.serve()
            elif not any(one.unsent for one in subscribers):
                break
        self.listener.close()

    def _subscribers(self, topic: bytes) -> list[Connection]:
        return [one for one in self.listener.connections if any(map(topic.startswith, one.topics))]

    def _send(self, topic: bytes, body: bytes, records: int) -> None:
        for subscriber in self._subscribers(topic):
            sent = False
            with self.listener.using(subscriber):
                sent = subscriber.send(topic, body)
            if sent:
                subscriber.last_message = time.monotonic()
            else:
                self.dropped[topic.decode()] += records
            if subscriber.arrived:
                _subscribe(subscriber, subscriber.arrived)
                subscriber.arrived = []


def _subscribe(subscriber: Connection, changes: list[RawMessage]) -> None:
    for change in changes:
        if change.body and (action := change.body[0]) in (0, 1):
            prefix = bytes(change.body[1:])
            if any(topic.startswith(prefix) for topic in TOPICS):
                (subscriber.topics.add if action else subscriber.topics.discard)(prefix)
