"""A running agent's ZeroMQ endpoints under bad peers. Keyed ones listen in a namespace with no other link."""

import json
import re
import resource
import socket
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import zmq

from fl5g_shared import curve, wire
from fl5g_shared.service import status_socket
from tests.private_network import private_network
from tests.processes import agent, run, wait_for
from tests.records import row, text

ENDPOINTS = {
    "unix": ("ipc://{}/flows.sock", "ipc://{}/publish.sock"),
    "tcp": ("tcp://127.0.0.1:*", "tcp://127.0.0.1:*"),
    "curve": ("tcp://*:*", "tcp://*:*"),
}


class Station:
    def __init__(self, state, child, stack, keyed):
        self.state, self.child, self._stack, self._keyed = state, child, stack, keyed
        self._context = zmq.Context()
        stack.callback(self._context.destroy, 0)

    def status(self):
        return status_socket.ask(self.state, "agent")

    def until(self, **expected):
        return wait_for(lambda: (now := self.status()).items() >= expected.items() and now, every=0.02)

    def metrics(self):
        with urllib.request.urlopen(f"http://{self.status()['metrics']}/metrics") as page:
            return page.read().decode()

    def peak_megabytes(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.child.pid}/status").read_text())[1]) >> 10

    def endpoint(self, which):
        return self.status()[which].replace("0.0.0.0", "127.0.0.1")

    def client(self, kind, key="a", endpoint=None, **options):
        client = self._stack.enter_context(self._context.socket(kind))
        for name, value in ({"linger": 0, "sndtimeo": 60_000, "rcvtimeo": 60_000} | options).items():
            setattr(client, name, value)
        endpoint = endpoint or self.endpoint("listen" if kind == zmq.PUSH else "publish")
        curve.secure_client(client, endpoint, self.state / f"{key}.key" if self._keyed else None)
        client.connect(endpoint)
        return client

    def subscriber(self, key="a", **options):
        """One whose subscription has been seen to work."""
        client, push = self.client(zmq.SUB, key, **options), self.client(zmq.PUSH)
        client.subscribe(b"verdicts")
        classified = self.status()["classified"]
        while not client.poll(100):
            push.send(text(row()))
            self.until(classified=(classified := classified + 1))
        return client

    def idle_connections(self, which, count):
        transport, address = self.endpoint(which).split("://")
        for _ in range(count):
            family = socket.AF_UNIX if transport == "ipc" else socket.AF_INET
            idle = self._stack.enter_context(socket.socket(family))
            idle.connect(address if transport == "ipc" else ("127.0.0.1", int(address.split(":")[1])))


@contextmanager
def station_on(state, transport):
    with ExitStack() as stack:
        if transport == "curve":
            stack.enter_context(private_network())
            for name in "ab":
                curve.enroll(curve.keys_dir(state), name).write(state / f"{name}.key")
        listen, publish = (endpoint.format(state) for endpoint in ENDPOINTS[transport])
        flags = "--listen", listen, "--publish", publish, "--metrics", "127.0.0.1:0"
        child = stack.enter_context(agent(state, *flags, "--alerts", state / "eve.json"))
        yield Station(state, child, stack, transport == "curve")


@pytest.fixture(params=["unix", "tcp", pytest.param("curve", marks=pytest.mark.needs("ip"))])
def station(request, tmp_path):
    with station_on(tmp_path, request.param) as station:
        yield station


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def firsts(subscriber):
    """The numbers of the verdicts that come before a pause."""
    while subscriber.poll(1000):
        yield json.loads(subscriber.recv_multipart()[1])["first"]


