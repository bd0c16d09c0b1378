import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv6Address

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl5g_shared import wire
from fl5g_shared.flows.batch import NUMBERS, Flows
from fl5g_shared.flows.decoding import decode_table
from fl5g_shared.flows.schema import Cause, State
from fl5g_shared.meter.addresses import as_text
from fl5g_shared.meter.floods import BUDGET
from fl5g_shared.meter.meter import Meter
from fl5g_shared.meter.packets import Frames
from fl5g_shared.meter.table import BACKLOG_STEP
from tests import packets as p
from tests.packets import ACK, EPOCH, SERVER, SUBSCRIBER, SYN
from tests.shared.meter import oracle
from tests.shared.meter.oracle import frames_of, metered

FIN, RST = 1, 4
DNS = p.udp(1000, 53, b"x")


def capture(events):
    """From pairs of a time and a frame."""
    return p.pcap([]) + b"".join(
        struct.pack("<4I", *divmod(EPOCH * 10**6 + round(time * 10**6), 10**6), len(frame), len(frame))
        + frame
        for time, frame in sorted(events, key=lambda event: event[0])
    )


def segment(flags, seq=100, ack=0, window=1000, scale=None):
    options = b"" if scale is None else bytes([3, 3, scale, 0])
    return (
        struct.pack(">HHIIBBHHH", 1000, 80, seq, ack, 20 + len(options) << 2, flags, window, 0, 0) + options
    )


def icmp(kind, code=0, number=1, quoted=b""):
    return struct.pack(">BBHHH", kind, code, 0, 0x1234, number) + quoted


def unreachable(port):
    return icmp(3, 3, quoted=p.ip(SERVER, SUBSCRIBER, p.UDP, p.udp(1, port, b"")))


def talk(proto, steps, client=SUBSCRIBER, server=SERVER):
    """Each step is a time, ">" from the client or "<" to it, and what follows the IP header."""
    for number, (time, way, payload) in enumerate(steps, 1):
        turned = payload[2:4] + payload[:2] + payload[4:] if proto in (p.TCP, p.UDP) else payload
        ends, sent = ((client, server), payload) if way == ">" else ((server, client), turned)
        yield time, p.framed(p.ip(*ends, proto, sent, identification=number))


def rows(flows):
    numbers = np.nan_to_num(flows.numbers.round(5), nan=-1).T.tolist()
    columns = zip(flows.src.to_pylist(), flows.dst.to_pylist(), flows.codes.T.tolist(), numbers, strict=True)
    return sorted((*ends, codes, list(zip(NUMBERS, values, strict=True))) for *ends, codes, values in columns)


def run(content, meter, batch):
    """The final records, and the early ones with the times at which they came."""
    final, early = [], []
    for data, frames in frames_of(content):
        for start in range(0, len(frames), batch):
            part = frames[start : start + batch]
            final.append(meter.feed(Frames(data, part)))
            if len(flows := meter.early()):
                early.append((part["time"][-1] / 1e6 - EPOCH, flows))
    return Flows.concat([*final, meter.finish()]), early


OPENING = [
    (0, ">", segment(SYN, scale=2)),
    (0.1, "<", segment(SYN | ACK, 500, 101, 2000, 3)),
    (0.3, ">", segment(ACK, 101, 501, 300)),
]
TALKS = [
    (p.TCP, [*OPENING, (6, "<", segment(ACK, 501, 101, 70)), (12, ">", segment(ACK, 101, 501, 0))]),
    (p.TCP, [*OPENING, (1, ">", segment(FIN | ACK, 101, 501)), (7, ">", segment(ACK, 102, 501))]),
    (p.TCP, [*OPENING, (1, ">", segment(RST, 101)), (7, ">", segment(ACK, 101, 501))]),
    (p.TCP, [*OPENING[:2], (6, *OPENING[1][1:])]),
    (p.TCP, [(0, *OPENING[1][1:]), (0.2, ">", segment(ACK, 101, 501))]),
    (p.UDP, [(0, ">", DNS), (4.9, "<", DNS), (6, "<", DNS), (12, ">", DNS), (50, "<", DNS)]),
    (1, [(0, ">", icmp(8)), (0.1, "<", icmp(0)), (1, ">", icmp(8, number=2))]),
    (1, [(0, ">", icmp(8)), (7, ">", icmp(8)), (19, ">", icmp(8)), (20, ">", icmp(13)), (21, "<", icmp(14))]),
    (
        1,
        [
            (0, ">", unreachable(7)),
            (1, ">", unreachable(8)),
            (2, ">", unreachable(7)),
            (3, "<", unreachable(7)),
        ],
    ),
    (132, [(0, ">", bytes(12)), (1, "<", bytes(12)), (8, "<", bytes(12))]),
]


