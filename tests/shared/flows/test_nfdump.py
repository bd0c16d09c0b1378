"""nfdump's CSV and nfcapd's files, and the pairing of their one-way records."""

import gzip
import io
import json
import os
import subprocess
import threading
import zipfile

import numpy as np
import pytest
from pyarrow import csv, feather, parquet

from fl5g_shared import wire
from fl5g_shared.errors import InputError
from fl5g_shared.flows import one_way
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.memory import InMemory
from fl5g_shared.flows.pairing import Pairer
from fl5g_shared.flows.reader import load_flows, read_file, read_flows
from fl5g_shared.flows.schema import Cause, Handshake, Missing, State
from fl5g_shared.flows.text import TextReader
from tests.processes import run
from tests.writers import nfdump as writer

HEADER = "ts,td,sa,da,sp,dp,pr,flg,ipkt,ibyt,opkt,obyt\n"
CLIENT, SERVER = "10.0.0.9", "192.0.2.1"
SAMPLE = "recorded/flows/slips-test1-malicious.nfdump.gz"


def asks(flags="......S.", packets=1, size=60, at=0, seconds=0, port=40000, proto="TCP", back="0,0"):
    return f"{1e9 + at},{seconds},{CLIENT},{SERVER},{port},80,{proto},{flags},{packets},{size},{back}\n"


def answers(flags="...A.R..", packets=1, size=40, at=0, seconds=0, port=40000, proto="TCP"):
    return f"{1e9 + at},{seconds},{SERVER},{CLIENT},80,{port},{proto},{flags},{packets},{size},0,0\n"


def batches(text):
    return list(read_file(io.BufferedReader(io.BytesIO(text.encode())), "test"))


def read(*lines, header=HEADER):
    parsed = batches(header + "".join(lines))
    assert not any(batch.errors for batch in parsed)
    return Flows.concat([batch.flows for batch in parsed])


def distinct(flows):
    return flows.take(flows.cause != Cause.PAIRED)


def same(one, other):
    return one.to_arrow().to_pandas().equals(other.to_arrow().to_pandas())


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("asked", "told", "state", "handshake"),
    [
        ("......S.", "...A.R..", State.RST, Handshake.SYN),
        ("......S.", "...A..S.", State.ACC, Handshake.SYNACK),
        (".....RS.", "...A..S.", State.RST, Handshake.SYNACK),
        ("...A.RS.", "...A..S.", State.RST, Handshake.COMPLETE),
        ("...AP.S.", "...A..S.", State.CON, Handshake.COMPLETE),
        (".AP.SF", ".AP.SF", State.FIN, Handshake.COMPLETE),
        ("0xdb", "27", State.FIN, Handshake.COMPLETE),
        ("...A....", ".....R..", State.RST, Handshake.NONE),
        ("...AP...", "...AP...", State.CON, Handshake.NONE),
        ("........", "........", State.OTHER, Handshake.UNTOLD),
    ],
)
def test_two_records_make_one_flow_and_keep_their_rows(asked, told, state, handshake, turned):
    flows = read(*[asks(asked, 3, 180, seconds=1), answers(told, 2, 80, seconds=2)][:: -1 if turned else 1])
    assert flows.cause.tolist() == [Cause.START, Cause.PAIRED]
    flow = distinct(flows)
    assert (flow.src[0].as_py(), flow["Dport"], flow.state, flow.handshake) == (CLIENT, 80, state, handshake)
    assert flow.numbers[:5, 0].tolist() == [2, 3, 2, 180 + 3 * 14, 80 + 2 * 14]
    assert bool(flow.missing[0] & Missing.STATE) == (state == State.OTHER)


def test_the_source_goes_by_flags_then_time_then_ports():
    assert read(answers(at=0), asks(at=1)).src[0].as_py() == CLIENT
    assert read(asks(proto="UDP", at=1), answers(proto="UDP")).src[0].as_py() == SERVER
    assert read(answers(proto="UDP"), asks(proto="UDP")).src[0].as_py() == CLIENT


def test_between_high_ports_the_one_that_recurs_is_the_servers():
    lines = [f"1e9,0,{SERVER},{CLIENT},9955,{port},UDP,........,1,60,0,0\n" for port in (2340, 2341)]
    lines += [f"1e9,0,{CLIENT},{SERVER},{port},9955,UDP,........,1,28,0,0\n" for port in (2340, 2341)]
    assert distinct(read(*lines))["Dport"].tolist() == [9955, 9955]


def test_unasked_replies_and_other_connections_stay_apart():
    flows = read(answers("...A..S."), asks(port=40001), asks(at=60), asks(proto="UDP"))
    assert flows.distinct() is None and not flows["DstPkts"].any()
    assert flows.state.tolist() == [State.ACC, State.REQ, State.REQ, State.INT]
    assert flows.src[0].as_py() == SERVER


def test_a_reused_port_and_a_second_exporter_pair_one_to_one():
    flows = distinct(read(asks(), asks(), answers(), answers(), asks(at=30), answers(at=30)))
    assert flows["SrcPkts"].tolist() == flows["DstPkts"].tolist() == [1, 1, 1]


