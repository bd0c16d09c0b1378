"""Captures as the commands read them."""

import csv
import gzip
import io
import json
import lzma
import os

import pytest

from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows, read_file, read_flows
from fl5g_shared.flows.sources import Sources
from fl5g_shared.meter import recording
from tests import packets as p
from tests.processes import run
from tests.records import row, same, text

SCAN = [p.tunnelled(packet) for packet in p.scan(300)]


def saved(folder, content, name="capture"):
    (folder / name).write_bytes(content)
    return folder / name


def test_a_scan_over_rotated_files_is_one_incident_on_the_inner_addresses(tmp_path):
    paths = [
        saved(tmp_path, p.pcap(SCAN[15 * part : 15 * part + 15], gap=4, start=60 * part), name)
        for part, name in enumerate(["-w $(a); b.pcap2", "cap.pcap9", "cap.pcap10"])
    ]
    alerts = run("fl5g-agent", "detect", *reversed(paths)).stdout
    opened, *_ = map(json.loads, alerts.splitlines())
    assert (opened["src_ip"], opened["dest_ip"]) == (p.SUBSCRIBER, p.SERVER)
    assert "scan" in opened["alert"]["metadata"]["kind"]
    assert "b.pcap2" in alerts
    assert opened["alert"]["metadata"]["top_sources"] == [p.SUBSCRIBER]


def test_a_file_for_each_direction_gives_whole_flows(tmp_path):
    query = p.framed(p.ip(p.SUBSCRIBER, p.SERVER, p.UDP, p.udp(40000, 53, b"query")))
    answer = p.framed(p.ip(p.SERVER, p.SUBSCRIBER, p.UDP, p.udp(53, 40000, b"answer")))
    down = saved(tmp_path, gzip.compress(p.pcap([answer] * 2, gap=2, start=1)), "down")
    up, rows = saved(tmp_path, p.pcapng([query] * 2, gap=2), "up"), saved(tmp_path, text(row()), "rows")
    sources = Sources([down, rows, up])
    found = {name: Flows.concat([one.flows for one in batches]) for name, _, batches in sources}
    assert list(found) == [str(up), str(rows)]
    flows = found[str(up)]
    assert (flows.src.to_pylist(), *flows["SrcPkts"], *flows["DstPkts"]) == ([p.SUBSCRIBER], 2, 2)
    assert sources.bytes_read() == sum(path.stat().st_size for path in (down, rows, up))


@pytest.mark.parametrize(
    "content",
    [gzip.compress(p.pcapng(SCAN)), lzma.compress(p.pcap(SCAN, order=">", per_second=10**9))],
    ids=["pcapng.gz", "pcap.xz"],
)
def test_compressed_captures(tmp_path, content):
    flows = load_flows([saved(tmp_path, content)])
    assert flows["Dport"].tolist() == list(range(1, 301))
    assert flows["StartTime"][-1] == pytest.approx(p.EPOCH + 0.299, abs=1e-5)
    assert set(flows["SrcBytes"]) == {54}


@pytest.mark.parametrize(
    ("name", "source", "packets"),
    [("n3_example", "10.0.255.2", 92), ("gtp1_gn_normal_incl_fragmentation", "10.131.47.185", 72)],
)
def test_real_tunnels(data, name, source, packets):
    flows = load_flows([data / f"captures/{name}.pcap"])
    assert flows.src.to_pylist() == [source]
    assert flows["SrcPkts"] + flows["DstPkts"] == packets


@pytest.mark.parametrize(
    ("content", "fault", "flows"),
    [
        (p.pcap(SCAN)[:-5], "capture: .* past packet 299: it is cut short", 299),
        (gzip.compress(p.pcap(SCAN))[:-5], "capture: the archive is damaged", 300),
        (p.pcap(SCAN)[:10], "capture: .* past packet 0", 0),
        (p.pcap([]), "capture: it holds no flow records", 0),
    ],
    ids=["cut short", "gzip cut short", "no header", "no packets"],
)
@pytest.mark.parametrize("read", [read_flows, lambda path: next(iter(Sources([path]))).batches])
def test_a_fault_is_named_after_the_flows_before_it(tmp_path, read, content, fault, flows):
    found = []
    with pytest.raises(InputError, match=fault):
        found.extend(len(parsed.flows) for parsed in read(saved(tmp_path, content)))
    assert sum(found) == flows


def test_packets_that_cannot_be_parsed_are_reported(tmp_path, caplog):
    with pytest.raises(InputError, match="no flow records"):
        load_flows([saved(tmp_path, p.pcap(SCAN, link=105))])
    assert "300 of 300 packets could not be parsed" in caplog.text
    assert "link type 105" in caplog.text


def test_a_silent_pipe_gives_its_flows_before_it_ends(monkeypatch):
    clock = iter(range(p.EPOCH, p.EPOCH + 100, 3))
    monkeypatch.setattr(recording, "time", type("Clock", (), {"time": lambda: next(clock)}))
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as stream, os.fdopen(writing, "wb", buffering=0) as pipe:
        pipe.write(p.pcap(SCAN[:30]))
        assert len(next(read_file(stream, "pipe")).flows) == 30


def test_fl5g_flows_writes_what_was_measured_and_no_more(tmp_path):
    frames = [p.framed(p.ip(p.STATION, p.CORE, p.UDP, p.udp(9000, 9000, p.gtp(one)))) for one in p.scan(30)]
    capture, out = saved(tmp_path, p.pcap(frames)), tmp_path / "flows.csv"
    run("fl5g", "flows", capture, "--gtpu-port", "9000", "--out", out)
    first = next(csv.DictReader(io.StringIO(out.read_text())))
    assert len(first) == 55
    assert (first["SrcAddr"], first["Dport"], first["TotBytes"]) == (p.SUBSCRIBER, "1", "54")
    assert {first[name] for name in ("Seq", "Offset", "dTos", "dDSb", "Loss", "SrcGap", "sVid")} == {""}
    assert [first[name] for name in ("Dir", "sTos", "sDSb", "SrcTCPBase")] == ["->", "0", "cs0", "1"]
    assert same(load_flows([out]), load_flows([saved(tmp_path, p.pcap(SCAN[:30]))]))


def test_fl5g_flows_names_other_protocols_and_icmp_errors(tmp_path):
    packets = [p.ip(p.SERVER, p.CORE, 50, bytes(20)), p.ip(p.SERVER, p.CORE, 1, b"\x0b" + bytes(35))]
    printed = run("fl5g", "flows", saved(tmp_path, p.pcap(map(p.framed, packets))), "--out", "-").stdout
    found = [(one["Proto"], one["State"]) for one in csv.DictReader(io.StringIO(printed))]
    assert found == [("50", "INT"), ("icmp", "TXD")]