@pytest.mark.needs("argus", "ra")
def test_every_column_is_as_argus_gives_it():
    events = [event for host, one in enumerate(TALKS) for event in talk(*one, client=f"10.0.0.{host}")]
    events += talk(58, [(0, ">", icmp(128)), (1, "<", icmp(129)), (2, ">", icmp(1, 4))], "fd00::9", "fd00::2")
    events += zip(
        (1, 2), map(p.framed, p.fragments("10.1.0.1", SERVER, p.udp(1, 2, bytes(40)), 16)), strict=True
    )
    # Argus's clock moves only with packets.
    ticks = [
        (time / 10, p.framed(p.ip("10.9.0.1", SERVER, p.UDP, p.udp(time + 1, 9, b"")))) for time in range(600)
    ]
    content = capture(events + ticks)
    assert rows(metered(content)) == rows(oracle.by_argus(content))


@pytest.mark.needs("argus", "ra")
def test_real_captures_agree_with_argus(data):
    """The smaller captures that the meter was not tuned on. `benchmarks.agreement` takes them all."""
    paths = [path for path in oracle.captures(data, tuning=False) if path.stat().st_size < 100_000]
    with ThreadPoolExecutor(16) as pool:  # Argus mostly sleeps
        results = list(pool.map(oracle.agreement, paths))
    found = sum(results, Counter())
    single = sum((one for one in results if not one["duplicates"]), Counter())  # Argus counts every copy
    assert single["connections"] > 0.9 * found["connections"] > 5000
    assert single["totals"] >= 0.99 * single["connections"]
    assert found["verdicts"] >= 0.98 * found["connections"]


def test_a_syn_after_the_end_of_a_connection_begins_another():
    steps = [*OPENING, (1, ">", segment(FIN | ACK, 101, 501)), (2, ">", segment(SYN, 900))]
    flows = metered(capture(talk(p.TCP, steps)))
    assert flows["SrcPkts"].tolist() == [3, 1]
    assert flows["SynAck"].tolist() == [0.1, 0]
    assert flows.cause.tolist() == [Cause.START] * 2


def test_the_sender_of_an_unasked_echo_reply_is_the_source():
    flows = metered(capture(talk(1, [(0, "<", icmp(0))])))
    assert (flows.src.to_pylist(), flows.state.tolist()) == ([SERVER], [State.ECR])


def test_equal_resets_in_a_row_all_count():
    reset = p.framed(p.ip(SUBSCRIBER, SERVER, p.TCP, segment(RST), identification=0))
    opening = list(talk(p.TCP, OPENING))
    assert metered(capture([*opening, (1, reset), (1.001, reset)]))["SrcPkts"].tolist() == [4]
    assert metered(capture([*opening, (1, reset)] * 2))["SrcPkts"].tolist() == [3]


def test_records_are_due_after_five_seconds_on_a_quiet_link():
    meter = Meter()
    assert not len(meter.feed(next(frames_of(capture(talk(p.UDP, [(0, ">", DNS)]))))))
    assert [len(meter.expire(EPOCH + time)) for time in (4.9, 5, 6)] == [0, 1, 0]
    assert not len(meter.finish())


def test_a_backlog_comes_in_steps():
    meter = Meter()
    for frames in frames_of(p.pcap(map(p.framed, p.spoofed(BACKLOG_STEP + 9)), gap=1e-5)):
        meter.feed(frames)
    assert [len(meter.expire(EPOCH + 60)) for _ in range(3)] == [BACKLOG_STEP, 9, 0]


def test_a_clock_that_is_set_back_holds_no_record_up():
    meter = Meter()
    for first in (1000, 0):
        content = capture(talk(p.UDP, [(first + time, ">", DNS) for time in range(20)]))
        due = meter.feed(next(frames_of(content)))
    assert (due["StartTime"] - EPOCH).tolist() == [1015, 0, 5, 10]


def random_traffic(seed, count, hosts, seconds):
    rng = np.random.default_rng(seed)
    for number, time in enumerate(np.sort(rng.uniform(0, seconds, count))):
        host = int(
            rng.integers(hosts * time / seconds + 1)
        )  # ever more, so the table grows after it has wrapped
        ends = (0x0A000000 + host, SERVER)[:: rng.choice([1, -1])]
        yield time, p.tunnelled(p.ip(*ends, p.UDP, p.udp(7, 7, b""), identification=number))


def test_records_depend_on_neither_batches_nor_the_growth_of_the_table():
    events = list(random_traffic(1, 6000, 100, 400))
    events += [(400 + time, frame) for time, frame in random_traffic(2, 12000, 5000, 40)]
    content = capture(events)
    whole = metered(content)
    assert rows(run(content, Meter(), 7)[0]) == rows(whole)
    assert (whole["SrcPkts"] + whole["DstPkts"]).sum() == len(events)
    assert (np.diff(whole["StartTime"]) >= 0).all()
    for own in oracle.connections(whole).values():
        gaps = np.diff(whole["StartTime"][own])
        assert (gaps >= 5).all()
        assert whole.cause[own].tolist() == [Cause.START, *np.where(gaps < 35, Cause.STATUS, Cause.START)]


