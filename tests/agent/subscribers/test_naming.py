"""Generated attacks in the tunnels of generated and of recorded sessions."""

import hmac
import json
import subprocess

import pytest

import fl5g
from fl5g_agent.offline import detect_in_files
from fl5g_agent.settings import AgentSettings, SubscriberSettings
from fl5g_shared.errors import ConfigError
from tests import packets as p
from tests import pfcp as n4
from tests.private_network import add_cable, private_network
from tests.processes import agent, running, status, wait_for

NEIGHBOUR = "10.45.0.8"


def scan(teid=1, source=p.SUBSCRIBER, target=p.SERVER, ends=(p.STATION, p.CORE), container=p.PDU_SESSION):
    inner = (
        p.gtp(p.ip(source, target, p.TCP, p.tcp(40000, port, p.SYN)), [container]) for port in range(1, 201)
    )
    return [
        p.framed(p.ip(*ends, p.UDP, p.udp(2152, 2152, one[:4] + teid.to_bytes(4) + one[8:]))) for one in inner
    ]


def scans_in(text):
    found = [json.loads(line)["alert"]["metadata"] for line in text.splitlines()]
    return [metadata for metadata in found if metadata["kind"] == ["scan"]]


@pytest.fixture
def detect(tmp_path, capfd):
    def alerts(frames, *others, listed=None, key=None, **timing):
        (tmp_path / "capture").write_bytes(p.pcap(frames, **timing))
        files = {name: tmp_path / name for name, text in [("file", listed), ("key_file", key)] if text}
        for name, path in files.items():
            path.write_text(listed if name == "file" else key)
        settings = AgentSettings(subscribers=SubscriberSettings(**files))
        detect_in_files([str(tmp_path / "capture"), *map(str, others)], settings, (), None)
        found = scans_in(capfd.readouterr().out)
        assert found
        if not (others or files):  # what `fl5g.read` gives has lost no tunnel and no session
            again = fl5g.detect(fl5g.read(tmp_path / "capture").to_pandas()).alerts
            again = scans_in("\n".join(map(json.dumps, again)))
            assert all(named(again, field) == named(found, field) for field in ("subscriber", "teid"))
        return found

    return alerts


def named(alerts, field="subscriber"):
    return {name for alert in alerts for name in alert.get(field, [None])}


def test_the_sender_is_named_and_not_the_owner_of_the_address(detect):
    sessions = n4.establishment(1, n4.ALICE) + n4.establishment(2, n4.BOB, 2, NEIGHBOUR)
    alerts = detect(sessions + scan(source=NEIGHBOUR) + n4.deletion(1))
    assert (named(alerts), named(alerts, "dnn")) == ({n4.ALICE}, {"iot.example"})


def test_the_last_holder_of_a_teid_is_not_blamed(detect):
    ended = n4.establishment(1, n4.ALICE) + n4.deletion(1)
    assert named(detect(ended + scan(), listed=f"imsi,teid\n{n4.ALICE},1")) == {None}
    assert named(detect(ended + n4.establishment(2, n4.BOB) + scan())) == {n4.BOB}


def test_a_victim_is_named_apart_after_handover(detect):
    inbound = scan(9, p.SERVER, p.SUBSCRIBER, (p.CORE, "192.0.2.3"), b"\1\0\x09")
    alerts = detect(n4.establishment(1, n4.ALICE) + n4.handover(1, 9, "192.0.2.3") + inbound)
    assert (named(alerts), named(alerts, "victim_subscriber")) == ({None}, {n4.ALICE})


@pytest.mark.parametrize(
    ("rows", "subscriber", "basis"),
    [
        (f"a,1,\nb,,{p.SUBSCRIBER}", "a", "teid"),
        (f"b,,{p.SUBSCRIBER}", "b", "address"),
        (f"b,2,{p.SUBSCRIBER}", None, None),
        ("a,1,\nb,1,", None, None),
    ],
)
def test_without_n4_the_csv_names_it(detect, rows, subscriber, basis):
    alerts = detect(scan(), listed=f"subscriber,teid,address\n{rows}")
    assert (named(alerts), named(alerts, "subscriber_basis")) == ({subscriber}, {basis})


