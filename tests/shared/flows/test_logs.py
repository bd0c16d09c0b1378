"""Zeek's conn.log and Suricata's EVE, in each form that they come in."""

import gzip
import json
import zipfile
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from fl5g_shared import wire
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import TUNNEL, Flows
from fl5g_shared.flows.memory import InMemory
from fl5g_shared.flows.reader import load_flows, read_flows
from fl5g_shared.flows.schema import CLASSES, Handshake, Missing, Proto, State
from fl5g_shared.flows.text_stream import TextStream
from tests.writers import eve, zeek

START = 1_700_000_000.25
CONN = {
    **{"ts": START, "uid": "C1", "id.orig_h": "10.0.0.1", "id.orig_p": 40000, "id.resp_h": "10.0.0.2"},
    **{"id.resp_p": 80, "proto": "tcp", "duration": 1.5, "conn_state": "SF", "history": "ShADadFf"},
    **{"orig_pkts": 5, "orig_ip_bytes": 400, "resp_pkts": 4, "resp_ip_bytes": 1000},
}
FLOW = {
    **{"timestamp": "2023-11-15T01:00:00.000000+0200", "event_type": "flow", "proto": "TCP"},
    **{"src_ip": "10.0.0.1", "src_port": 40000, "dest_ip": "10.0.0.2", "dest_port": 80},
    "flow": {
        **{"pkts_toserver": 5, "pkts_toclient": 4, "bytes_toserver": 470, "bytes_toclient": 1056},
        **{"start": "2023-11-15T00:13:20.250000+0200", "end": "2023-11-15T00:13:21.750000+0200"},
    },
    "tcp": {"tcp_flags_ts": "1b", "tcp_flags_tc": "1b"},
}
ALERT = FLOW | {"event_type": "alert", "flow": {"pkts_toserver": 1}, "alert": {"category": "Misc"}}
STATS = {"event_type": "stats", "stats": {f"counter_{n}": n for n in range(700)}}
EXPECTED = ("10.0.0.1", 40000, "10.0.0.2", 80, START, 1.5, 5, 4, 470, 1056, State.FIN, Handshake.COMPLETE)
ONE_WAY = {"resp_pkts": 0, "resp_ip_bytes": 0}


def rows(flows):
    numbers = [
        flows[name] for name in ("Dport", "StartTime", "Dur", "SrcPkts", "DstPkts", "SrcBytes", "DstBytes")
    ]
    columns = (
        flows.src.to_pylist(),
        flows["Sport"],
        flows.dst.to_pylist(),
        *numbers,
        flows.state,
        flows.handshake,
    )
    return list(zip(*columns, strict=True))


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tsv(*records):
    head = "#separator \\x09\n#unset_field\t-\n#fields\t" + "\t".join(records[0]) + "\n#types\ttime\n"
    body = ["\t".join("-" if value is None else str(value) for value in one.values()) for one in records]
    return head + "\n".join([*body, "#close\t2023-11-15\n"])


def without(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "log").write_bytes(text.encode() if isinstance(text, str) else text)
        batches = list(read_flows(tmp_path / "log"))
        errors = {line: why.cause for parsed in batches for line, why in parsed.errors.items()}
        return Flows.concat([parsed.flows for parsed in batches]), errors

    return read


