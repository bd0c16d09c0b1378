"""The sensor on real interfaces, each test in a network namespace of its own."""

import functools
import signal
import socket
import subprocess
import threading
import urllib.request
from contextlib import contextmanager
from http.server import HTTPServer, SimpleHTTPRequestHandler

import psutil
import pytest

from tests import packets as p
from tests.private_network import add_cable, ip, private_network
from tests.processes import agent, run, running, status, wait_for
from tests.replay.receiving import receiving

QUESTION = p.tunnelled(p.ip(p.SUBSCRIBER, p.SERVER, p.UDP, p.udp(40000, 53, bytes(30))))
ANSWER = p.tunnelled(p.ip(p.SERVER, p.SUBSCRIBER, p.UDP, p.udp(53, 40000, bytes(900))))
# As under systemd. It stays root by name, so that it can read a Python in root's home.
ONLY_NET_RAW = (
    *("setpriv", "--securebits", "+noroot", "--no-new-privs", "--bounding-set", "-all,+net_raw"),
    *("--inh-caps", "-all,+net_raw", "--ambient-caps", "-all,+net_raw"),
)

pytestmark = pytest.mark.needs("ip")


@pytest.fixture(autouse=True)
def network():
    with private_network():
        yield


@pytest.fixture
def receiver(tmp_path):
    with receiving(f"ipc://{tmp_path}/s") as receiver:
        yield receiver


@contextmanager
def sensing(receiver, *args):
    with running(*ONLY_NET_RAW, "fl5g-sensor", "--to", receiver.endpoint, *args) as child:
        yield psutil.Process(child.pid)


def test_ordinary_traffic_goes_from_the_wire_to_verdicts(tmp_path):
    state = tmp_path / "state"
    (tmp_path / "page").write_bytes(bytes(5000))
    with (
        HTTPServer(
            ("127.0.0.1", 8080), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
        ) as web,
        agent(state, "--alerts", tmp_path / "alerts"),
        running("fl5g-sensor", "--interface", "lo", "--name", "web", "--state-dir", state),
    ):

        def sensor():
            return status(state)["origins"].get("sensor:web", {"health": {}, "flows": 0})

        wait_for(lambda: sensor()["health"].get("state") == "idle", every=0.5)
        for _ in range(3):
            threading.Thread(target=web.handle_request).start()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert len(direct.open("http://127.0.0.1:8080/page").read()) == 5000
        wait_for(lambda: status(state)["classified"] == 3, every=1)  # though the link has gone quiet
        assert sensor()["flows"] == 3 and sensor()["health"]["state"] == "capturing"
        assert status(state)["alerts"] == 0


def test_gtpu_is_stripped_and_a_stop_sends_the_open_flows(receiver):
    with add_cable() as cable, sensing(receiver, "--interface", "n3", "--filter", "udp port 2152") as sensor:
        receiver.until_health(state="idle", error=None)
        for frame in QUESTION, ANSWER, p.framed(p.ip(p.STATION, p.CORE, p.UDP, p.udp(123, 123, bytes(48)))):
            cable.send(frame)
        sensor.terminate()
        receiver.until_health(state="stopped")
        assert sensor.wait(60) == 0
    flows = receiver.flows
    assert (flows.src.to_pylist(), flows.dst.to_pylist()) == ([p.SUBSCRIBER], [p.SERVER])
    assert (flows["SrcBytes"], flows["DstBytes"]) == (72, 942)
    assert receiver.health.items() >= {"packets": 2, "gtpu_packets": 2, "flows": 1}.items()