def test_without_a_tunnel_an_address_names_it_and_a_key_hides_it(detect):
    frames, listed, key = [*map(p.framed, p.scan(200))], f"imsi,ip\n{n4.ALICE},{p.SUBSCRIBER}", "k" * 32
    alerts = detect(frames, listed=listed, key=key + "\r\n")
    assert named(alerts) == {hmac.new(key.encode(), n4.ALICE.encode(), "sha256").hexdigest()[:32]}
    assert n4.ALICE not in json.dumps(alerts)
    with pytest.raises(ConfigError, match="a key has 16"):
        detect(frames, key="short")


@pytest.mark.needs("tshark")
def test_an_attack_in_a_recorded_session_names_its_subscriber(detect, data):
    """Where PFCP has no IMSI, the CSV has a name for the address that PFCP gave to the session."""
    with_imsi = 0
    for file in sorted((data / "recorded/session").glob("*.gz")):
        fields = [
            f"-e{name}"
            for name in (
                "frame.time_epoch",
                "ip.src",
                "ip.dst",
                "gtp.teid",
                "e212.imsi",
                "pfcp.ue_ip_addr_ipv4",
            )
        ]
        printed = subprocess.check_output(
            ["tshark", "-r", file, "-Ypfcp || gtp", "-Tfields", *fields], text=True
        )
        handsets, imsi, uplink, answered = set(), "", None, None
        for time, sources, targets, teid, user, given in (row.split("\t") for row in printed.splitlines()):
            handsets, imsi = handsets | set(given.split(",")), imsi or user
            if not uplink and teid and sources.split(",")[-1] in handsets:
                uplink = float(time), int(teid, 0), *sources.split(","), targets.split(",")[0]
            elif uplink and not answered and targets == f"{uplink[2]},{uplink[3]}":
                answered = float(time)  # from here on, the meter takes the tunnel for a real one
        sent, teid, gnb, handset, upf = uplink
        attack = scan(teid, handset, ends=(gnb, upf))
        listed = f"subscriber,address\nlisted,{handset}"
        alerts = detect(attack, file, listed=listed, gap=1e-6, start=(answered or sent) - p.EPOCH + 2e-6)
        assert (named(alerts), named(alerts, "subscriber_basis")) == ({imsi or "listed"}, {"teid"}), file.name
        with_imsi += bool(imsi)
    assert with_imsi


@pytest.mark.needs("ip")
def test_live_with_a_long_establishment_and_a_csv_that_changes(tmp_path):
    state, alerts, listed = tmp_path / "state", tmp_path / "alerts", tmp_path / "listed.csv"
    listed.write_text("imsi,teid\n")
    (tmp_path / "agent.toml").write_text(f'[subscribers]\nfile = "{listed}"')
    with (
        (tmp_path / "log").open("w") as log,
        private_network(),
        add_cable() as cable,
        agent(state, "--alerts", alerts, "--config", tmp_path / "agent.toml", stderr=log),
        running("fl5g-sensor", "--interface", "n3", "--filter", "udp", "--state-dir", state, stderr=log),
    ):
        listed.write_text("imsi\n")
        wait_for(lambda: status(state)["subscribers"]["error"])
        listed.write_text(f"imsi,teid\n{n4.BOB},2\n")
        wait_for(lambda: (now := status(state))["origins"] and not now["subscribers"]["error"])
        for frame in n4.establishment(1, n4.ALICE, padding=900) + scan() + scan(2, NEIGHBOUR, "203.0.113.9"):
            cable.send(frame)
        wait_for(lambda: alerts.exists() and named(scans_in(alerts.read_text())) == {n4.ALICE, n4.BOB})
        last = status(state)
    assert last["subscribers"]["sessions"] == 1 and last["rejected"] == 0
    assert "00101000" not in json.dumps(last) + (tmp_path / "log").read_text()
