"""What an operator sees of the matches that the host model suppresses."""

import json

import pytest

from fl5g_agent.metrics import metrics_of
from fl5g_shared import wire
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.model.host import HARMLESS, OUTPUTS
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.model.parameters import ModelParameters
from tests.agent.sending import pusher
from tests.processes import agent, run, status, wait_for
from tests.records import row, text

MONITOR = "10.1.1.1"
PROBE = {
    "Proto": "tcp",
    "State": "REQ",
    "SrcPkts": 1,
    "DstPkts": 0,
    "SrcBytes": 74,
    "DstBytes": 0,
    "Dport": 9100,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model that calls every window harmless, and four rounds of a monitor over 90 hosts."""
    folder, shipped = tmp_path_factory.mktemp("suppressed"), ModelParameters.of(Model.load(DEFAULT_MODEL))
    weights = {name: 0 * array for name, array in shipped.host_in_use.weights.items()}
    next(array for array in weights.values() if array.shape == (OUTPUTS,))[HARMLESS] = 10
    (folder / "model.onnx").write_bytes(shipped.with_host(weights=weights).to_onnx())
    probes = (
        row(
            **PROBE,
            SrcAddr=MONITOR,
            DstAddr=f"10.2.0.{1 + n % 90}",
            Sport=30_000 + n,
            StartTime=1.7e9 + n / 3,
        )
        for n in range(360)
    )
    (folder / "monitor.csv").write_bytes(text(*probes))
    return folder / "model.onnx", folder / "monitor.csv"


def test_detect_counts_them_and_alerts_with_rules_only(files):
    model, monitor = files
    quiet, loud = (
        run("fl5g-agent", "detect", monitor, "--model", model, *more) for more in ([], ["--rules-only"])
    )
    assert not quiet.stdout and "suppressed by the host model" in quiet.stderr
    assert "TCP host sweep" in loud.stdout and "suppressed" not in loud.stderr


def test_the_agent_lists_them_and_keeps_addresses_out_of_its_status(tmp_path, files):
    model, monitor = files
    with agent(tmp_path, "--metrics", "", "--model", model):
        with pusher(tmp_path) as push:
            push.send_multipart(wire.encode(load_flows([monitor]), wire.Metadata("sensor", "run", 0)))
        count = wait_for(lambda: status(tmp_path)["incidents"]["suppressed"])
        listed = json.loads(
            run("fl5g-agent", "incidents", "suppressed", "--state-dir", tmp_path, "--json").stdout
        )
        now = status(tmp_path)
    assert {each["source"] for each in listed} == {MONITOR}
    assert sum(each["matches"] for each in listed) == count
    (metric,) = (each for each in metrics_of(now) if each.name == "fl5g_matches_suppressed")
    assert metric.samples[0].value == count and MONITOR not in json.dumps(now)