@pytest.mark.parametrize(
    ("flags", "sources"),
    [
        ((), {p.STATION, p.SUBSCRIBER}),
        (("--gtpu-port", 2153), {p.SUBSCRIBER}),
        (("--keep-gtpu",), {p.STATION}),
    ],
)
def test_which_ports_are_opened_can_be_set(receiver, flags, sources):
    other_port = p.framed(p.ip(p.STATION, p.CORE, p.UDP, p.udp(2153, 2153, p.gtp(p.scan(1)[0]))))
    with add_cable() as cable, sensing(receiver, "--interface", "n3", *flags) as sensor:
        receiver.until_health(state="idle")
        cable.send(QUESTION)
        cable.send(other_port)
        sensor.terminate()
        receiver.until_health(state="stopped")
    assert set(receiver.flows.src.to_pylist()) == sources and receiver.count == 2


def test_it_recovers_from_an_interface_that_is_down_or_gone_and_keeps_its_flows(receiver):
    with add_cable() as cable, sensing(receiver, "--interface", "n3") as sensor:
        receiver.until_health(state="idle")
        cable.send(QUESTION)
        ip("link set n3 down")
        receiver.until_health(state="down")
        ip("link set n3 up")
        receiver.until_health(restarts=1, error=None, packets=1)

        ip("link delete n3")
        receiver.until_health(state="down")
        assert "n3" in receiver.health["error"]
        with add_cable() as second:
            receiver.until_health(restarts=2)
            second.send(QUESTION)
            sensor.terminate()
            receiver.until_health(state="stopped")
    assert receiver.flows["SrcPkts"].sum() == 2


def test_a_flood_is_reported_early_and_then_once_in_full(receiver):
    frames = list(map(p.tunnelled, p.spoofed(3000)))
    with add_cable() as cable, sensing(receiver, "--interface", "n3") as sensor:
        receiver.until_health(state="idle")
        for frame in frames:
            cable.send(frame)
        receiver.until(lambda: receiver.early)
        assert receiver.count == 0 and set(receiver.early[0].dst.to_pylist()) == {p.SERVER}
        sensor.terminate()
        receiver.until_health(state="stopped", flows=3000)
    assert receiver.count == 3000


def test_a_scan_beside_a_flood_outlasts_an_absent_agent(tmp_path):
    config, state, scanned = tmp_path / "sensor.toml", tmp_path / "state", "198.51.100.77"
    config.write_text("backlog_flows = 4000\nmax_flows = 1024\nargus_memory_mb = 512\n")
    scan = [p.ip(p.SUBSCRIBER, scanned, p.TCP, p.tcp(40000, port, p.SYN)) for port in range(1, 1001)]
    command = "fl5g-sensor", "--config", config, "--interface", "n3", "--name", "n3", "--state-dir", state
    with add_cable() as cable, running(*command, stderr=subprocess.PIPE) as sensor:
        next(line for line in sensor.stderr if "reading n3" in str(line))
        for packet in [*scan, *p.spoofed(20_000)]:
            cable.send(p.tunnelled(packet))
        next(line for line in sensor.stderr if "records dropped by sensor" in str(line))
        with agent(state, "--alerts", tmp_path / "alerts"):

            def accounted_for():
                now = status(state)
                health = now["origins"].get("sensor:n3", {}).get("health") or {}
                return now["classified"] + health.get("records_dropped_by_sensor", 0) == 21_000

            wait_for(accounted_for, every=0.5)
            wait_for(lambda: scanned in (tmp_path / "alerts").read_text())


def test_status_and_doctor_say_when_most_packets_cannot_be_parsed(tmp_path):
    state = tmp_path / "state"
    with (
        add_cable() as cable,
        agent(state),
        running("fl5g-sensor", "--interface", "n3", "--name", "n3", "--state-dir", state),
    ):

        def blind_after(frames):
            health = lambda: wait_for(lambda: status(state)["origins"].get("sensor:n3"))["health"]  # noqa: E731
            total = health()["packets"] + len(frames)
            for frame in frames:
                cable.send(frame)
            wait_for(lambda: health()["packets"] == total, every=0.2)
            return health()["mostly_unparsed"]

        assert blind_after([QUESTION[:14] + bytes(60)] * 200)
        for command in "status", "doctor":
            assert "cannot be parsed" in run("fl5g-agent", command, "--state-dir", state, check=False).stdout
        assert not blind_after([p.tunnelled(packet) for packet in p.scan(3000)])