NESTED = {key: value for key, value in CONN.items() if "." not in key} | {
    "id": {key[3:]: value for key, value in CONN.items() if "." in key}
}
UNDERSCORED = {key.replace(".", "_"): value for key, value in CONN.items()}
DNS = {key: CONN[key] for key in list(CONN)[:7]} | {"query": "example.org"}
FORMS = {
    "tsv": tsv(CONN, CONN),
    "tsv with other columns after": tsv(CONN) + tsv({"vlan": None} | dict(reversed(CONN.items()))),
    "tsv under a title": "Monday's log\n" + tsv(CONN, CONN),
    "tsv without histories": tsv(*[without(CONN, "history")] * 2),
    "zeek-cut -m": "".join(tsv(CONN, CONN).replace("#fields\t", "").splitlines(True)[n] for n in (2, 4, 5)),
    "tsv with dates": tsv(*[CONN | {"ts": "2023-11-14T22:13:20.25+0000"}] * 2),
    "IoT-23": tsv(*[CONN | {"tunnel_parents   label   detailed-label": "-   Benign   -"}] * 2),
    "json": lines(CONN, CONN),
    "json in ISO 8601": lines(*[CONN | {"ts": "2023-11-14T22:13:20.250000Z"}] * 2),
    "json in milliseconds": lines(*[CONN | {"ts": int(START * 1000)}] * 2),
    "json with both times": lines(CONN, CONN | {"ts": "2023-11-14T22:13:20.250000Z"}),
    "json nested": lines(NESTED, NESTED),
    "json with underscores": lines(UNDERSCORED, UNDERSCORED),
    "json with quoted numbers": lines(CONN, CONN | {"orig_pkts": "5", "id.resp_p": "80"}),
    "json of merged logs": lines(*[DNS | {"_path": "dns"}] * 20, NESTED | {"_path": "conn"}, UNDERSCORED),
    "eve": lines(STATS, ALERT, FLOW, ALERT, FLOW),
    "eve with a key twice": lines(FLOW, FLOW).replace('"proto"', '"proto": "TCP", "proto"'),
    "eve with a long alert": lines(FLOW, ALERT | {"payload": "A" * 500_000}, FLOW),
}
SAVED = {
    "as it is": lambda text: text,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "with blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "without a last line end": str.rstrip,
    "gzipped": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_flows(read, form, saved):
    flows, errors = read(SAVED[saved](FORMS[form]))
    assert (rows(flows), errors) == ([EXPECTED] * 2, {})
    assert set(flows.missing) == {Missing.TTL | Missing.WINDOW | Missing.TIMING | Missing.CAUSE}


@pytest.mark.parametrize("form", ["tsv", "json", "eve"])
def test_text_may_come_in_any_pieces_in_a_zip_or_as_a_message(form, tmp_path):
    text, stream = FORMS[form].encode(), TextStream()
    pieces = [parsed for at in range(0, len(text), 7) for parsed in stream.feed(text[at : at + 7])]
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("conn.log", text)
    for batches in pieces, wire.decode_body(text), read_flows(tmp_path / "logs.zip"):
        assert rows(Flows.concat([parsed.flows for parsed in batches])) == [EXPECTED] * 2


@pytest.mark.parametrize("shape", [pd.json_normalize, pd.DataFrame])
@pytest.mark.parametrize("records", [[CONN] * 2, [NESTED] * 2, [ALERT, FLOW, ALERT, FLOW]])
def test_frames_parquet_and_feather(records, shape, tmp_path):
    frame = shape(records)
    parquet.write_table(pa.table(frame), tmp_path / "p")
    feather.write_feather(frame, tmp_path / "f")
    assert rows(load_flows([tmp_path / "p", tmp_path / "f"])) == [EXPECTED] * 4
    (parsed,) = InMemory.of_frame("frame", shape(records + [STATS] * (FLOW in records))).batches(None)
    assert (rows(parsed.flows), parsed.errors) == ([EXPECTED] * 2, {})


@pytest.mark.parametrize(
    ("history", "word", "state", "handshake"),
    [
        ("S", "S0", State.REQ, Handshake.SYN),
        ("Sr", "REJ", State.RST, Handshake.SYN),
        ("Sh", "S1", State.ACC, Handshake.SYNACK),
        ("ShR", "RSTO", State.RST, Handshake.SYNACK),
        ("ShAR", "RSTO", State.RST, Handshake.COMPLETE),
        ("ShADad", "S1", State.CON, Handshake.COMPLETE),
        ("SAD", "S0", State.CON, Handshake.SYN),
        ("DadA", "OTH", State.CON, Handshake.NONE),
        ("F", "SH", State.FIN, Handshake.NONE),
        (None, "REJ", State.RST, Handshake.SYN),
        (None, None, State.OTHER, Handshake.UNTOLD),
    ],
)
def test_zeek_history(read, history, word, state, handshake):
    flows, _ = read(tsv(CONN | {"history": history, "conn_state": word}))
    assert rows(flows)[0][-2:] == (state, handshake)
    assert bool(flows.missing[0] & Missing.STATE) == (state == State.OTHER)


@pytest.mark.parametrize(
    ("sent", "returned", "state", "handshake"),
    [
        ("02", "00", State.REQ, Handshake.SYN),
        ("c2", "14", State.RST, Handshake.SYN),
        ("02", "12", State.ACC, Handshake.SYNACK),
        ("06", "12", State.RST, Handshake.SYNACK),
        ("16", "12", State.RST, Handshake.COMPLETE),
        ("1a", "1a", State.CON, Handshake.COMPLETE),
        ("18", "10", State.CON, Handshake.NONE),
        ("00", "00", State.OTHER, Handshake.NONE),
    ],
)
def test_suricata_flags(read, sent, returned, state, handshake):
    flows, _ = read(lines(FLOW | {"tcp": {"tcp_flags_ts": sent, "tcp_flags_tc": returned}}))
    assert rows(flows)[0][-2:] == (state, handshake)


def test_icmp(read):
    ping = without(CONN, "duration", "history") | ONE_WAY | {"proto": "icmp", "conn_state": "OTH"}
    six = {"id.orig_h": "fe80::1", "id.resp_h": "fe80::2", "id.orig_p": 128}
    of_zeek, _ = read(lines(*(ping | {"id.orig_p": kind} for kind in (8, 0, 3)), ping | six))
    ping = without(FLOW, "tcp", "src_port", "dest_port") | {"proto": "ICMP"}
    six = {"proto": "IPv6-ICMP", "icmp_type": 128}
    of_suricata, _ = read(lines(*(ping | {"icmp_type": kind} for kind in (8, 0, 3)), ping | six))
    for flows in of_zeek, of_suricata:
        assert list(flows.state) == [State.ECO, State.ECR, State.ERROR, State.ECO]
        assert list(flows.proto) == [Proto.ICMP] * 3 + [Proto.ICMP6]
    assert not of_zeek["Dur"].any()


def test_the_source_is_who_spoke_first_though_zeek_flipped_it(read):
    answer = CONN | {"orig_pkts": 0, "orig_ip_bytes": 0}
    flows, _ = read(
        tsv(
            answer | {"proto": "udp", "history": "^d"},
            answer | {"history": "^h"},
            CONN | {"history": "^hADadFf"},
        )
    )
    turned = ("10.0.0.2", 80, "10.0.0.1", 40000, START, 1.5, 4, 0, 1056, 0)
    assert rows(flows) == [(*turned, State.INT, 0), (*turned, State.ACC, Handshake.SYNACK), EXPECTED]


@pytest.mark.parametrize("good", [1, 400])
def test_bad_json_lines_are_named_and_cost_no_other(read, good):
    bad = {
        lines(FLOW | {"flow": FLOW["flow"] | {"pkts_toserver": "many"}}): "'many' is not a number",
        lines(FLOW | {"flow": FLOW["flow"] | {"bytes_toclient": -1}}): "out of range",
        lines(FLOW | {"flow": without(FLOW["flow"], "end")}): "Dur is blank",
        lines(FLOW | {"src_ip": ["10.0.0.1"]}): "neither text nor a number",
        "null\n": "not a JSON object",
        '{"a":' + "[" * 5000 + "\n": "",
        lines(FLOW)[:100] + "\n": "",
        "{}\n": "it has no flow.start",
        lines(FLOW)[:-2]: "cut short",
    }
    between = lines(FLOW) * good + "\n" + lines(ALERT)
    flows, errors = read("".join(between + line for line in bad))
    assert rows(flows) == [EXPECTED] * good * len(bad)
    assert list(errors) == [(good + 3) * (n + 1) for n in range(len(bad))]
    assert all(part in cause for part, cause in zip(bad.values(), errors.values(), strict=True))


def test_labels_are_found_after_many_other_events(read):
    flows, _ = read(lines(*[ALERT] * 300, FLOW | {"Class": "SYNScan"}))
    assert list(flows.label) == [CLASSES.index("SYNScan")]


def test_a_long_zeek_log_is_read_in_whole_blocks(tmp_path):
    (tmp_path / "log").write_text(tsv(*[CONN] * 20_000))
    assert [len(parsed.flows) for parsed in read_flows(tmp_path / "log")] == [20_000]


def test_bad_zeek_rows_are_named_by_line(read):
    flows, errors = read(
        tsv(CONN, CONN | {"orig_pkts": "x"}) + tsv(CONN | {"resp_ip_bytes": None}, CONN) + "1\tC"
    )
    assert (rows(flows), list(errors)) == ([EXPECTED] * 2, [6, 12, 15])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (tsv(DNS), "only conn.log"),
        (tsv(CONN).replace("#fields", "#"), "before any `#fields`"),
        (lines(DNS), "only conn.log"),
        (lines(DNS | {"_path": "dns"}), "no flow records, only dns"),
        (tsv(without(CONN, "orig_ip_bytes")), "orig_ip_bytes"),
        (lines(ALERT, ALERT, {"event_type": "netflow"}), "only alert, netflow.*`flow` among the types"),
        (json.dumps([FLOW] * 10_000), "one JSON array"),
        (json.dumps([FLOW], indent=2), "one JSON array"),
        (json.dumps(FLOW, indent=2), "jq -c"),
        (lines({"name": "x"}), "neither Zeek's"),
    ],
    ids=range(10),
)
def test_refusals_name_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_an_archive_may_begin_with_many_other_events_but_not_with_padding(read):
    flows, errors = read(gzip.compress((lines(STATS) * 600 + lines(FLOW)).encode(), 1))
    assert (rows(flows), errors) == ([EXPECTED], {})
    for start in lines(FLOW), tsv(CONN):
        with pytest.raises(InputError, match="hardly a flow record"):
            read(gzip.compress((start + (" " * 999 + "\n") * 10_000).encode(), 1))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("horizontal-conn.log", 41),
        ("test9-mixed-zeek-dir-conn.log", 576),
        ("vertical-conn.log", 50),
        ("test6-malicious-suricata.json", 3512),
    ],
)
def test_real_logs(data, name, count):
    batches = list(read_flows(data / f"recorded/flows/slips-{name}.gz"))
    assert sum(len(parsed.flows) for parsed in batches) == count
    assert not any(parsed.errors for parsed in batches)