def test_the_last_ack_after_a_fin_joins_its_connection():
    lines = asks("...AP.SF", 5, 500), answers("...AP.SF", 4, 900), asks("...A....", size=52, at=1)
    flow = distinct(read(*lines))
    assert (len(flow), flow["SrcPkts"], flow["DstPkts"], flow["Dur"], flow.state) == (1, 6, 4, 1, State.FIN)


@pytest.mark.parametrize(("echo", "reply", "unreachable"), [("2048", "0", "781"), ("8.0", "0.0", "3.13")])
def test_icmp_has_its_type_and_code_for_a_port(echo, reply, unreachable):
    back = f"1e9,0,{SERVER},{CLIENT},0,%s,ICMP,........,1,84,0,0\n"
    lines = back % reply, f"1e9,0,{CLIENT},{SERVER},0,{echo},1,........,1,84,0,0\n", back % unreachable
    flows = distinct(read(*lines))
    assert flows.state.tolist() == [State.ECO, State.ERROR] and flows["Sport"].tolist() == [8, 0x0D03]
    assert flows.src.to_pylist() == [CLIENT, SERVER] and flows["DstPkts"].tolist() == [1, 0]


def test_two_way_records_are_taken_as_they_are():
    flows = read(asks(back="1,40"), asks(back="1,60", at=1), asks("...AP.SF", 5, 500, back="4,900"))
    assert flows.state.tolist() == [State.RST, State.ACC, State.FIN] and flows.distinct() is None
    assert flows["DstBytes"].tolist() == [54, 74, 956]


def test_two_way_records_that_begin_at_the_wrong_end_are_turned():
    guessed = asks(proto="UDP", packets=0, size=0, back="3,1400")
    flows = read(guessed, f"2e9,0,{SERVER},{CLIENT},80,40000,TCP,...AP.SF,4,900,5,500\n")
    assert flows.src.to_pylist() == [SERVER, CLIENT] and flows["Sport"].tolist() == [80, 40000]
    assert flows["SrcPkts"].tolist() == [3, 5] and flows["DstPkts"].tolist() == [0, 4]


def test_the_columns_of_later_releases():
    later = read(
        f"2024-06-28 23:17:41.250,0.500,17,{CLIENT},40000,{SERVER},53,1,60,1\n",
        f"2024-06-28 23:17:41.260,0.000,17,{SERVER},53,{CLIENT},40000,1,90,1\n",
        header=writer.LATER_NAMES + "\n",
    )
    assert (later["StartTime"][0] % 1, later["DstBytes"][0], later.state[0]) == (0.25, 104, State.CON)
    fast = read(
        f"1,2,1700000000250,1700000001750,6,{CLIENT},40000,{SERVER},80,......S.,2,120\n",
        header="cnt,af,firstSeen,lastSeen,proto,srcAddr,srcPort,dstAddr,dstPort,flags,packets,bytes\n",
    )
    assert (fast["StartTime"], fast["Dur"], fast.state) == (1700000000.25, 1.5, State.REQ)


def test_a_record_that_ends_just_before_it_starts_is_kept():
    assert read(asks(seconds="18446744073709552.000"), asks(seconds=4294967.295))["Dur"].tolist() == [0, 0]


def test_a_spreadsheets_day_numbers_are_refused():
    with pytest.raises(InputError, match="day numbers"):
        read(asks().replace("1000000000.0", "43112.6510416667"))


@pytest.mark.parametrize("port", ['"40,123"', "40.123"])
def test_thousands_separators_are_refused(port):
    with pytest.raises(InputError, match="thousands separators"):
        read(*[asks(port=port)] * 3)


def sampled_crowd(rate=1000, size=6000):
    """Generated: a minute of a busy web server, in which one direction of each connection was sampled."""
    rng, lines = np.random.default_rng(1), []
    for at in np.linspace(0, 60, size):
        client, port = f"10.45.{rng.integers(4)}.{rng.integers(1, 250)}", rng.integers(32768, 61000)
        up, down = f"{client},{SERVER},{port},443", f"{SERVER},{client},443,{port}"
        kinds = [
            (up, "TCP,......S.", 60),
            (down, "TCP,...A..S.", 60),
            *[(up, "TCP,...A....", 52), (down, "TCP,...AP...", 1400), (down, "UDP,........", 1250)] * 2,
            (up, "UDP,........", 80),
        ]
        (ends, kind, length), packets = kinds[rng.integers(len(kinds))], rate * rng.geometric(0.7)
        lines.append(f"{1e9 + at},0,{ends},{kind},{packets},{packets * length},0,0\n")
    return lines


def test_a_sampled_crowd_is_silent_and_a_sampled_flood_is_not(tmp_path):
    syns = "TCP,......S.,1000,40000,0,0"
    flood = [
        f"{1e9 + 60 + n / 50},0,172.16.{n // 250}.{n % 250},192.0.2.9,{2000 + n},80,{syns}\n"
        for n in range(500)
    ]
    (tmp_path / "flows").write_text(HEADER + "".join(sampled_crowd() + flood))
    alerts = list(map(json.loads, run("fl5g-agent", "detect", tmp_path / "flows").stdout.splitlines()))
    assert {(one["dest_ip"], one["alert"]["signature"]) for one in alerts} == {
        ("192.0.2.9", "FL5G SYN flood")
    }


