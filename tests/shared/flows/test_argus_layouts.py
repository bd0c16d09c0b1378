import gzip
import io
import time

import numpy as np
import pytest

from fl5g_shared import wire
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import COUNTS, Flows
from fl5g_shared.flows.decoding import decode_table
from fl5g_shared.flows.layouts.argus_states import read_state
from fl5g_shared.flows.reader import load_flows, read_stream
from fl5g_shared.flows.schema import CLASSES, Handshake, Missing, Proto, State
from tests.records import HEADER, row, same, text
from tests.writers.argus import UNSW_NAMES, WRITERS

CTU_13 = "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,sTos,dTos,TotPkts,TotBytes,SrcBytes,Label"
UNSW_ROW = (
    "192.0.2.1,1390,198.51.100.7,53,udp,INT,0.25,132,0,31,0,0,0,dns,5e+05,0,2,0,0,0,0,0,66,0,0,0,0,0,"
    "1421927414,1421927414,0.017,0,0,0,0,0,0,,, ,3,7,1,3,1,1,1,,0"
)


def read(content):
    batches = list(read_stream(io.BytesIO(content), "sample"))
    return Flows.concat([one.flows for one in batches]), [line for one in batches for line in one.errors]


def counts(flows):
    return flows.numbers[1:5, 0].tolist()


@pytest.mark.parametrize(
    ("word", "state", "handshake"),
    [
        ("S_", "REQ", "SYN"),
        ("SEC_", "REQ", "SYN"),
        ("S_RA", "RST", "SYN"),
        ("S_SA", "ACC", "SYNACK"),
        ("SR_SA", "RST", "SYNACK"),
        ("SA_", "ACC", "SYNACK"),
        ("SA_S", "ACC", "SYNACK"),
        ("SPA_", "CON", "SYN"),
        ("SA_SA", "CON", "COMPLETE"),
        ("fspa_fspa", "FIN", "COMPLETE"),
        ("A_", "CON", "NONE"),
        ("s", "REQ", "SYN"),
        ("sR", "RST", "SYN"),
        ("sS", "ACC", "SYNACK"),
        ("sSEfF", "FIN", "COMPLETE"),
        ("E", "CON", "NONE"),
        ("RSP", "RSP", "UNTOLD"),
        ("NRS", "OTHER", "UNTOLD"),
    ],
)
def test_states(word, state, handshake):
    assert read_state(word) == (State[state], Handshake[handshake])


@pytest.mark.parametrize("word", ["S", "SPA", "RA"])
def test_one_sides_flags_are_no_state(word, caplog):
    flows, bad = read(text(row(State=word), row()))
    assert not bad and flows.missing.tolist() == [Missing.STATE, 0]
    assert "some flows lack states" in caplog.text


@pytest.mark.parametrize(
    ("totals", "expected", "estimated"),
    [
        ("3,180,180", [3, 0, 180, 0], False),
        ("3,180,0", [0, 3, 0, 180], False),
        ("2,134,70", [1, 1, 70, 64], False),
        ("10,2000,900", [5, 5, 900, 1100], True),
        ("100,106000,2000", [31, 69, 2000, 104000], True),
    ],
)
def test_ctu_13_has_no_packets_by_direction(totals, expected, estimated):
    line = f"2011/08/10 09:46:59.607825,1.5,tcp,192.0.2.1,1025,   ->,198.51.100.7,80,S_RA,0,0,{totals},"
    flows, _ = read(text(line, header=CTU_13))
    assert counts(flows) == expected
    assert bool(flows.missing[0] & Missing.SPLIT) == estimated
    assert (flows.state[0], flows.handshake[0]) == (State.RST, Handshake.SYN)
    assert flows["StartTime"][0] == pytest.approx(
        time.mktime((2011, 8, 10, 9, 46, 59, 0, 0, -1)) + 0.607825, abs=1e-6
    )


def test_ra_defaults_are_exact_wherever_they_are_not_marked(data):
    found, whole = (
        load_flows([data / "ra-dialects" / name])
        for name in ("default-fields.csv", "debian-defaults_man-rows_time-of-day.csv")
    )
    exact = found.missing & Missing.SPLIT == 0
    assert np.array_equal(exact, whole["SrcPkts"] * whole["DstPkts"] == 0)
    assert np.array_equal(found.numbers[1:5, exact], whole.numbers[1:5, exact])
    assert not whole["Dur"][found.missing & Missing.DURATION == 0].any()
    assert np.isnan(found.numbers[len(COUNTS) : 11]).all()


def test_a_tcp_flow_without_a_known_state_lacks_one():
    rows = "tcp,1,60,", "tcp,1,60,XYZ", "tcp,1,60,REQ", "ipv6-icmp,1,60,NRS"
    flows, _ = read(text(*rows, header="Proto,TotPkts,TotBytes,State"))
    assert (flows.missing & Missing.STATE > 0).tolist() == [True, True, False, False]


def test_duration_follows_from_the_last_time():
    header = "StartTime,LastTime,Proto,TotPkts,TotBytes"
    flows, _ = read(text("10:00:00.5,10:00:02.0,udp,2,99", "23:59:59.0,00:00:01.0,udp,2,99", header=header))
    assert flows["Dur"].tolist() == [1.5, 2] and not (flows.missing & Missing.DURATION).any()


