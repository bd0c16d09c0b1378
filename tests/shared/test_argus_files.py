import gzip
import subprocess
import time

import psutil
import pytest

from fl5g_shared.capture import ra
from fl5g_shared.capture.relay import locate
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.header import RA_FIELDS
from fl5g_shared.flows.reader import load_flows, read_flows
from tests import packets as p
from tests.processes import wait_for
from tests.records import same

FLOOD = ra.RECORDS_PER_RUN + 10_000

pytestmark = pytest.mark.needs("argus", "ra")


def saved(folder, content, name="capture"):
    (folder / name).write_bytes(content)
    return folder / name


def metered(capture, folder):
    """Argus's own file for a capture, made without us."""
    command = [locate("argus"), "-X", "-S", "5", "-r", capture, "-w", folder / "flows.argus"]
    subprocess.run(command, check=True)
    return folder / "flows.argus"


def read_until_fault(path, fault):
    count = 0
    with pytest.raises(InputError, match=fault):
        for reading in read_flows(path):
            count += len(reading.flows)
    return count


def our_programs():
    return [child for child in psutil.Process().children() if child.name() == "ra"]


@pytest.fixture(scope="module")
def flood(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flood")
    return metered(saved(folder, p.pcap(map(p.framed, p.spoofed(FLOOD)), gap=1e-4)), folder)


def test_an_argus_file_gives_the_flows_that_ra_prints(data, tmp_path):
    capture = data / "captures/wikipedia.pcap"
    records = metered(capture, tmp_path)
    text = subprocess.check_output(["ra", "-X", "-n", "-u", "-c", ",", "-r", records, "-s", RA_FIELDS])
    expected = load_flows([saved(tmp_path, text)])
    assert same(load_flows([saved(tmp_path, gzip.compress(records.read_bytes()))]), expected)


def test_a_slow_reader_loses_nothing(flood):
    readings = read_flows(flood)
    first = next(readings)
    time.sleep(0.5)
    flows = Flows.concat([first.flows, *(reading.flows for reading in readings)])
    assert len(flows) == len(flows.src.unique()) == FLOOD


def test_a_reader_that_gives_up_leaves_no_program_behind(flood):
    readings = read_flows(flood)
    next(readings)
    assert our_programs()
    readings.close()
    wait_for(lambda: not our_programs())


def test_a_killed_ra_is_an_error(flood):
    readings = read_flows(flood)
    next(readings)
    our_programs()[0].kill()
    with pytest.raises(InputError, match="ra was killed"):
        list(readings)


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