def test_counts_that_are_all_alike_are_not_taken_as_sampled():
    assert not read(*(asks(packets=100, port=port) for port in range(2000, 2005)))["DstPkts"].any()


def test_a_bad_row_is_named_and_trailers_and_further_headers_are_not():
    trailer = "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n2,100,2,0,0,50\n"
    parsed = batches(HEADER + asks() + asks(size=-5) + trailer + HEADER + answers() + trailer)
    assert [line for batch in parsed for line in batch.errors] == [3]
    assert Flows.concat([batch.flows for batch in parsed]).cause.tolist() == [Cause.START, Cause.PAIRED]


def test_halves_pair_across_batches_in_bounded_memory():
    lines = []
    for start in range(2000, 5000, 100):
        ports = range(start, start + 100)
        lines += [*(asks(port=port) for port in ports), *(answers(port=port) for port in ports)]
    pairer, released = Pairer(window=128), []
    for start in range(0, len(lines), 30):
        (parsed,) = TextReader().feed((HEADER + "".join(lines[start : start + 30])).encode())
        released += pairer.add(parsed)
        assert start - 30 * len(released) < 256
    flows = Flows.concat([batch.flows for batch in released + pairer.finish()])
    assert same(flows, read(*lines)) and distinct(flows)["DstPkts"].tolist() == [1] * 3000


def test_a_silent_pipe_does_not_hold_its_records(monkeypatch):
    monkeypatch.setattr(one_way, "PIPE_WAIT_SECONDS", 0)
    reading, writing = os.pipe()
    os.write(writing, (HEADER + asks() + answers()).encode())
    with os.fdopen(reading, "rb") as pipe:
        parsed = read_file(pipe, "pipe")
        assert next(parsed).flows["DstPkts"].tolist() == [1, 1]
        threading.Timer(0, os.close, [writing]).start()
        assert not list(parsed)


def test_tables_frames_and_messages_are_paired_alike(tmp_path):
    text = HEADER + asks() + asks(port=5) + answers()
    flows, table = read(text, header=""), csv.read_csv(io.BytesIO(text.encode()))
    parquet.write_table(table, tmp_path / "p")
    feather.write_feather(table, tmp_path / "f")
    for source in tmp_path / "p", tmp_path / "f", InMemory.of_frame("frame", table.to_pandas()):
        assert same(load_flows([source]), flows)
    for message in text.encode(), wire.to_ipc(flows.to_arrow()).to_pybytes():
        assert same(Flows.concat([parsed.flows for parsed in wire.decode_body(message)]), flows)


@pytest.mark.needs("nfdump")
def test_the_real_sample_in_each_form(data, tmp_path):
    binary = tmp_path / "binary"
    binary.write_bytes(gzip.decompress((data / SAMPLE).read_bytes()))
    for name, options in ("csv", ()), ("two-way", ("-B",)):
        printed = subprocess.check_output(["nfdump", "-r", binary, "-o", "csv", *options])
        (tmp_path / name).write_bytes(printed)
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.write(binary, "nfcapd.201801121535")
    for path in data / SAMPLE, binary, tmp_path / "zip", tmp_path / "csv", tmp_path / "two-way":
        flows = load_flows([path])
        once = distinct(flows)
        assert len(flows) == 4593 or path.name == "two-way"
        assert (once["SrcPkts"] + once["DstPkts"]).sum() == 4652  # as in nfdump's summary
        assert (once["SrcBytes"] + once["DstBytes"]).sum() == 241025 + 14 * 4652
        assert np.count_nonzero((once["Dport"] == 902) & (once.state == State.RST)) == 2184  # as by `-B`
    assert load_flows([binary])["StartTime"][0] == 1515771450.942
    result = run("fl5g-agent", "detect", data / SAMPLE)
    assert "4593 flows classified, 0 rejected, 1 incidents" in result.stderr
    assert '"dest_ip":"147.32.82.62","dest_port":902' in result.stdout and "SYN flood" in result.stdout

    binary.write_bytes(binary.read_bytes()[:100_000])
    with pytest.raises(InputError, match="nfdump cannot read all of it"):
        load_flows([binary])


def test_a_binary_file_without_nfdump(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"\x0c\xa5\2\0" + bytes(100))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="nfdump is not installed: apt install nfdump"):
        list(read_flows(tmp_path / "file"))


@pytest.mark.needs("nfdump", "nfpcapd")
def test_nfpcapd_and_the_writers_agree_with_the_meter(data, tmp_path):
    capture = data / "recorded/attack/pcaphunt-ps-tcp-syn.pcapng.gz"
    metered = load_flows([capture])
    writer.from_capture(capture, tmp_path / "real")
    for name, write in writer.WRITERS.items():
        write(metered, tmp_path / name)
    for name in "real", *writer.WRITERS:
        flows = distinct(load_flows([tmp_path / name]))
        for column in "SrcPkts", "DstPkts":
            assert flows[column].sum() == metered[column].sum()
