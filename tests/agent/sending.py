"""Talking to a running agent over its sockets."""

import json
from contextlib import contextmanager

import zmq

from fl5g_shared import wire
from tests.processes import status, wait_for


@contextmanager
def pusher(state_dir):
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.linger = 5000
        socket.sndtimeo = 60_000
        socket.connect(wire.reachable(wire.flows_endpoint(state_dir)))
        yield socket


@contextmanager
def subscriber(state_dir, topic):
    """Gives a function that returns the next message's body."""
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.rcvtimeo, socket.rcvhwm = 60_000, 0
        socket.subscribe(topic)
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            socket.connect(wire.reachable(wire.publish_endpoint(state_dir)))
            assert monitor.poll(60_000)
            socket.disable_monitor()
        status(state_dir)  # time for the subscription to cross
        yield lambda: json.loads(socket.recv_multipart()[1])


def status_when(state_dir, **expected):
    return wait_for(lambda: (now := status(state_dir)).items() >= expected.items() and now)