def test_what_is_missing_survives_the_wire():
    flows = Flows.of(128, Missing=np.arange(128))
    assert same(decode_table(flows.to_arrow()).flows, flows)
    (parsed,) = wire.decode_body(
        text("udp,2,99", header="Proto,TotPkts,TotBytes,Dir").replace(b"99", b"99,<->")
    )
    assert parsed.flows.missing.tolist() == [127]


@pytest.mark.parametrize("header", ["", "\ufeff", UNSW_NAMES + "\n"])
def test_unsw_has_ip_bytes_and_no_true_windows(header, caplog):
    flows, bad = read(f"{header}{UNSW_ROW}\nbad\n{UNSW_ROW}\n".encode())
    assert (len(flows), bad) == (2, [2 + header.count("\n")])
    assert counts(flows) == [2, 0, 160, 0]
    assert flows["sTtl"][0] == 31 and np.isnan(flows["dTtl"][0])
    assert flows.missing[0] == Missing.WINDOW | Missing.CAUSE
    assert caplog.text.count("read as UNSW-NB15; it lacks TCP windows, record causes") == 1


@pytest.mark.parametrize("line", [UNSW_ROW + ",0", UNSW_ROW.replace("1421927414", "7"), ",".join("1" * 49)])
def test_other_rows_without_a_header_are_not_taken_for_unsw(line):
    with pytest.raises(InputError, match="no header"):
        read(f"{line}\n".encode())


def test_a_bad_first_row_is_no_title():
    flows, bad = read(f"Part 1\n{UNSW_ROW.replace('0.25', 'x')}\n{UNSW_ROW}\n".encode())
    assert (len(flows), bad) == (1, [2])


def test_bot_iot_without_a_header(tmp_path):
    (path := tmp_path / "flows").write_text(
        "7,1528089000.25,e s,tcp,192.0.2.1,1390,198.51.100.7,80,3,368,RST,1528089001.75,9,1.5,0.1,0,,,"
        "0.2,0,0.2,,,,,2,1,308,60,1.3,0.6,0,1,DoS,TCP\n"
    )
    flows = load_flows([path])
    assert counts(flows) == [2, 1, 308, 60] and flows["Dur"][0] == 1.5
    assert CLASSES[flows.label[0]] == "SYNFlood"


@pytest.mark.parametrize(
    ("line", "cause"),
    [("tcp,FIN,0.1,0.02,0.01,0.3,0.2,0", "scaled"), ("113,2,0.1,6,4,258,172,0", "label-encoded")],
)
def test_prepared_copies_of_unsw_are_refused(line, cause):
    with pytest.raises(InputError, match=cause):
        read(text(*[line] * 20, header="proto,state,dur,spkts,dpkts,sbytes,dbytes,attack_cat"))


def test_unsw_training_set():
    header = "id,dur,proto,service,state,spkts,dpkts,sbytes,dbytes,sttl,dttl,swin,dwin,attack_cat,label"
    flows, _ = read(text("1,0.12,tcp,-,FIN,6,4,258,172,252,254,255,255,Normal,0", header=header))
    assert counts(flows) == [6, 4, 342, 228] and np.isnan(flows["SrcWin"][0])


def test_a_misspelt_column_is_said_to_be_lacking(caplog):
    read(text(row(), row()))
    assert not caplog.text
    flows, _ = read(text(row(), header=HEADER.replace("dTtl", "dTlt")))
    assert caplog.messages == ["sample: read as Argus with fewer columns; it lacks TTLs"]
    assert flows.missing[0] == Missing.TTL and np.isnan(flows["sTtl"][0])


def test_the_layout_may_change_in_mid_file():
    short = text("udp,2,99,99,0.5", header="proto,pkts,bytes,sbytes,dur")
    flows, bad = read(b"A title\n" + short + text(row()) + short + b" Totalrecords 3\n")
    assert not bad and flows["SrcBytes"].tolist() == [99, 1541, 99]


def test_a_header_that_is_cut_short_in_mid_file_is_one_bad_line():
    flows, bad = read(text(row(), HEADER.partition(",Offset")[0], row()))
    assert bad == [3] and flows.missing.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("botiot-data-exfiltration.csv.gz", 142),
        ("slips-test11-portscan.binetflow.gz", 66),
        ("slips-test2-malicious.binetflow.gz", 6751),
        ("slips-test3-mixed.binetflow.gz", 89),
        ("unsw-escenario3.csv.gz", 3400),
    ],
)
def test_real_exports(data, name, count):
    flows, bad = read(gzip.decompress((data / "recorded/flows" / name).read_bytes()))
    assert (len(flows), bad) == (count, [])
    assert flows["StartTime"].min() > 1.4e9 and (flows.proto == Proto.TCP).any()


@pytest.mark.parametrize("form", WRITERS)
def test_written_formats_keep_the_totals(data, tmp_path, form):
    flows = load_flows([data / "flows/benign/netflix.csv"])
    WRITERS[form](flows, tmp_path / "flows")
    found = load_flows([tmp_path / "flows"])
    for unit in "Pkts", "Bytes":
        assert sum(found[side + unit].sum() - flows[side + unit].sum() for side in ("Src", "Dst")) == 0


@pytest.mark.parametrize("other", [[], [row(StartTime="31 Mar 2024 12:00")]])
def test_local_times_across_the_start_of_summer_time(monkeypatch, other):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        flows, _ = read(
            text(row(StartTime="2024/03/31 01:59:59"), row(StartTime="2024/03/31 03:00:00"), *other)
        )
    time.tzset()
    assert flows["StartTime"][:2].tolist() == [1711846799, 1711846800]