@pytest.mark.parametrize("write", (zeek.WRITERS | eve.WRITERS).values())
def test_a_recorded_scan_keeps_its_packets_and_bytes(data, write, tmp_path):
    flows = load_flows([data / "flows/attacks/syn-scan.csv"])
    flows = flows.take(flows.proto == Proto.TCP)
    write(flows, tmp_path / "log")
    logged = load_flows([tmp_path / "log"])
    for name in "SrcPkts", "DstPkts", "SrcBytes", "DstBytes":
        assert logged[name].sum() == flows[name].sum()


def test_eve_is_not_said_to_lack_states_because_its_first_flow_does(tmp_path, caplog):
    (tmp_path / "eve.json").write_text(lines(without(FLOW, "tcp")))
    load_flows([tmp_path / "eve.json"])
    assert caplog.messages[0].endswith("handshake times, record causes; some flows lack states")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (without(CONN, "orig_pkts"), "missing: orig_pkts. It seems to be Zeek's conn.log$"),
        (without(FLOW, "dest_ip"), "missing: dest_ip. It seems to be Suricata's EVE$"),
        ({"stime;proto;pkts;bytes": "1;tcp;1;60"}, "Check the separator"),
    ],
)
def test_missing_columns_are_named_as_their_own_tool_names_them(record, cause):
    with pytest.raises(InputError, match=cause):
        load_flows([InMemory.of_frame("table", pd.DataFrame([record]))])


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
@pytest.mark.parametrize("through_pandas", [False, True])
def test_a_saved_table_keeps_its_tunnels(tmp_path, write, through_pandas):
    tunnel = {"TunnelSrc": "192.0.2.1", "TunnelDst": "192.0.2.2", "TEID": 42, "QFI": 9, "Uplink": True}
    tunnels = pa.RecordBatch.from_pylist([tunnel, {}], TUNNEL)
    flows = load_flows([InMemory.of_frame("table", pd.DataFrame([CONN, CONN]))])
    table = pa.table(replace(flows, tunnels=tunnels).to_arrow())
    write(pa.table(table.to_pandas()) if through_pandas else table, tmp_path / "saved")
    assert load_flows([tmp_path / "saved"]).tunnels == tunnels