def test_every_packet_is_either_read_or_counted_as_dropped(receiver, tmp_path):
    (tmp_path / "sensor.toml").write_text('interface = "absent"\ncapture_buffer_mb = 1\n')
    with (
        add_cable() as cable,
        sensing(receiver, "--config", tmp_path / "sensor.toml", "--interface", "n3") as sensor,
    ):
        receiver.until_health(state="idle")
        sensor.send_signal(signal.SIGSTOP)
        for packet in p.spoofed(10_000):
            cable.send(p.tunnelled(packet))
        sensor.send_signal(signal.SIGCONT)
        receiver.until(lambda: receiver.health["packets_dropped_by_kernel"])
        sensor.terminate()
        receiver.until_health(state="stopped")
    assert receiver.flows["SrcPkts"].sum() + receiver.health["packets_dropped_by_kernel"] == 10_000


@pytest.mark.needs("argus", "ra")
def test_it_attaches_to_a_running_argus_and_notices_its_end(receiver):
    command = "argus", "-X", "-p", "-i", "lo", "-S", 1, "-M", 1, "-B", "127.0.0.1", "-P", 561, "-", "udp"
    with sensing(receiver, "--attach", "127.0.0.1:561"), socket.socket(type=socket.SOCK_DGRAM) as client:
        receiver.until_health(state="down")
        with running(*command, stderr=subprocess.DEVNULL):
            receiver.until_health(state="idle")
            while not receiver.health["packets"] or not receiver.count:
                client.sendto(b"hello", ("127.0.0.1", 9))
                receiver.take()
        receiver.until_health(state="down")
    assert set(receiver.flows["Dport"]) == {9}
    assert receiver.health["records_dropped_by_argus"] == 0


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("", "--interface NAME"),
        ('interface = "lo"\nsnaplen = 9', "snaplen"),
        ('attach = "nowhere"', "HOST:PORT"),
        ('interface = "absent"', "cannot capture on absent"),
        ('interface = "lo"\nfilter = "port what"', "filter 'port what'"),
        ('interface = "lo"\nto = "tcp://192.0.2.1:5555"', "needs a CURVE key"),
    ],
)
def test_a_wrong_setting_ends_it_at_once(tmp_path, toml, message):
    (tmp_path / "sensor.toml").write_text(toml)
    done = run("fl5g-sensor", "--config", tmp_path / "sensor.toml", check=False)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_sensor_that_cannot_start_never_shows_at_the_agent(receiver):
    with running("fl5g-sensor", "--to", receiver.endpoint, "--interface", "absent") as child:
        assert child.wait(60) == 1
    with sensing(receiver, "--interface", "lo", "--name", b"caf\xe9".decode(errors="surrogateescape")):
        receiver.take()
    assert receiver.metadata[0].origin == r"sensor:caf\udce9" and receiver.health["state"] != "starting"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--interface", "nosuch0"), "nosuch0"),
        (("--interface", "lo", "--filter", "not (("), "filter"),
        (("--interface", "lo", "--filter", "\udce9"), "filter"),
        (("--interface", "lo", "--to", "ipc:///dev/null"), "not a socket"),
        (("--interface", "lo", "--gtpu-port", "65536"), "gtpu_ports"),
        (("--interface", "\udce9"), "cannot capture"),
        (("--attach", "a..b:561"), "attach"),
    ],
)
def test_the_check_refuses_settings_that_cannot_work(flags, named):
    done = run("fl5g-sensor", "--check", *flags, check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and named in line


def test_the_check_passes_good_settings_and_sends_nothing(receiver):
    run("fl5g-sensor", "--check", "--interface", "lo", "--filter", "udp port 2152", "--to", receiver.endpoint)
    assert not receiver.socket.poll(100)
