import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from fl5g_agent.settings import BufferSettings
from fl5g_agent.store import labelling, samples
from fl5g_agent.store.buffer import BUFFER, TrainingBuffer, read_buffer, summary
from fl5g_shared.errors import StateError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from tests.agent.store.traffic import counts, fill, flows
from tests.processes import wait_for
from tests.records import same


def test_labelled_flows_come_back_as_they_went_in(tmp_path):
    labelled = flows(5, "SYNScan", sTtl=[1, np.nan, 3, 4, 5], Proto=[0, 1, 2, 3, 4], StartTime=1.7e9 + 0.25)
    fill(tmp_path, Flows.concat([flows(3), labelled]))
    assert same(read_buffer(tmp_path), labelled)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.db*")} == {0o600}


def test_real_rows_are_all_kept_with_their_corrected_labels(tmp_path, data):
    station, _ = load_flows([data / "5g-nidd/station1.csv"]).corrected()
    fill(tmp_path, station)
    assert same(read_buffer(tmp_path), station.take(np.argsort(station.label, kind="stable")))


def test_reading_an_unused_directory_gives_nothing_and_makes_nothing(tmp_path):
    assert (len(read_buffer(tmp_path)), summary(tmp_path).revision) == (0, 0)
    assert not list(tmp_path.iterdir())


def test_a_flood_pushes_out_neither_a_rare_class_nor_the_variety_of_its_own(tmp_path):
    flood = flows(8000, "UDPFlood", SrcBytes=42)
    rare = Flows.concat([flows(3, "ICMPFlood"), flows(200, "UDPFlood", first=1000)])
    late = Flows.concat([flood, flows(2, "SYNScan"), flows(100, "UDPFlood", first=2000)])
    fill(tmp_path, rare, *[flood] * 100, late, *[flood] * 20, per_class=1000)
    kept = counts(tmp_path)
    assert (kept["ICMPFlood"], kept["SYNScan"]) == (3, 2)
    assert 750 <= kept["UDPFlood"] <= 1000
    assert (read_buffer(tmp_path)["SrcBytes"] >= 1000).sum() == 300


def test_a_long_stream_is_sampled_from_end_to_end(tmp_path):
    fill(tmp_path, *(flows(5000, "Benign", first=n) for n in range(0, 500_000, 5000)), per_class=2000)
    fifths = np.histogram(read_buffer(tmp_path)["SrcBytes"], 5, (0, 500_000))[0]
    assert fifths.min() > 0.12 * fifths.sum()


def test_origins_share_a_class_and_one_can_be_purged(tmp_path):
    fill(tmp_path, flows(100, "Benign"), origin="site", per_class=1000)
    fill(tmp_path, flows(20_000, "Benign", first=100), origin="trial", per_class=1000)
    before = summary(tmp_path)
    assert before.origins == {"site": {"Benign": 100}, "trial": {"Benign": 650}}
    assert labelling.purge(tmp_path, "trial") == (650, 0)
    assert same(read_buffer(tmp_path), flows(100, "Benign"))
    assert summary(tmp_path).revision != before.revision


def test_an_origin_that_is_purged_while_the_agent_runs_fills_again(tmp_path):
    with TrainingBuffer(tmp_path, BufferSettings(1000)) as buffer:
        buffer.add(flows(20_000, "Benign"), "trial")
        wait_for(lambda: buffer.status()["flows"])
        labelling.purge(tmp_path, "trial")
        wait_for(lambda: buffer.add(flows(100, "Benign"), "trial") or buffer.status()["flows"] >= 800)


def test_the_revision_changes_with_labels_only(tmp_path):
    fill(tmp_path, flows(5, "Benign"))
    first = summary(tmp_path).revision
    fill(tmp_path, flows(5))
    assert summary(tmp_path).revision == first != 0
    fill(tmp_path, flows(5, "Benign"))
    assert summary(tmp_path).revision != first


