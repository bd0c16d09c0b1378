import gzip
import logging

import numpy as np
import pytest

from fl5g_agent import offline as module
from fl5g_agent.offline import batches
from fl5g_shared.errors import InputError
from fl5g_shared.flows import reader
from fl5g_shared.flows.sources import Sources
from tests.records import row, text

ROWS = [row(Sport=port) if port % 100 else "rubbish" for port in range(1, 3001)]


@pytest.fixture(autouse=True, params=[{0}, {0, 1}], ids=["one core", "two cores"])
def small_batches(request, monkeypatch, caplog):
    caplog.set_level(logging.ERROR)
    monkeypatch.setattr(module.os, "sched_getaffinity", lambda _: request.param)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 20_000)


def test_batches_keep_the_order_and_the_counts(tmp_path):
    (tmp_path / "flows.csv").write_bytes(text(*ROWS))
    found = list(batches(*Sources([tmp_path / "flows.csv"]), bool, bool))
    ports = np.concatenate([batch.flows["Sport"] for batch in found])
    assert ports.tolist() == [port for port in range(1, 3001) if port % 100]
    assert sum(batch.rejected for batch in found) == 30


def test_flows_read_before_damage_still_come_through(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(text(*ROWS[:99]))[:-4])
    found = []
    with pytest.raises(InputError, match="cut short"):
        found.extend(len(batch.flows) for batch in batches(*Sources([tmp_path / "cut.gz"]), bool, bool))
    assert found == [99]
