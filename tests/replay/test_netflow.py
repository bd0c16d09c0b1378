"""The sensor as a NetFlow collector, each test in a network namespace of its own."""

import json
import socket
import struct
import subprocess
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

from fl5g_replay.sensor import netflow
from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_replay.sensor.nfcapd import Nfcapd, finished_files
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.flows.schema import Cause, Missing, State
from tests import packets as p
from tests.private_network import add_cable, private_network
from tests.processes import agent, run, running, status, wait_for
from tests.replay.receiving import receiving

COLLECTOR = ("127.0.0.1", 2055)
NOT_IP = bytes.fromhex("020000000002 020000000001 88b5") + bytes(200)
NO_PRIVILEGE = ("setpriv", "--securebits", "+noroot", "--bounding-set", "-all", "--inh-caps", "-all")

pytestmark = pytest.mark.needs("ip", "nfcapd", "nfdump")


@pytest.fixture(autouse=True)
def network():
    with private_network():
        yield


@contextmanager
def collecting(tmp_path, *args):
    with receiving(f"ipc://{tmp_path}/s") as receiver:
        command = "fl5g-sensor", "--to", receiver.endpoint, "--netflow", "127.0.0.1:2055", *args
        with running(*NO_PRIVILEGE, "env", f"TMPDIR={tmp_path}", *command) as child:
            receiver.until_health(state="idle")
            yield receiver, psutil.Process(child.pid)


def export(datagram, exporter="127.0.0.1", to=COLLECTOR):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind((exporter, 0))
        sender.sendto(datagram, to)


def v5(src, dst, sport, dport, flags, packets=1, rate=0):
    header = struct.pack("!HHIIIIHH", 5, 1, 1000, p.EPOCH, 0, 0, 0, rate and 0x4000 | rate)
    ends = socket.inet_aton(src) + socket.inet_aton(dst)
    return (
        header + ends + struct.pack("!8x4I2HxBB9x", packets, 40 * packets, 0, 0, sport, dport, flags, p.TCP)
    )


def nfcapd_of(sensor):
    return wait_for(lambda: [child for child in sensor.children() if child.name() == "nfcapd"])[0]


@pytest.mark.needs("tshark")
def test_real_datagrams_give_the_records_that_nfdump_counts(data, tmp_path):
    captures = sorted((data / "recorded/netflow").glob("*.pcapng.gz"))
    datagrams = [
        (bytes.fromhex(line), f"127.0.0.{number}")
        for number, capture in enumerate(captures, 2)
        for line in subprocess.check_output(
            ["tshark", "-nr", capture, "-Tfields", "-eudp.payload"], text=True
        ).split()
    ]
    (alone := tmp_path / "alone").mkdir()
    with running("nfcapd", "-w", alone, "-b", "127.0.0.1", "-p", 2056, stderr=subprocess.PIPE) as nfcapd:
        next(line for line in nfcapd.stderr if "Startup" in str(line))
        with collecting(tmp_path) as (receiver, sensor):
            for datagram, exporter in datagrams:
                export(datagram, exporter)
                export(datagram, exporter, ("127.0.0.1", 2056))
            receiver.until_health(packets=len(datagrams))
            sensor.terminate()
            receiver.until_health(state="stopped")
        nfcapd.terminate()
        nfcapd.wait(10)
    summary = subprocess.check_output(["nfdump", "-R", alone, "-o", "csv"], text=True).splitlines()[-1]
    records, _, packets = map(int, summary.split(",")[:3])
    flows = receiver.flows.take(receiver.flows.cause != Cause.PAIRED)
    assert receiver.count == receiver.health["flows"] == records > 40
    assert flows["SrcPkts"].sum() + flows["DstPkts"][flows.missing & Missing.SPLIT == 0].sum() == packets
    assert not list(tmp_path.glob("fl5g-netflow-*"))


