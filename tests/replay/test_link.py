import threading

import pytest
import zmq

from fl5g_replay import link
from fl5g_shared import wire
from fl5g_shared.errors import Fl5gError
from fl5g_shared.flows import Flows
from tests.processes import wait_for

TRIES = 120  # the kernel empties a dead peer's queue a moment before ZeroMQ says that it has gone


def test_a_queue_that_empties_because_the_agent_died_is_never_taken_for_delivery(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "STALLED_SECONDS", 0)
    for number in range(TRIES):
        endpoint, context = f"ipc://{tmp_path}/{number}", zmq.Context()
        stuck = context.socket(zmq.PULL)
        stuck.rcvhwm = 1
        stuck.bind(wire.reachable(endpoint))
        with link.Link(endpoint, None) as sender:
            for _ in range(3):
                wait_for_room(sender)
                sender.send(Flows.of(200), "test")
            wait_for_room(sender)
            death = threading.Timer(0.02, context.destroy, [0])
            with pytest.raises(Fl5gError, match="left before"):
                sender.flush(starting(death))
            death.join()


def wait_for_room(sender):
    wait_for(lambda: sender.ready(1), timeout=30, every=0)


def starting(thread):
    """A `give_up` that never does, and starts the thread once the flush is waiting."""
    return lambda: thread.ident is None and thread.start()
