import json
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_network

import msgspec
import pytest

from fl5g_agent.incidents.eve import to_eve
from fl5g_agent.response import targets
from tests import packets as p
from tests.agent.incidents.staging import incidents, scenario
from tests.private_network import ip, private_network
from tests.processes import agent, run, running, wait_for

EVERYWHERE = [ip_network("0.0.0.0/0"), ip_network("::/0")]
FLOODER, BYSTANDER, SERVER = "192.0.2.66", "192.0.2.67", "192.0.2.2"


def alert(incident="a", phase="open", **metadata):
    metadata |= {"incident_id": [incident], "phase": [phase]}
    return json.dumps({"alert": {"signature_id": 1550001, "metadata": metadata}})


def block(folder, text, *flags, check=True):
    return run("fl5g-agent", "block", *flags, input=text, cwd=folder, check=check)


def blocked(record, never=(), unforgeable=()):
    judged = targets.judge(msgspec.convert(record, targets.Record), never, unforgeable)
    return [str(target) for target, refusal in judged if not refusal]


@pytest.mark.parametrize(
    ("name", "by_default", "if_unforgeable"),
    [
        ("http-flood", True, True),
        ("password-guessing", True, True),
        ("syn-flood", False, True),
        ("syn-scan", False, True),
        ("udp-flood-one-flow", False, True),
        ("syn-flood-spoofed", False, False),
        ("dns-reflection", False, False),
        ("syn-ack-reflection-thin", False, False),
    ],
)
def test_whose_address_is_blocked(name, by_default, if_unforgeable):
    record = to_eve(incidents(scenario(name))[0], "host")
    assert blocked(record) == [record["src_ip"]] * by_default
    assert blocked(record, unforgeable=EVERYWHERE) == [record["src_ip"]] * if_unforgeable
    assert blocked(record, EVERYWHERE, EVERYWHERE) == []


def test_a_tunnel_is_blocked_in_place_of_the_addresses_in_it():
    tunnel = f"{p.STATION} {p.CORE} 0x00000001"
    record = json.loads(
        alert(teid=["0x00000001"], main_tunnels=[f"{tunnel} {p.SUBSCRIBER}"], main_sources=["10.45.0.8"])
    )
    assert blocked(record, unforgeable=EVERYWHERE) == [f"tunnel {tunnel}"]
    assert blocked(record, never=[ip_network(p.SUBSCRIBER)]) == []


def test_the_blocklist_holds_an_address_while_any_incident_does(tmp_path):
    flags = "--no-nftables", "--blocklist", "list", "--unforgeable", "192.0.2.0/24"
    dry = block(tmp_path, alert(main_sources=[FLOODER]), *flags, "--dry-run")
    assert dry.stdout == f"dry run: blocked {FLOODER} for 900 s\n" and not list(tmp_path.iterdir())
    for incident in "ab":
        block(tmp_path, alert(incident, main_sources=[FLOODER]), *flags)
    assert "stays blocked for incident b" in block(tmp_path, alert("a", "close"), *flags).stdout
    block(tmp_path, alert("b", "close"), *flags, "--keep")
    assert (tmp_path / "list").read_text().startswith(f"{FLOODER} # until ")
    assert block(tmp_path, alert("b", "close"), *flags).stdout == f"released {FLOODER}\n"
    assert (tmp_path / "list").read_text() == ""


