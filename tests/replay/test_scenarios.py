from collections import Counter

import numpy as np

from fl5g_replay.scenarios.ra_csv import write_csv
from fl5g_replay.scenarios.station import background_traffic, station_stream
from fl5g_replay.scenarios.traffic import START
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.header import RA_FIELDS
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import BENIGN
from tests.processes import run


def test_a_written_stream_reads_back_the_same(tmp_path):
    flows, path = station_stream(np.random.default_rng(0), 70_000), tmp_path / "flows.csv"
    with path.open("wb") as file:
        write_csv(flows, file, labels=True)
    header, *lines = path.read_text().splitlines()
    read = load_flows([path])
    assert header.count(",") == len(RA_FIELDS.split(","))
    assert len(set(lines)) == len(read) == 70_000
    assert np.mean(read.label == BENIGN) == 0.5
    assert (read.src, read.dst, read.codes.tolist()) == (flows.src, flows.dst, flows.codes.tolist())
    np.testing.assert_allclose(read.numbers, flows.numbers, rtol=0, atol=1e-6)


def test_the_header_is_that_of_ra(tmp_path, data):
    with (tmp_path / "empty.csv").open("wb") as file:
        write_csv(Flows.of(0), file)
    assert (data / "ra-dialects/reference.csv").read_text().startswith((tmp_path / "empty.csv").read_text())


def test_a_crowd_shares_servers_and_nothing_else():
    ends = {"SrcAddr": ["phone", "phone", "peer"], "DstAddr": ["resolver", "server", "phone"]}
    flows = background_traffic(
        [Flows.of(3, StartTime=[5, 6, 1e6], **ends)], np.random.default_rng(0), 100, 60
    )
    uses = Counter(flows.src.to_pylist() + flows.dst.to_pylist())
    assert [uses.pop(name) for name in ("resolver", "server", "peer")] == [100] * 3
    assert list(uses.values()) == [3] * 100
    assert np.all(np.diff(flows["StartTime"], prepend=START, append=START + 60) >= 0)


def test_the_command_writes_a_scenario_and_overwrites_nothing(tmp_path):
    line = ["fl5g", "generate", "--out", tmp_path / "slow.csv"]
    run(*line, "--scenario", "slowloris")
    assert run(*line, check=False).returncode == 1
    assert len(load_flows([tmp_path / "slow.csv"])) == 800
