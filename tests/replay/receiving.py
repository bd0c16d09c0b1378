"""The receiving end of the wire format, without an agent behind it."""

from contextlib import contextmanager

import zmq

from fl5g_shared import curve, wire
from fl5g_shared.flows.batch import Flows


class Receiver:
    def __init__(self, socket):
        self.socket = socket
        self.endpoint = socket.get_string(zmq.LAST_ENDPOINT)
        self.batches, self.metadata, self.health, self.count = [], [], {}, 0
        self.early = []

    @property
    def flows(self):
        return Flows.concat(self.batches)

    def take(self):
        body, frame = self.socket.recv_multipart()
        self.metadata.append(wire.decode_metadata(frame))
        self.health = self.metadata[-1].health or self.health
        for reading in wire.decode_body(body) if body else ():
            if self.metadata[-1].early:
                self.early.append(reading.flows)
            else:
                self.batches.append(reading.flows)
                self.count += len(reading.flows)

    def until(self, condition):
        while not condition():
            self.take()

    def until_health(self, **expected):
        self.until(lambda: expected.items() <= self.health.items())


@contextmanager
def receiving(endpoint, keys_dir=None):
    with zmq.Context() as context, context.socket(zmq.PULL) as socket:
        socket.rcvhwm, socket.rcvtimeo, socket.linger = 1, 60_000, 0
        socket.ipv6 = "[" in endpoint
        if not curve.is_local(endpoint):
            curve.make_server(socket, keys_dir, "a test")
        socket.bind(endpoint)
        yield Receiver(socket)
