"""Both roles with 1,024 open files, and more idle connections than that."""

import resource
import socket
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import pytest

from fl5g_agent.federation import client
from fl5g_coordinator.gateway.server import RATE
from fl5g_shared.federation.kit import Kit
from fl5g_shared.net import Address, free_port, socket_path
from fl5g_shared.training.synthetic import synthetic_flows
from tests.federation.relay import trusting
from tests.fleet import Fleet
from tests.processes import wait_for

IDLE = 1100


@pytest.fixture
def fleet(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    ports = {"coordinator": free_port(), "north": free_port()}

    def within(name):
        return ["sh", "-c", f'ulimit -n 1024; exec "$@"127.0.0.1:{ports[name]}', "sh"]  # after `--metrics`

    with Fleet(tmp_path, config="[learning]\nrounds = 1\n", within=within) as fleet:
        fleet.metrics = {name: ("127.0.0.1", port) for name, port in ports.items()}
        fleet.gateway = tuple(Address.parse(fleet.address))
        fleet.enroll("north")
        fleet.start_coordinator()
        yield fleet
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextmanager
def idle(*addresses):
    with ExitStack() as stack:
        for address in addresses:
            for _ in range(IDLE):
                family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
                connection = stack.enter_context(socket.socket(family))
                connection.settimeout(20)
                connection.connect(address)
        yield


def scrape(fleet, name):
    with urllib.request.urlopen("http://{}:{}/metrics".format(*fleet.metrics[name]), timeout=20) as response:
        return response.read().decode()


def check_in(fleet):
    return client.contact(Kit.read(fleet.kit("north")))


def is_closed(connection):
    connection.settimeout(0.05)
    try:
        return not connection.recv(4096)
    except TimeoutError:
        return False
    except OSError:
        return True


def test_status_scrapes_detection_and_rounds_go_on(fleet):
    fleet.start_station("north")
    controls = [socket_path(fleet.folder / name / "control.sock") for name in fleet.metrics]
    with idle(*fleet.metrics.values(), *controls, fleet.gateway):
        check_in(fleet)
        assert fleet.status() and fleet.agent("north")
        assert "fl5g_" in scrape(fleet, "north") and "fl5g_" in scrape(fleet, "coordinator")
        fleet.send("north", synthetic_flows(np.random.default_rng(0), 60))

    def round_ends():
        with idle(fleet.gateway):
            time.sleep(8)  # less than their time limit, and within the rate
            return "fl5g_coordinator_rounds_total 0.0" not in scrape(fleet, "coordinator")

    fleet.wait(round_ends)
    assert "Traceback" not in fleet.log("coordinator") + fleet.log("north")


def test_connections_that_drip_or_say_nothing_are_closed(fleet):
    with ExitStack() as stack:
        silent, handshake, request, scraper = (
            stack.enter_context(socket.create_connection(address))
            for address in [fleet.gateway] * 3 + [fleet.metrics["coordinator"]]
        )
        request = stack.enter_context(trusting(fleet).wrap_socket(request, server_hostname="127.0.0.1"))
        handshake.sendall(b"\x16\x03\x01\x3f\xff")  # the start of a long TLS record
        for connection in request, scraper:
            connection.sendall(b"GET / HTTP/1.1\r\nLong: ")

        def all_closed():
            for connection in handshake, request, scraper:
                with suppress(OSError):
                    connection.sendall(b"x")
            return all(map(is_closed, [silent, handshake, request, scraper]))

        wait_for(all_closed, timeout=30, every=0.5)


def test_an_address_over_its_rate_is_turned_away_and_others_are_not(fleet):
    def handshake(source):
        with suppress(OSError), socket.create_connection(fleet.gateway, 20, (source, 0)) as connection:
            trusting(fleet).wrap_socket(connection, server_hostname="127.0.0.1").close()
            return True

    def turned_away():
        for _ in range(RATE // 3):
            socket.create_connection(fleet.gateway, 20, ("127.0.0.2", 0)).close()
        return not handshake("127.0.0.2")

    assert any(turned_away() for _ in range(12))
    check_in(fleet)


def test_a_coordinator_outlives_a_failed_accept(fleet):
    process = psutil.Process(fleet.processes["coordinator"].pid)
    with ExitStack() as stack:
        control = stack.enter_context(socket.socket(socket.AF_UNIX))
        process.rlimit(resource.RLIMIT_NOFILE, (3, 1024))
        control.connect(socket_path(fleet.home / "control.sock"))
        for address in fleet.gateway, fleet.metrics["coordinator"]:
            stack.enter_context(socket.create_connection(address))
        wait_for(lambda: fleet.log("coordinator").count("Too many open files") >= 3, timeout=20)
        process.rlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    check_in(fleet)
    assert "fl5g_" in scrape(fleet, "coordinator")
