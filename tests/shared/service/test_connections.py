import select
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from fl5g_shared.service import metrics
from fl5g_shared.service.connections import LimitedListener


@pytest.fixture
def served():
    """A listener for 4 connections and 6 attempts, and a way to dial it."""
    with ExitStack() as stack:
        listener = stack.enter_context(LimitedListener(socket.create_server(("127.0.0.1", 0)), "test", 4, 6))

        def dial(source):
            client = stack.enter_context(socket.create_connection(listener.getsockname(), 10, (source, 0)))
            stack.enter_context(listener.accept()[0])
            return client

        yield listener, dial


def closed(*clients):
    return [bool(select.select([client], [], [], 0.05)[0]) for client in clients]


def test_room_is_made_at_the_cost_of_the_busiest_address_and_not_of_a_kept_connection(served):
    listener, dial = served
    other, kept = dial("127.0.0.2"), dial("127.0.0.1")
    listener.keep(kept.getsockname(), 60)
    idle = [dial("127.0.0.1") for _ in range(4)]
    assert closed(other, kept, *idle) == [False, False, True, True, False, False]


def test_refused_requests_count_towards_the_rate(served):
    listener, dial = served
    client = dial("127.0.0.1")
    for _ in range(5):
        listener.count_refusal(client.getsockname())
    assert closed(client) == [False]
    listener.count_refusal(client.getsockname())
    assert closed(client, dial("127.0.0.2")) == [True, False]


def test_the_metrics_server_does_not_wait_for_endless_headers():
    with metrics.serve("127.0.0.1:0", list) as address:
        host, port = address.split(":")
        with socket.create_connection((host, port), 5) as client, suppress(ConnectionError):
            client.sendall(b"GET / HTTP/1.1\r\n" + b"Long: %s\r\n" % (b"x" * 30_000) * 5)
            assert client.recv(4096).startswith(b"HTTP/")


@pytest.mark.parametrize("role", ["agent", "coordinator", "sensor"])
def test_each_unit_sets_its_limit_on_open_files(role):
    assert "\nLimitNOFILE=8192\n" in (Path(__file__).parents[3] / f"systemd/fl5g-{role}.service").read_text()