@pytest.mark.parametrize("most", [1, 100, 1500])
def test_a_full_table_reports_its_oldest_flows_and_loses_nothing(most):
    content, meter = p.pcap(map(p.framed, p.spoofed(3000))), Meter(most)
    assert rows(metered(content, meter)) == rows(metered(content))
    assert 3000 - most <= meter.counters()["evicted"] <= 3000 - most + most // 64


@given(
    st.lists(st.lists(st.sampled_from([0, 0, 1, 0xAB, 0xF00, 0xFFFE]), min_size=8, max_size=8), max_size=9)
)
def test_ipv6_addresses_are_written_in_their_shortest_form(addresses):
    packed = np.array(addresses, ">u2").reshape(-1, 8)
    text = as_text(packed.view(">u8").astype(np.uint64)).to_pylist()
    assert text == [str(IPv6Address(one.tobytes())) for one in packed]


def test_ipv4_addresses_are_dotted():
    halves = np.array([[0, 0xFFFF_00090A63], [0, 0xFFFF_64FFFFFF], [0, 0xFFFF_FFFFFFFF]], np.uint64)
    assert as_text(halves).to_pylist() == ["0.9.10.99", "100.255.255.255", "255.255.255.255"]


def test_details_come_only_on_request():
    content = capture([*talk(p.TCP, OPENING), *talk(p.UDP, [(1, ">", DNS)])])
    assert metered(content).details is None
    assert metered(content, Meter(details=True)).details.to_pydict() == {
        "ProtoNumber": [6, 17],
        "Dir": ["->", "->"],
        "sTos": [0, 0],
        "dTos": [0, None],
        "SrcTCPBase": [100, None],
        "DstTCPBase": [500, None],
    }


UPLINK = {"TunnelSrc": p.STATION, "TunnelDst": p.CORE, "TEID": 1, "QFI": 9, "Uplink": True}
NO_TUNNEL = dict.fromkeys(UPLINK)


def test_a_flow_has_the_tunnel_that_its_source_sent_through():
    up = p.tunnelled(p.ip(SUBSCRIBER, SERVER, p.UDP, DNS))
    answer = p.gtp(p.ip(SERVER, SUBSCRIBER, p.UDP, p.udp(53, 1000, b"")), [b"\x01\x00\x09"])
    down = p.framed(p.ip(p.CORE, p.STATION, p.UDP, p.udp(2152, 2152, answer)))
    flows = metered(capture([(0, up), (0.1, down), (1, p.framed(p.scan(1)[0])), (6, down)]))
    assert flows["DstPkts"].tolist() == [1, 0, 1]
    assert flows.tunnels.to_pylist() == [UPLINK, NO_TUNNEL, UPLINK]


def test_tunnels_survive_taking_joining_and_the_wire():
    bare, inside = (metered(p.pcap(map(wrap, p.scan(2)))) for wrap in (p.framed, p.tunnelled))
    assert bare.tunnels is None
    assert "TEID" not in bare.to_arrow().schema.names
    flows = Flows.concat([bare, inside]).take(np.array([3, 0, 1, 2])).take(slice(0, 3))
    flows["Dur"][1] = -1  # a bad row takes its tunnel with it
    (parsed,) = wire.decode_body(memoryview(wire.to_ipc(flows.to_arrow())).cast("B"))
    assert parsed.flows.tunnels.to_pylist() == [UPLINK, NO_TUNNEL]
    assert rows(decode_table(inside.to_arrow()).flows) == rows(bare)


def test_a_senders_own_column_of_the_same_name_is_ignored():
    batch = Flows.of(1).to_arrow().append_column("TEID", pa.array([["any"]]))
    (parsed,) = wire.decode_body(wire.to_ipc(batch).to_pybytes())
    assert (len(parsed.flows), parsed.flows.tunnels) == (1, None)


def test_a_flood_is_reported_early_within_a_budget_and_the_final_records_stay():
    content = p.pcap(map(p.tunnelled, p.spoofed(10_000)), gap=1 / 20_000)
    final, early = run(content, Meter(early=True), 100)
    assert 0.1 <= early[0][0] < 0.12
    copies = Flows.concat([flows for _, flows in early])
    assert len(set(copies.src.to_pylist())) == len(copies) == BUDGET
    plain, none = run(content, Meter(), 100)
    assert (rows(final), none) == (rows(plain), [])


def test_a_flood_in_one_flow_is_reported_early():
    content = capture(talk(p.UDP, [(number / 10_000, ">", DNS) for number in range(3000)]))
    ((time, flows),) = run(content, Meter(early=True), 100)[1]
    assert time < 0.12
    assert flows["SrcPkts"][0] >= 1000


def test_a_crowd_on_a_slow_path_and_a_sweep_are_not_reported_early():
    events = []
    for client in range(3000):
        start = client / 10_000
        events += talk(p.UDP, [(start, ">", DNS), (start + 0.09, "<", DNS)], client=0x0A000000 + client)
        events += talk(p.UDP, [(start, ">", DNS)], server=0x0B000000 + client)
    assert run(capture(events), Meter(early=True), 100)[1] == []