@pytest.mark.parametrize("text", ["", "{}", alert(main_sources=["not an address"])])
def test_what_is_no_alert_gets_one_line(tmp_path, text):
    done = block(tmp_path, text, "--dry-run", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


def arrives(sender, receiver, payload=b"probe"):
    receiver.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            receiver.recv(100)
    sender.sendto(payload, receiver.getsockname())
    receiver.settimeout(0.2)
    with suppress(TimeoutError):
        return bool(receiver.recv(100))
    return False


def bound(address, port=0, kind=socket.SOCK_DGRAM):
    made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    made.bind((address, port))
    return made


@pytest.mark.needs("nft")
@pytest.mark.parametrize(("gnb", "upf"), [(p.STATION, p.CORE), ("2001:db8::1", "2001:db8::2")])
def test_one_tunnel_is_dropped_until_its_block_expires(tmp_path, gnb, upf):
    one = p.gtp(b"inner")
    other = one[:4] + (2).to_bytes(4) + one[8:]
    with private_network():
        subprocess.run(["sh", "-c", "echo 0 > /proc/sys/net/ipv6/conf/lo/disable_ipv6"], check=True)
        for address in gnb, upf:
            ip(f"address add {address} dev lo" + " nodad" * (":" in address))
        with bound(gnb) as sender, bound(upf, 2152) as receiver:
            block(tmp_path, alert(main_tunnels=[f"{gnb} {upf} 0x00000001 -"]), "--expiry", "3s")
            assert [arrives(sender, receiver, each) for each in (one, other)] == [False, True]
            wait_for(lambda: arrives(sender, receiver, one), 10)


@pytest.mark.needs("nft")
def test_a_flood_is_dropped_until_it_closes_and_a_bystander_stays_connected(tmp_path):
    (tmp_path / "agent.toml").write_text(
        '[incidents]\nidle = "7s"\nquiet = "7s"\n[outputs.file]\n[response]\nrepeat = "1s"\n'
        'command = ["fl5g-agent", "block", "--unforgeable", "192.0.2.0/24", "--expiry", "60s"]'
    )
    state, over = tmp_path / "state", threading.Event()
    with private_network(), ExitStack() as stack:
        enter = stack.enter_context
        with private_network():
            outside = enter(running("sleep", "300"))
            flooder, prober, bystander = (
                enter(socket.socket(type=kind))
                for kind in (socket.SOCK_DGRAM, socket.SOCK_DGRAM, socket.SOCK_STREAM)
            )
        ip(f"link add n3 up type veth peer name far netns {outside.pid}")
        ip(f"address add {SERVER}/24 dev n3")
        for step in "link set far up", *(f"address add {each}/24 dev far" for each in (FLOODER, BYSTANDER)):
            subprocess.run(["nsenter", "-n", "-t", str(outside.pid), "ip", *step.split()], check=True)
        for each, address in (flooder, FLOODER), (prober, FLOODER), (bystander, BYSTANDER):
            each.bind((address, 0))
        flooded, probed = enter(bound(SERVER, 9)), enter(bound(SERVER, 10))
        listener = enter(socket.create_server((SERVER, 80)))
        bystander.settimeout(10)
        bystander.connect((SERVER, 80))
        served = enter(listener.accept()[0])
        served.settimeout(10)

        def talk():
            for one, other in (bystander, served), (served, bystander):
                one.sendall(b"hello")
                assert other.recv(5) == b"hello"

        def flood():
            for _ in range(3000):
                for _ in range(100):
                    flooder.sendto(b"", flooded.getsockname())
                if over.is_set():
                    return
                time.sleep(0.02)

        def shown():
            return json.loads(
                run("fl5g-agent", "incidents", "show", key, "--state-dir", state, "--json").stdout
            )

        enter(agent(state, "--config", tmp_path / "agent.toml"))
        enter(running("fl5g-sensor", "--interface", "n3", "--state-dir", state))
        assert arrives(prober, probed)
        (flooding := threading.Thread(target=flood)).start()
        stack.callback(flooding.join)
        stack.callback(over.set)
        wait_for(lambda: not arrives(prober, probed))
        talk()
        opening = json.loads((state / "eve.json").read_text().splitlines()[0])
        assert (opening["src_ip"], opening["dest_ip"]) == (FLOODER, SERVER)
        (key,) = opening["alert"]["metadata"]["incident_id"]
        wait_for(lambda: any(each["times"] > 1 for each in shown()["responses"]))
        assert not arrives(prober, probed)
        over.set()
        wait_for(lambda: shown()["responses"][-1]["phase"] == "close")
        assert arrives(prober, probed)
        talk()
        outputs = [each["output"] for each in shown()["responses"]]
        assert outputs == [f"blocked {FLOODER} for 60 s", f"released {FLOODER}"]
        assert (
            f"released {FLOODER}" in run("fl5g-agent", "incidents", "show", key, "--state-dir", state).stdout
        )