def test_exporters_sampling_pairing_and_a_collector_that_dies(tmp_path):
    with collecting(tmp_path, "--exporter", "127.0.5.0/24", "--sampling-rate", 4) as (receiver, sensor):
        export(v5(p.SUBSCRIBER, p.SERVER, 40000, 1, p.SYN), "127.0.6.1")
        export(b"no NetFlow", "127.0.5.1")
        export(v5(p.SUBSCRIBER, p.SERVER, 40000, 2, p.ACK, packets=3, rate=100), "127.0.5.2")
        export(v5(p.SUBSCRIBER, p.SERVER, 40000, 3, p.SYN), "127.0.5.1")
        time.sleep(2)  # so the answer is in the next file
        export(v5(p.SERVER, p.SUBSCRIBER, 3, 40000, p.ACK | 4), "127.0.5.3")
        receiver.until(lambda: receiver.count == 3)
        flows = receiver.flows.take(np.argsort(receiver.flows["Dport"], kind="stable"))
        assert flows["Dport"].tolist() == [2, 3, 3] and flows.cause[2] == Cause.PAIRED
        assert flows["SrcPkts"].tolist() == [300, 4, 4] and flows.state[1] == State.RST
        assert (flows.missing & Missing.SPLIT != 0).tolist() == [True, False, False]
        receiver.until_health(packets=4, packets_refused=1, unparsed_packets=1, flows=3)
        (folder,) = tmp_path.glob("fl5g-netflow-*")
        wait_for(lambda: not finished_files(folder))

        nfcapd_of(sensor).kill()
        receiver.until_health(restarts=1, last_error="nfcapd was killed by signal 9")
        export(v5(p.SUBSCRIBER, p.SERVER, 40000, 4, p.SYN), "127.0.5.1")
        receiver.until(lambda: receiver.count == 4)
        second = nfcapd_of(sensor)
        sensor.kill()
        wait_for(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)


def test_a_full_folder_drops_datagrams_and_counts_them(tmp_path, monkeypatch):
    monkeypatch.setattr(netflow, "MAX_FOLDER_BYTES", 1000)
    (tmp_path / "unread").write_bytes(bytes(2000))
    source = netflow.NetflowSource(SensorSettings(netflow="127.0.0.1:2055"), health := Health(), Backlog(10))
    with Nfcapd(tmp_path, 1) as nfcapd:
        nfcapd.wait_until_ready()
        export(v5(p.SUBSCRIBER, p.SERVER, 40000, 1, p.SYN))
        source._forward(nfcapd, tmp_path)
    source.finish()
    assert (health.packets, health.packets_dropped_by_sensor) == (1, 1)


def test_a_dual_stack_socket_knows_an_ipv4_exporter():
    exporters = netflow.Exporters(("192.0.2.0/24", "2001:db8::1"))
    hosts = "::ffff:192.0.2.7", "2001:db8::1", "2001:db8::2", "::ffff:192.0.2.7"
    assert list(map(exporters.number, hosts)) == [0, 1, None, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--netflow", "*:2055"), "list the exporters"),
        (("--netflow", "*:2055", "--exporter", "router"), "`exporters`: 'router'"),
        (("--interface", "lo", "--exporter", "192.0.2.1"), "are for `netflow`"),
    ],
)
def test_wrong_settings_are_refused(flags, message, tmp_path):
    result = run("fl5g-sensor", "--to", f"ipc://{tmp_path}/s", *flags, check=False)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.needs("softflowd")
def test_softflowd_exports_a_generated_scan_and_the_alert_arrives(tmp_path):
    state, alerts, victims = tmp_path / "state", tmp_path / "alerts", {}
    with add_cable() as cable, agent(state, "--alerts", alerts), ExitStack() as stack:
        stack.enter_context(running("fl5g-sensor", "--netflow", "127.0.0.1:2055", "--state-dir", state))
        wait_for(lambda: status(state)["origins"], every=0.5)
        rounds = 0
        for version in 5, 9, 10:
            scanner, victim = f"10.45.0.{version}", f"198.51.{version}.9"
            victims[victim], control = scanner, tmp_path / f"control{version}"
            options = "-d", "-i", "n3", "-v", version, "-n", "127.0.0.1:2055", "-c", control
            with running("softflowd", *options, "-p", tmp_path / "pid"):
                wait_for(control.exists)
                for port in range(1, 301):
                    cable.send(p.framed(p.ip(scanner, victim, p.TCP, p.tcp(40000, port, p.SYN))))
                    cable.send(p.framed(p.ip(victim, scanner, p.TCP, p.tcp(port, 40000, p.ACK | 4))))
                asking = ["softflowctl", "-c", control]
                while b"processed: 600" not in subprocess.check_output([*asking, "statistics"]):
                    assert (rounds := rounds + 1) < 200
                    for _ in range(500):  # it gets its packets only once a block of its ring is full
                        cable.send(NOT_IP)
                subprocess.run([*asking, "shutdown"], check=True, capture_output=True)  # it exports all
                wait_for(lambda control=control: not control.exists())
        wait_for(lambda: status(state)["classified"] == 1800 and status(state)["alerts"] >= 3, every=0.5)
    raised = [json.loads(line) for line in alerts.read_text().splitlines()]
    assert {alert["dest_ip"]: alert["src_ip"] for alert in raised} == victims
    assert {alert["alert"]["signature"] for alert in raised} == {"FL5G SYN scan"}
