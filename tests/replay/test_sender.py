import threading
import time

import pytest
import zmq

from fl5g_replay import sender
from fl5g_shared import wire
from fl5g_shared.errors import Fl5gError
from fl5g_shared.flows.batch import Flows
from tests.private_network import ip, private_network
from tests.processes import wait_for
from tests.replay.receiving import receiving

TRIES = 120  # the kernel empties a dead peer's queue a moment before ZeroMQ says that it has gone


def test_a_queue_that_empties_because_the_agent_died_is_never_taken_for_delivery(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "STALLED_SECONDS", 0)
    for number in range(TRIES):
        endpoint, context = f"ipc://{tmp_path}/{number}", zmq.Context()
        stuck = context.socket(zmq.PULL)
        stuck.rcvhwm = 1
        stuck.bind(wire.reachable(endpoint))
        with sender.FlowSender(endpoint, None) as connection:
            for _ in range(3):
                wait_for_room(connection)
                connection.send(Flows.of(200), "test")
            wait_for_room(connection)
            death = threading.Timer(0.02, context.destroy, [0])
            with pytest.raises(Fl5gError, match="left before"):
                connection.flush(starting(death))
            death.join()


def wait_for_room(connection):
    wait_for(lambda: connection.ready(1), timeout=30, every=0)


def starting(thread):
    """A `give_up` that never does, and starts the thread once the flush is waiting."""
    return lambda: thread.ident is None and thread.start()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("fl5g_replay.sender.DEAD_SECONDS", 0.5)


@pytest.mark.needs("ip")
def test_a_host_that_vanishes_is_given_up_and_dialled_again(impatient):
    with (
        private_network(),
        receiving("tcp://127.0.0.1:5555") as receiver,
        sender.FlowSender(receiver.endpoint, None) as connection,
    ):
        wait_for_room(connection)
        ip("link set lo down")
        connection.send(None, "lost", {})
        wait_for(lambda: not connection.ready(0.1) and connection.interruptions, timeout=55)
        ip("link set lo up")
        wait_for_room(connection)
        connection.send(Flows.of(3), "test")
        receiver.until(lambda: receiver.count == 3)


def test_a_sender_that_is_held_back_keeps_its_connection_and_its_flows(impatient):
    with receiving("tcp://127.0.0.1:*") as receiver, sender.FlowSender(receiver.endpoint, None) as connection:
        wait_for_room(connection)
        while connection.ready(0.5):
            connection.send(Flows.of(2000), "test")
        end = time.monotonic() + 4
        while time.monotonic() < end:
            connection.ready(0.1)
        assert connection.interruptions == 0
        receiver.until(lambda: receiver.count == 2000 * connection.messages)
