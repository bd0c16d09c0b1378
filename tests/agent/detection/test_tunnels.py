"""Generated packets on N3, through the meter and `detect`."""

import json
import struct
from ipaddress import ip_address

import pytest

from tests import packets as p
from tests.processes import run

OWN, NEIGHBOUR, THIRD, OTHER_STATION = "10.45.0.7", "10.45.0.8", "10.45.0.9", "192.0.2.3"
A, B = "0x0000002a", "0x0000002b"


def frame(teid, inner, up=True, station=p.STATION, container=True):
    gtp = p.gtp(inner, [bytes([1, 16 * up, 9])]) if container else p.gtp(inner, flags=0x30)
    ends = (station, p.CORE) if up else (p.CORE, station)
    return p.framed(
        p.ip(*ends, p.UDP, p.udp(2152, 2152, gtp[:4] + struct.pack(">I", int(teid, 16)) + gtp[8:]))
    )


def talk(teid, address, start, end, **how):
    """A question and its answer, twice a second."""
    server = "2001:db8:ffff::1" if ":" in address else "198.51.100.53"
    for step in range(2 * start, 2 * end):
        port = 20000 + step
        yield step / 2, frame(teid, p.ip(address, server, p.UDP, p.udp(port, 53, bytes(30))), **how)
        answer = p.ip(server, address, p.UDP, p.udp(53, port, bytes(90)))
        yield step / 2 + 0.02, frame(f"{int(teid, 16) + 256:x}", answer, up=False, **how)


def syns(teid, start, ends, gap, **how):
    for step, (source, victim, port) in enumerate(ends):
        yield start + step * gap, frame(teid, p.ip(source, victim, p.TCP, p.tcp(40000, port, p.SYN)), **how)


def scan(teid, source, start, victim=p.SERVER, **how):
    return syns(teid, start, ((source, victim, port) for port in range(1, 101)), 0.03, **how)


def flood(teid, start, victim, **how):
    sources = (str(ip_address(0x0B000000 + number * 40503)) for number in range(3000))
    return syns(teid, start, ((source, victim, 80) for source in sources), 0.001, **how)


@pytest.fixture
def detect(tmp_path):
    def closed(*traffic, flags=()):
        timed = sorted(each for part in traffic for each in part)
        heads = (
            struct.pack("<4I", p.EPOCH + int(at), int(at % 1 * 1e6), len(f), len(f)) + f for at, f in timed
        )
        (path := tmp_path / "n3.pcap").write_bytes(p.pcap([]) + b"".join(heads))
        alerts = map(json.loads, run("fl5g-agent", "detect", path, *flags).stdout.splitlines())
        found = [{**each, **each["alert"]["metadata"]} for each in alerts]
        return sorted((each for each in found if each["phase"] == ["close"]), key=lambda each: each["kind"])

    return closed


def test_a_handset_that_forges_is_named_and_is_one_source(detect):
    attacks = scan(A, NEIGHBOUR, 6), flood(A, 15, "203.0.113.5")
    alerts = detect(talk(A, OWN, 0, 5), talk(B, NEIGHBOUR, 0, 20), *attacks)
    assert [each["kind"] for each in alerts] == [["abuse"], ["flood"], ["scan"]]
    for each in alerts:
        assert (each["teid"], each["gnb"], each["qfi"]) == ([A], [p.STATION], ["9"])
        assert (each["sources"], each["forged"]) == (["1"], ["true"])
        assert (each["tunnel"]["src_ip"], each["tunnel"]["dest_ip"]) == (p.STATION, p.CORE)
        assert "direction" not in each
        assert each["main_tunnels"] == [f"{p.STATION} {p.CORE} {A} {OWN}"] and "main_sources" not in each
    assert (alerts[1]["flows"], alerts[2]["flows"]) == (["3000"], ["100"])


