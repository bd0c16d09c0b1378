import gzip
import json
import subprocess
import time

import psutil
import pytest

from fl5g_shared.capture import argus, ra
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.header import RA_FIELDS
from fl5g_shared.flows.reader import load_flows, read_flows, read_stream
from tests import packets as p
from tests.processes import run, wait_for
from tests.records import same

SCAN = [p.tunnelled(packet) for packet in p.scan(300)]

pytestmark = pytest.mark.needs("argus", "ra")


def saved(folder, content, name="capture"):
    (folder / name).write_bytes(content)
    return folder / name


def metered(capture, folder):
    """Argus's own file for a capture, made without us."""
    command = [argus.locate("argus"), "-X", "-S", "5", "-r", capture, "-w", folder / "flows.argus"]
    subprocess.run(command, check=True)
    return folder / "flows.argus"


def read_until_fault(path, fault):
    count = 0
    with pytest.raises(InputError, match=fault):
        for reading in read_flows(path):
            count += len(reading.flows)
    return count


def our_programs():
    return [child for child in psutil.Process().children() if child.name() in ("argus", "ra")]


def test_a_scan_inside_gtpu_becomes_an_alert_on_the_inner_addresses(tmp_path):
    capture = saved(tmp_path, p.pcap(SCAN), "-w $(a); b.pcap")
    alerts = run("fl5g-agent", "detect", capture).stdout
    opened, *_ = map(json.loads, alerts.splitlines())
    assert (opened["src_ip"], opened["dest_ip"]) == (p.SUBSCRIBER, p.SERVER)
    assert "scan" in opened["alert"]["metadata"]["kind"]
    assert p.STATION not in alerts and p.CORE not in alerts


@pytest.mark.parametrize(
    "content",
    [gzip.compress(p.pcapng(SCAN)), p.pcap(SCAN, order=">", per_second=10**9)],
    ids=["gzipped pcapng", "big-endian nanoseconds"],
)
def test_capture_formats(tmp_path, content):
    flows = load_flows([saved(tmp_path, content)])
    assert flows["Dport"].tolist() == list(range(1, 301))
    assert flows["StartTime"][-1] == pytest.approx(p.EPOCH + 0.299, abs=1e-5)
    assert set(flows["SrcBytes"]) == {54}


def test_untunnelled_traffic_gives_the_flows_of_argus_alone(data, tmp_path):
    capture = data / "captures/wikipedia.pcap"
    records = metered(capture, tmp_path)
    text = subprocess.check_output(["ra", "-X", "-n", "-u", "-c", ",", "-r", records, "-s", RA_FIELDS])
    expected = load_flows([saved(tmp_path, text)])
    assert same(load_flows([capture]), expected)
    assert same(load_flows([saved(tmp_path, gzip.compress(records.read_bytes()))]), expected)


@pytest.mark.parametrize(
    ("name", "source", "packets"),
    [("n3_example", "10.0.255.2", 92), ("gtp1_gn_normal_incl_fragmentation", "10.131.47.185", 72)],
)
def test_real_tunnels(data, name, source, packets):
    flows = load_flows([data / f"captures/{name}.pcap"])
    assert flows.src.to_pylist() == [source]
    assert flows["SrcPkts"] + flows["DstPkts"] == packets


def test_a_slow_reader_loses_nothing(tmp_path):
    count = 130_000  # more than Argus would queue, and than one ra prints
    assert count > 2 * ra.RECORDS_PER_RUN
    readings = read_flows(saved(tmp_path, p.pcap(map(p.framed, p.spoofed(count)), gap=1e-5)))
    first = next(readings)
    time.sleep(2)
    flows = Flows.concat([first.flows, *(reading.flows for reading in readings)])
    assert len(flows) == len(flows.src.unique()) == count


def test_an_argus_that_grows_too_large_is_replaced_without_loss():
    frames = list(map(p.framed, p.spoofed(3000)))
    blocks = (p.pcap(part)[24:] for part in (frames[:1000], frames[1000:]))
    with argus.Meter(blocks, memory_mb=0) as meter, ra.Printer(meter.output) as printer:
        readings = list(read_stream(printer.output, "ra"))
    flows = Flows.concat([reading.flows for reading in readings])
    assert len(flows) == len(flows.src.unique()) == 3000
    assert sum(len(reading.management or ()) for reading in readings) >= 2, "each Argus reports its end"


def test_a_reader_that_gives_up_leaves_no_program_behind(tmp_path):
    readings = read_flows(saved(tmp_path, p.pcap(map(p.framed, p.spoofed(20_000)))))
    next(readings)
    assert our_programs()
    readings.close()
    wait_for(lambda: not our_programs())


def test_a_killed_argus_is_an_error(tmp_path):
    readings = read_flows(saved(tmp_path, p.pcap(map(p.framed, p.spoofed(40_000)))))
    next(readings)
    next(program for program in our_programs() if program.name() == "argus").kill()
    with pytest.raises(InputError, match="argus was killed"):
        list(readings)


@pytest.mark.parametrize(
    ("content", "fault", "flows"),
    [
        (p.pcap(SCAN)[:-5], "capture: .* past packet 299: truncated", 299),
        (gzip.compress(p.pcap(SCAN))[:-5], "capture: the archive is damaged", 300),
        (p.pcap(SCAN)[:10], "capture: the capture is damaged", 0),
        (p.pcap([]), "capture: it holds no flow records", 0),
        (p.pcap(SCAN, link=105), "link type 105 is not supported", 0),
    ],
    ids=["cut short", "gzip cut short", "no header", "no packets", "wireless"],
)
def test_a_fault_is_named_after_the_flows_before_it(tmp_path, content, fault, flows):
    assert read_until_fault(saved(tmp_path, content), fault) == flows


def test_a_damaged_argus_file_is_an_error(tmp_path):
    records = metered(saved(tmp_path, p.pcap(map(p.framed, p.scan(10)))), tmp_path).read_bytes()
    assert read_until_fault(saved(tmp_path, records[:-150]), "cut short") == 9
    assert read_until_fault(saved(tmp_path, records + bytes(64)), "damaged") == 10
    blanked = records[:-220] + bytes(92) + records[-128:]  # the last flow, all but its header
    assert read_until_fault(saved(tmp_path, blanked), "could read 9 of 10") == 9


def test_missing_programs_are_named_with_their_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    opening = bytes.fromhex("83100020 00000000 e5712dcb").ljust(128, b"\0")
    read_until_fault(saved(tmp_path, opening), "apt install argus-client")
