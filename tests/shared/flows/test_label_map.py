import math

import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from fl5g_lab.labelled import benign_rows
from fl5g_lab.tasks.evaluate import evaluate
from fl5g_replay.playlist import Playlist, Steady
from fl5g_shared import wire
from fl5g_shared.errors import ConfigError, FormatError
from fl5g_shared.flows.label_map import MAX_NAMED, LabelMap
from fl5g_shared.flows.memory import InMemory
from fl5g_shared.flows.reader import load_flows, read_flows
from fl5g_shared.flows.schema import CLASSES, UNLABELLED
from tests.records import HEADER, row, text


@pytest.fixture
def write(tmp_path):
    def labelled(columns, *labels, proto="tcp"):
        rows = [f"{row(Proto=proto, SynAck=0)},{label}" for label in labels]
        (path := tmp_path / "flows.csv").write_bytes(text(*rows, header=f"{HEADER},{columns}"))
        return path

    return labelled


def own_map(tmp_path, entries=""):
    (path := tmp_path / "map.toml").write_text(f"format = 1\n[labels]\n{entries}")
    return path


def classes(path, label_map=None):
    batches = read_flows(path, labels=LabelMap.load(label_map))
    return [None if code < 0 else CLASSES[code] for one in batches for code in one.flows.label]


@pytest.mark.parametrize(
    ("columns", "label", "proto", "expected"),
    [
        ("Label", "flow=From-Normal-V42-Grill", "tcp", "Benign"),
        ("Label", "flow=To-Normal-V42-UDP-NTP-server", "udp", None),
        ("Label", "flow=Background-UDP-Established", "udp", None),
        ("Label", "flow=From-Botnet-V42-TCP-Attempt", "tcp", None),
        ("Label", " syn scan ", "tcp", "SYNScan"),
        ("Label", "0", "tcp", None),
        ("Label,Label", "Benign,SYNScan", "tcp", None),
        ("Label,Attack Type", "Benign,", "tcp", None),
        ("attack,category,subcategory ", "1,DDoS,TCP", "tcp", "SYNFlood"),
        ("attack,category,subcategory", "1,DDoS,TCP", "arp", None),
        ("attack,category,subcategory", "0,Normal,Normal", "arp", "Benign"),
        ("category,subcategory", "Reconnaissance,Service_Scan", "udp", "UDPScan"),
        ("category,subcategory", "Reconnaissance,Service_Scan", "tcp", None),
        ("label,detailed-label", "benign,-", "tcp", "Benign"),
        ("label,detailedlabel", "Benign,From_benign-To_benign", "tcp", "Benign"),
        ("tunnel_parents   label   detailed-label", "(empty)   Malicious   DDoS", "udp", "UDPFlood"),
        ("tunnel_parents   label   detailed-label", "-   Benign   -", "udp", "Benign"),
    ],
)
def test_shipped_table(write, columns, label, proto, expected):
    assert classes(write(columns, label, proto=proto)) == [expected]


def test_the_users_entries_come_first_and_the_longest_of_them(write, tmp_path):
    entries = (
        '"*botnet*" = "syn flood"\n"*Botnet*Attempt" = { TCP = "SYNScan" }\nnormal = ""\n"a[1]?" = "Benign"'
    )
    labels = "From-Botnet-Spam", "From-Botnet-Attempt", "Normal", "flow=Normal-V42", "a[1]?", "a1b", ""
    expected = ["SYNFlood", "SYNScan", None, "Benign", "Benign", None, None]
    for column in "Label", "Class":
        assert classes(write(column, *labels), own_map(tmp_path, entries)) == expected


def test_labels_stay_with_their_flows_in_every_container(write, tmp_path):
    path = write("Label", "Worm", "Normal", "SYNScan")
    path.write_bytes(path.read_bytes().replace(b",1541,", b",-1,", 1))
    parquet.write_table(table := csv.read_csv(path), tmp_path / "flows.parquet")
    for source in path, tmp_path / "flows.parquet", InMemory("table", pa.table(table)):
        assert classes(source) == ["Benign", "SYNScan"]


def test_unknown_labels_are_named_commonest_first(write, caplog):
    rare = [f"rare {number}" for number in range(2000)]
    result = evaluate([write("Label", "Normal", *rare, *["Worm\x1b"] * 3, "", "Spam", "Spam")])
    assert (result["rows"], result["unknown_labels"]) == (1, 2005)
    assert list(result["commonest_unknown_labels"].items())[:2] == [(r"Worm\x1b", 3), ("Spam", 2)]
    assert len(result["commonest_unknown_labels"]) == MAX_NAMED
    assert r"2005 labels are ignored, being none of the classes: Worm\x1b (3), Spam (2), rare" in caplog.text


def test_a_flow_with_an_unknown_label_is_not_taken_as_ordinary(write):
    assert len(benign_rows([write("Label", "Normal", "", "flow=From-Botnet")])) == 2


def test_other_data_sets_labels_reach_an_agent_only_on_request(write, tmp_path):
    def sent(label_map):
        (chunk,) = Playlist([str(path)], Steady(math.inf), 1, label_map=label_map).chunks()
        return chunk.flows.label.tolist()

    path = write("Label", "Normal", "Benign")
    assert sent(None) == [UNLABELLED] * 2
    assert sent(own_map(tmp_path)) == [0, 0]
    (parsed,) = wire.decode_body(path.read_bytes())
    assert parsed.flows.label.tolist() == [UNLABELLED] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[labels]", "format = 1"),
        ("format = 2", "newer release"),
        ('format = 1\nWorm = "Benign"', "under `\\[labels\\]`"),
        ('format = 1\n[labels]\nWorm = "Flood"', "'Worm'.*not one of Benign"),
        ('format = 1\n[labels]\nWorm = { gre = "Benign" }', "protocols"),
    ],
)
def test_a_bad_map_is_refused(tmp_path, content, cause):
    (tmp_path / "map.toml").write_text(content)
    with pytest.raises((ConfigError, FormatError), match=cause):
        LabelMap.load(tmp_path / "map.toml")


@pytest.mark.parametrize("gap", ["\t", "   "])
def test_labels_in_a_zeek_log(tmp_path, gap):
    names = "ts id.orig_h id.orig_p id.resp_h id.resp_p proto duration "
    names += "orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
    cells = "1500000000.5 192.0.2.1 1025 198.51.100.7 53 udp - 1 40 0 0"
    lines = [(f"#fields {names}", "tunnel_parents label detailed-label")]
    lines += [(cells, end) for end in ("- Benign -", "(empty) Malicious DDoS", "- Malicious C&C")]
    log = "".join(start.replace(" ", "\t") + "\t" + end.replace(" ", gap) + "\n" for start, end in lines)
    (tmp_path / "conn.log").write_text(log)
    assert classes(tmp_path / "conn.log") == ["Benign", "UDPFlood", None]


def test_real_labels(data, caplog):
    flows = load_flows([data / "recorded/flows/unsw-escenario3.csv.gz"])
    assert ((flows.label == 0).sum(), (flows.label == UNLABELLED).sum()) == (3283, 117)
    assert "Exploits (70), Reconnaissance (27), DoS (8)" in caplog.text
    load_flows([data / "recorded/flows/botiot-data-exfiltration.csv.gz"])
    assert "Theft/Data_Exfiltration (118)" in caplog.text
