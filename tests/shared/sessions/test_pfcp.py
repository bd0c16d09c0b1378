"""The parser, and the events that the meter makes with it."""

import json
import random
import subprocess

import msgspec
import pytest

from fl5g_shared import wire
from fl5g_shared.flows.reader import read_flows
from fl5g_shared.meter.meter import Meter
from fl5g_shared.sessions import follower, pfcp
from fl5g_shared.sessions.events import Event
from tests import packets as p
from tests import pfcp as n4
from tests.shared.meter import wrappings as w

PAYLOAD = 42  # where it begins in a frame


def events(frames, meter=None, **options):
    meter = meter or Meter(1024)
    meter.feed(w.batch(frames, **options))
    return meter.sessions


@pytest.mark.parametrize(
    ("written", "subscriber"),
    [(n4.ALICE, n4.ALICE), (f"imsi-{n4.BOB}", n4.BOB), ("nai-a@b", "nai-a@b"), ("a\nb", "")],
)
def test_a_session_from_start_to_end(written, subscriber):
    start, change, end = events(
        n4.establishment(5, written, 42) + n4.handover(5, 9, "192.0.2.3") + n4.deletion(5)
    )
    rules = (2, 42, (p.CORE,)), (1, 42, (p.STATION,))
    assert start == Event("start", start.time, n4.UPF, 5, subscriber, "iot.example", (p.SUBSCRIBER,), rules)
    assert change == Event("change", change.time, n4.UPF, 5, rules=((1, 9, ("192.0.2.3",)),))
    assert end == Event("end", end.time, n4.UPF, 5)


def test_only_what_the_upf_accepts_outside_tunnels_counts():
    request, response = n4.establishment(5, n4.ALICE)
    assert events([request]) == events([response]) == events(n4.deletion(5, cause=65)) == []
    assert events([p.tunnelled(frame[14:]) for frame in (request, response)]) == []
    assert (
        len(events([request, request, response, response]))
        == len(events([*map(w.vxlan, (request, response))]))
        == 1
    )


def test_a_modification_that_is_cut_short_ends_the_session():
    assert [event.kind for event in events(n4.handover(5, 9, p.STATION), snap=70)] == ["end"]


def test_what_is_written_is_read_and_a_cut_invents_nothing():
    chance = random.Random(1)
    for _ in range(40):
        imsi, teid = f"{chance.randrange(10**15):015}", chance.getrandbits(32)
        address = chance.choice(["10.1.2.3", "2001:db8::1"])
        request = n4.establishment(1, imsi, teid, address, chance.randrange(50))[0][PAYLOAD:]
        [whole] = pfcp.parse(request)
        assert (whole.subscriber, whole.addresses, whole.rules[1]) == (imsi, [address], (teid, (p.STATION,)))
        for size in range(16, len(request)):
            [cut] = pfcp.parse(request[:size])
            assert not cut.whole and not cut.subscriber and cut.rules.items() <= whole.rules.items()


def test_damaged_messages_give_only_events_that_can_be_sent():
    chance, meter, count = random.Random(2), Meter(1024), 0
    for batch in range(100):
        frames = []
        for seid in range(20):
            for frame in map(bytearray, n4.establishment(seid, n4.ALICE) + n4.handover(seid, 9, p.STATION)):
                for _ in range(chance.randrange(4)):
                    frame[chance.randrange(PAYLOAD, len(frame))] = chance.choice(
                        [0, 1, 255, chance.randrange(256)]
                    )
                frames.append(bytes(frame))
        for event in events(frames, meter, times=[batch] * len(frames)):
            sent = msgspec.json.encode(wire.Metadata("sensor", sessions=(event,)))
            assert wire.decode_metadata(sent).sessions == (event,)
            count += 1
    assert count > 500


def test_a_flood_is_skipped_and_costs_sessions_only_if_it_comes_from_their_peers():
    def flood(smf):
        return [n4.deletion(seid, smf=smf)[0] for seid in range(size)]

    meter, size = Meter(1024), 40_000
    events(n4.establishment(1, n4.ALICE), meter, times=[0, 0])
    found = events(flood("203.0.113.1") + n4.establishment(2, n4.BOB), meter, times=[0] * (size + 2))
    assert [event.subscriber for event in found] == [n4.BOB]
    most = follower.BURST_SECONDS * follower.STRANGERS_BYTES_A_SECOND / follower.BYTES_A_DATAGRAM
    assert size - meter.counters()["pfcp_skipped"] <= most
    assert [event.kind for event in events(flood(n4.SMF), meter, times=[0] * size)] == ["gap"]


@pytest.mark.needs("tshark", "mergecap")
def test_it_agrees_with_tshark_on_recorded_sessions(data, tmp_path):
    files = sorted((data / "recorded/session").glob("*.gz"))
    subprocess.run(["mergecap", "-a", "-w", tmp_path / "all", *files], check=True)
    names = "msg_type seid seqno cause f_teid.teid outer_hdr_creation.teid f_teid.ipv4_addr"
    names += " outer_hdr_creation.ipv4 ue_ip_addr_ipv4 ue_ip_addr_ipv6 apn_dnn"
    fields = [f"-e{name}" for name in ("udp.payload", "e212.imsi", *(f"pfcp.{one}" for one in names.split()))]
    chosen = "pfcp.msg_type >= 50 && pfcp.msg_type <= 55 && !icmp"
    printed = subprocess.check_output(["tshark", "-r", tmp_path / "all", "-Y", chosen, "-Tjson", *fields])
    packets = [packet["_source"]["layers"] for packet in json.loads(printed)]
    for packet in packets:

        def theirs(*names, packet=packet):
            return [value for name in names for value in packet.get(f"pfcp.{name}", [])]

        def numbers(*names):
            return [int(value, 0) for value in theirs(*names)]

        [ours] = pfcp.parse(bytes.fromhex(packet["udp.payload"][0].replace(":", "")))
        assert [ours.kind, ours.sequence] == numbers("msg_type", "seqno")
        assert [seid for seid in (ours.seid, ours.own_seid) if seid is not None] == numbers("seid")
        assert ours.cause == next(iter(numbers("cause")), None)
        assert (ours.subscriber, ours.dnn) == (packet.get("e212.imsi", [""])[0], "".join(theirs("apn_dnn")))
        assert set(ours.addresses) == set(theirs("ue_ip_addr_ipv4", "ue_ip_addr_ipv6"))
        teids = numbers("f_teid.teid", "outer_hdr_creation.teid")
        ends = zip(teids, theirs("f_teid.ipv4_addr", "outer_hdr_creation.ipv4"), strict=True)
        assert sorted((teid, at[0]) for teid, at in ours.rules.values() if at) == sorted(ends)
    print(len(packets), "messages")
    assert len(packets) > 200
    for file in files:
        assert any(event.kind == "start" for batch in read_flows(file) for event in batch.sessions), file.name