def test_an_allow_rule_for_the_neighbour_does_not_excuse_forging(detect, tmp_path):
    (allow := tmp_path / "allow.toml").write_text(f'format = 2\n[[allow]]\naddress = "{NEIGHBOUR}"\n')
    traffic = talk(A, OWN, 0, 10), talk(B, NEIGHBOUR, 0, 10), scan(B, NEIGHBOUR, 1, "203.0.113.5")
    alerts = detect(*traffic, scan(A, NEIGHBOUR, 6), flags=["--allow", allow])
    assert [(each["kind"], each["teid"]) for each in alerts] == [(["abuse"], [A]), (["scan"], [A])]


def test_ordinary_sessions_raise_nothing(detect):
    handover = *talk(A, OWN, 0, 10), *talk(A, OWN, 10, 20, station=OTHER_STATION), *talk("50", OWN, 20, 30)
    teid_reused = *talk(B, NEIGHBOUR, 0, 5), *talk(B, THIRD, 5, 12), *talk(B, "10.45.0.10", 12, 30)
    both_reused = talk(A, NEIGHBOUR, 21, 40)
    sources = "10.45.0.11", "2001:db8:1:1::1", "2001:db8:1:1::abcd", "fe80::1", "0.0.0.0", "169.254.1.1"
    dual_stack = [each for source in sources for each in talk("60", source, 0, 15)]
    assert detect(handover, teid_reused, both_reused, dual_stack) == []


def test_a_flood_towards_a_handset_names_its_tunnel_apart(detect):
    attack = flood("12a", 3, OWN, up=False)
    (alert,) = detect(talk(A, OWN, 0, 5), attack, flags=["--subscriber-net", "10.45.0.0/16"])
    assert (alert["victim_teid"], alert["victim_gnb"]) == (["0x0000012a"], [p.STATION])
    assert alert["direction"] == ["inbound"] and int(alert["sources"][0]) > 2500
    assert not {"teid", "forged"} & alert.keys()


def test_rules_can_test_the_direction(detect, tmp_path):
    when = "pair.between_subscribers_flows_1m >= 5"
    (rules := tmp_path / "rules.toml").write_text(f'[[rule]]\nname = "near"\nkind = "abuse"\nwhen = "{when}"')
    traffic = talk(A, OWN, 0, 2), scan(A, OWN, 3, THIRD), scan(B, NEIGHBOUR, 3)
    alerts = detect(*traffic, flags=["--subscriber-net", "10.45.0.0/16", "--rules", rules])
    assert [(each["rule"], each["direction"], each["teid"], "forged" in each) for each in alerts] == [
        (["near"], ["between_subscribers"], [A], False),
        (["port-scan"], ["outbound"], [B], False),
    ]


@pytest.mark.parametrize("core_known", [False, True])
def test_tunnels_that_do_not_say_their_direction(detect, tmp_path, core_known):
    (config := tmp_path / "agent.toml").write_text(f'[incidents]\ncore_nets = ["{p.CORE}"]')
    plain = {"container": False}
    traffic = talk(A, OWN, 0, 5, **plain), scan(A, OWN, 3, **plain), flood("12a", 3, OWN, up=False, **plain)
    inbound, outbound = detect(*traffic, flags=["--config", config] * core_known)
    assert outbound["teid"] == [A] and "teid" not in inbound
    assert ("victim_teid" in inbound) == core_known


def test_it_is_enough_that_the_core_says_the_direction(detect):
    inbound = syns("12a", 0, [(p.SERVER, OWN, 22)], 0, up=False)
    (alert,) = detect(inbound, scan(A, OWN, 3, container=False))
    assert alert["teid"] == [A] and "qfi" not in alert


def test_a_bad_subnet_is_named(tmp_path):
    done = run("fl5g-agent", "detect", tmp_path, "--subscriber-net", "10.45/16", check=False)
    assert done.returncode == 1 and "10.45/16" in done.stderr and done.stderr.count("\n") == 1