def test_idle_connections_keep_nobody_out(many_descriptors, station):
    resource.prlimit(station.child.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    early = station.client(zmq.PUSH)
    early.send(text(row()))
    station.until(classified=1)
    for which in "listen", "publish":
        station.idle_connections(which, 1100)
    for push in early, station.client(zmq.PUSH):
        push.send(text(row()))
    station.until(classified=3)
    station.subscriber()
    assert len(list(Path(f"/proc/{station.child.pid}/fd").iterdir())) < 300


def test_extra_frames_are_refused_and_the_next_message_is_classified(station):
    push = station.client(zmq.PUSH)
    push.send_multipart([text(row()), b"", b""])
    push.send(text(row()))
    assert station.until(received=2)["rejected"] == 1
    push.send(text(row()), zmq.SNDMORE)
    more = int(zmq.SNDMORE)
    for _ in range(400_000):
        push.send(b"", more)
    push.send(b"")
    push.send(text(row()))
    assert station.until(classified=2)["messages"]["oversized"] == 2


def test_an_oversized_frame_is_not_held(station):
    push = station.client(zmq.PUSH)
    push.send(text(row()))
    push.send_multipart([bytes(400 << 20), b'{"origin": "large"}'], copy=False)
    push.send(text(row()))
    assert station.until(classified=2)["rejected"] == 1
    assert station.peak_megabytes() < 400


def test_senders_share_one_bound_on_memory(station):
    body = b"\xff" * 16_000_000
    for push in [station.client(zmq.PUSH) for _ in range(48)]:
        push.send(body, copy=False)
        push.send(text(row()))
    assert station.until(classified=48)["messages"]["garbage"] == 48
    assert station.peak_megabytes() < 400


def test_a_stuck_subscriber_misses_what_is_counted_and_costs_others_nothing(station):
    stuck, quick = station.subscriber(rcvhwm=1, rcvbuf=4096), station.subscriber(rcvhwm=0)
    list(firsts(stuck)), list(firsts(quick))
    push, start, count = station.client(zmq.PUSH), station.status()["classified"], 0
    while not station.status()["publish_dropped"]["verdicts"]:
        for _ in range(200):
            push.send_multipart([text(row()), b'{"origin": "%s"}' % (b"\\\\" * 299 + b"%d" % (count % 2))])
            count += 1
        station.until(classified=start + count)
    dropped = station.status()["publish_dropped"]["verdicts"]
    assert list(firsts(quick)) == list(range(start, start + count))
    assert len(list(firsts(stuck))) == count - dropped
    assert f'fl5g_publish_dropped_total{{topic="verdicts"}} {dropped}.0' in station.metrics()


def test_heartbeats_are_answered(station):
    push = station.client(zmq.PUSH, heartbeat_ivl=1, heartbeat_timeout=2000)
    push.send(text(row()))
    station.until(classified=1)
    with push.get_monitor_socket(zmq.EVENT_DISCONNECTED) as events:
        assert not events.poll(2500)
        push.disable_monitor()


@pytest.mark.needs("ip")
def test_a_removed_key_stops_working_at_once(tmp_path):
    with station_on(tmp_path, "curve") as station:
        hearing = station.subscriber("b")
        kept, removed = station.client(zmq.PUSH), station.client(zmq.PUSH, "b")
        start = station.status()["classified"]
        removed.send(text(row()))
        station.until(classified=start + 1)
        with ExitStack() as stack:
            monitors = [
                stack.enter_context(one.get_monitor_socket(zmq.EVENT_DISCONNECTED))
                for one in (removed, hearing)
            ]
            run("fl5g-agent", "keys", "remove", "b", "--state-dir", tmp_path)
            assert all(monitor.poll(10_000) for monitor in monitors)
            removed.disable_monitor(), hearing.disable_monitor()
        with suppress(zmq.Again):
            removed.send(text(row(), row()), zmq.DONTWAIT)
        time.sleep(0.5)
        kept.send(text(row()))
        station.until(classified=start + 2)


@pytest.mark.needs("ip")
def test_a_star_covers_both_families(tmp_path):
    with station_on(tmp_path, "curve") as station:
        Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6").write_text("0")
        port = station.endpoint("listen").rpartition(":")[2]
        for host in "127.0.0.1", "[::1]", "localhost":
            station.client(zmq.PUSH, endpoint=f"tcp://{host}:{port}").send(text(row()))
        station.until(classified=3)


@pytest.mark.parametrize(
    ("addresses", "ipv6"), [(["::1"], True), (["::1", "127.0.0.1"], False), (["127.0.0.1"], False)]
)
def test_a_name_is_dialled_in_a_family_that_it_has(monkeypatch, tmp_path, addresses, ipv6):
    found = [one for address in addresses for one in socket.getaddrinfo(address, None)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        curve.secure_client(push, "tcp://localhost:5555", None)
        assert push.ipv6 == ipv6


def test_a_sensor_is_down_until_it_is_retired(tmp_path):
    def sensors(*args):
        return run("fl5g-agent", "sensors", *args, "--state-dir", tmp_path, check=False)

    with station_on(tmp_path, "unix") as station:
        push = station.client(zmq.PUSH)
        for name in "sensor:m7", "sensor:m8":
            push.send_multipart(wire.encode(None, wire.Metadata(name, health={"state": "capturing"})))
        for number in range(100):
            push.send_multipart([text(row()), b'{"origin": "other-%d"}' % number])
        origins = station.until(classified=100)["origins"]
        assert "sensor:m7" in origins and len(origins) == 66
    assert "is retired" in sensors("retire", "sensor:m8").stdout
    with station_on(tmp_path, "unix") as station:
        assert list(station.status()["origins"]) == ["sensor:m7"]
        assert 'fl5g_sensor_up{origin="sensor:m7"} 0.0' in station.metrics()
        assert sensors("list").stdout.startswith("sensor:m7\t")
        assert sensors("retire", "m7").returncode == 0
        station.until(origins={})
    assert "no sensor is named m7" in sensors("retire", "m7").stderr
