import threading
from contextlib import closing

from fl5g_agent.transport import sockets
from fl5g_shared import wire
from tests.agent.sending import pusher
from tests.processes import wait_for


def test_draining_a_unix_socket_takes_all_that_was_flushed_however_long_that_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "DRAIN_SECONDS", 0)
    sent, taken, admitted = [b"%d" % number for number in range(200)], [], threading.Event()

    def send():
        with pusher(tmp_path) as push:
            push.send(sent[0])
            admitted.wait(60)
            for body in sent[1:]:
                push.send(body)

    def take():
        taken.extend(bytes(message.body) for message in inlet.receive())

    inlet = sockets.FlowListener(wire.flows_endpoint(tmp_path), tmp_path)
    with closing(inlet.listener):
        (sender := threading.Thread(target=send)).start()
        wait_for(lambda: take() or taken)
        admitted.set()
        sender.join()
        inlet.drain(take)
    assert taken == sent