def test_neither_a_trickle_nor_endless_origins_grow_the_file(tmp_path):
    for number in range(30):
        fill(tmp_path, flows(1, "Benign", first=number), per_class=100)
    with TrainingBuffer(tmp_path, BufferSettings(100)) as buffer:
        for number in range(150):
            buffer.add(flows(1, "SYNScan"), f"origin {number}")
    assert counts(tmp_path) == {"Benign": 30, "SYNScan": 75}
    with BUFFER.reading(tmp_path) as db:
        assert len(list(samples.read(db, "origin = 'file'"))) <= samples.MAX_SMALL_CHUNKS


def in_a_process(state_dir, body):
    prelude = (
        "import os, resource, sys; from pathlib import Path; from tests.processes import wait_for\n"
        "from tests.agent.store.traffic import *\n"
        "state = Path(sys.argv[1]); buffer = TrainingBuffer(state, BufferSettings()).__enter__()\n"
    )
    return subprocess.run([sys.executable, "-c", prelude + body, state_dir], capture_output=True, text=True)


def test_flows_reach_the_disk_unprompted_and_outlive_a_kill(tmp_path):
    body = """
buffer.add(flows(7, 'UDPScan'), 'x'); wait_for(lambda: buffer.status()['flows'])
os.kill(os.getpid(), 9)
"""
    assert in_a_process(tmp_path, body).returncode == -9
    assert counts(tmp_path) == {"UDPScan": 7}


def test_a_disk_that_takes_nothing_is_reported_and_rare_flows_wait_for_it(tmp_path):
    body = """
buffer.add(flows(1, 'Benign'), 'x'); wait_for(lambda: buffer.status()['flows'])
resource.setrlimit(resource.RLIMIT_FSIZE, (1, -1))
buffer.add(flows(7, 'UDPScan'), 'x')
print(wait_for(lambda: buffer.status()['error']))
for _ in range(30): buffer.add(flows(5000, 'UDPFlood'), 'x')
assert buffer.status()['shed'] >= 120_000
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
buffer.__exit__()
assert not buffer.status()['error']
"""
    done = in_a_process(tmp_path, body)
    assert done.returncode == 0, done.stderr
    assert "buffer.db: disk I/O error" in done.stdout
    assert counts(tmp_path)["UDPScan"] == 7


@pytest.mark.parametrize("name", ["buffer.db", "labels.db"])
@pytest.mark.parametrize("sound", [0, 4096], ids=["header", "pages"])
def test_a_damaged_file_is_set_aside_whole(tmp_path, name, sound):
    fill(tmp_path, flows(5, "Benign"))
    content = (tmp_path / name).read_bytes()
    content = content[:sound].ljust(len(content), b"?")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StateError, match=f"{name} is damaged"):
        read_buffer(tmp_path)
    buffer = fill(tmp_path, flows(2, "SYNScan"))
    (aside,) = tmp_path.glob(f"{name}.damaged-*[0-9]")
    assert aside.read_bytes() == content
    assert aside.name in buffer.status()["error"]
    assert counts(tmp_path)["SYNScan"] == 2


def test_one_damaged_chunk_does_not_cost_the_others(tmp_path, caplog):
    fill(tmp_path, flows(5, "Benign"), flows(2, "SYNScan"))
    with BUFFER.writing(tmp_path) as db:
        db.execute("UPDATE lots SET packed = zeroblob(100) WHERE kind = 0")
    assert counts(tmp_path) == {"SYNScan": 2}
    assert "checksum" in caplog.text


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "buffer.db")) as db:
        db.execute("PRAGMA user_version = 99")
    content = (tmp_path / "buffer.db").read_bytes()
    assert "upgrade fl5g" in fill(tmp_path, flows(1, "Benign")).status()["error"]
    with pytest.raises(StateError, match="format 99"):
        summary(tmp_path)
    assert (tmp_path / "buffer.db").read_bytes() == content
