"""Generated attacks, through `detect`, in each form in which a link or a mirror can deliver them."""

import json

import pytest

from fl5g_agent.offline import detect_in_files
from fl5g_agent.settings import AgentSettings
from tests import packets as p
from tests.shared.meter import wrappings as w

PSH = 0x08
SCANNED, FLOODED, HELD = "198.51.100.1", "198.51.100.2", "198.51.100.3"


def scan():
    for port in range(1, 201):
        yield port / 100, p.ip("10.45.0.1", SCANNED, p.TCP, p.tcp(40000, port, p.SYN))


def flood():
    for number in range(1, 2001):
        source = 2**24 + number * 2654435761 % (222 * 2**24)
        yield 3 + number / 1000, p.ip(source, FLOODED, p.TCP, p.tcp(1024 + number, 80, p.SYN))


def slow_attack():
    """Connections that are held open by a header line every ten seconds."""
    for port in range(40000, 40200):
        start = 6 + (port - 40000) / 100

        def sent(flags, sequence, payload=b"", port=port):
            return p.ip("10.45.0.3", HELD, p.TCP, p.tcp(port, 80, flags, payload, sequence))

        def answer(flags, number, port=port):
            return p.ip(HELD, "10.45.0.3", p.TCP, p.tcp(80, port, flags), identification=number)

        yield from [(start, sent(p.SYN, 0)), (start + 0.002, answer(p.SYN | p.ACK, 0))]
        yield start + 0.004, sent(p.ACK, 1)
        for line in range(9):
            yield start + 0.006 + 10 * line, sent(PSH | p.ACK, 1 + 8 * line, b"X-a: b\r\n")
            yield start + 0.008 + 10 * line, answer(p.ACK, 1 + line)


ATTACKS = sorted([*scan(), *flood(), *slow_attack()])


@pytest.fixture
def incidents(tmp_path, capfd):
    """From frames and their times to each incident's victim, kind and totals."""

    def detect(timed):
        (tmp_path / "in.pcap").write_bytes(w.timed_pcap(timed))
        detect_in_files([str(tmp_path / "in.pcap")], AgentSettings(), (), None, (2152, w.OTHER_PORT))
        alerts = map(json.loads, capfd.readouterr().out.splitlines())
        return sorted(
            (
                alert["dest_ip"],
                alert["alert"]["metadata"]["kind"][0],
                alert["alert"]["metadata"]["flows"][0],
                *(total for name, total in alert["flow"].items() if name.startswith(("pkts", "bytes"))),
            )
            for alert in alerts
            if alert["alert"]["metadata"]["phase"] == ["close"]
        )

    return detect


def test_attacks_give_the_same_incidents_and_totals_in_each_wrapping(incidents):
    found = {
        form: incidents((time, wrap(packet)) for time, packet in ATTACKS)
        for form, wrap in w.WRAPPINGS.items()
    }
    assert [row[:2] for row in found["plain"]] == [(SCANNED, "scan"), (FLOODED, "flood"), (HELD, "slow")]
    for form, rows in found.items():  # in GTP-U, all these sources share one tunnel, which is forging
        found[form] = [row for row in rows if row[1] != "abuse" or "GTP" not in form]
    assert found == dict.fromkeys(w.WRAPPINGS, found["plain"])


@pytest.mark.parametrize("form", ["GTP-U", "VXLAN"])
@pytest.mark.parametrize("case", w.MADE_UP)
def test_made_up_tunnel_packets_are_a_flood_of_their_receiver_alone(incidents, case, form):
    frames, times = w.made_up(case, form, 3000)
    found = incidents((time, [frame]) for time, frame in zip(times, frames, strict=True))
    assert [row[:2] for row in found] == [(p.CORE, "flood")]
