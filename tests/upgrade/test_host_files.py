"""What release 67c94d0 was the first to store opens, with its contents; see write_host_fixture.py."""

import json

import numpy as np
import pytest

from fl5g_agent.response.blocks import Blocks
from fl5g_agent.store import window_samples
from fl5g_agent.store.buffer import BUFFER
from fl5g_agent.store.history import HISTORY
from fl5g_agent.store.labels import LABELS
from fl5g_agent.store.windows import labelled_windows
from fl5g_coordinator.training.history import read_history
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_shared.model.model import Model
from tests.processes import agent, run, status
from tests.upgrade.comparing import ask, has_all


@pytest.fixture
def release():
    return "67c94d0"


def assert_answers_as_it_did(host, reports):
    said = reports["windows"]
    assert [(own.name, own.kind) for own in host.classes] == [("Scraper", "abuse")]
    np.testing.assert_allclose(host.probabilities(np.float32(said["x"])), said["probabilities"], atol=1e-4)


@pytest.mark.parametrize(("name", "program"), [("north", "fl5g-agent"), ("hub", "fl5g-coordinator")])
def test_the_commands_say_what_that_release_said(old, reports, name, program):
    del reports["north"]["model list"]["models"][0]["made"]  # when the default model was installed
    for what, said in reports[name].items():
        assert has_all(ask(old / name, f"{what} --json", program), said), what


def test_windows_keep_their_inputs_and_labels(old, reports):
    said = reports["windows"]
    for name, database in {"buffer": BUFFER, "history": HISTORY, "labels": LABELS}.items():
        with database.reading(old / "north") as db:
            found = [x for _, some in window_samples.read(db) for x in some["x"].tolist()]
        assert found and sorted(found) == sorted(said[name]), name
    x, y = labelled_windows(old / "north", ModelStore(old / "hub").checkpoint().classes)
    assert (x.tolist(), y.tolist()) == (said["x"], said["y"])


def test_the_model_file_still_finds_the_class_that_it_was_taught(old, reports):
    model = old / "north/models/current.onnx"
    assert_answers_as_it_did(Model.load(model).host.parameters, reports)
    alerts = run("fl5g-agent", "detect", old / "faint.csv", "--model", model).stdout.splitlines()
    assert {json.loads(line)["alert"]["metadata"]["class"][0] for line in alerts} == {"Scraper"}


def test_a_rule_for_one_signature_still_silences_it_and_goes_with_its_label(old, reports):
    detect = "fl5g-agent", "detect", old / "ssh-sweep.csv"
    assert run(*detect).stdout and not run(*detect, "--allow", old / "north/allow.toml").stdout
    assert ask(old / "north", "label withdraw 3 --json")["allow_rule_removed"]
    assert has_all(ask(old / "north", "allow list --json"), reports["north"]["allow list"][1:])


def test_a_block_keeps_its_incident_and_its_end(old, reports):
    blocks, flood = Blocks.read(old / "north/blocks.json"), reports["north"]["incidents list"][0]
    assert [block.incident for block in blocks.blocks] == [flood["id"]]
    assert blocks.blocklist(now=0) == (old / "north/blocklist.txt").read_bytes() != b""


def test_an_agent_starts_on_them(old):
    (old / "north/federation/kit.json").unlink()  # no coordinator runs here
    with agent(old / "north", "--config", old / "north.toml"):
        now = status(old / "north")
    assert now["model_version"] == 2 and now["incidents"]["allow_rules"] == 2
    assert not any(now[part]["error"] for part in ("buffer", "history", "model", "allow"))
    assert not list(old.rglob("*damaged*"))


def test_the_checkpoint_and_the_backup_hold_the_host_model_and_the_history(old, reports):
    run("fl5g-coordinator", "restore", old / "backup.tar.gz", "--state-dir", old / "restored")
    written = json.loads((old / "hub/ledger.json").read_text())
    assert written.pop("format") == 1
    for home in old / "hub", old / "restored":
        assert_answers_as_it_did(ModelStore(home).global_model().host, reports)
        assert has_all(ask(home, "class list --json", "fl5g-coordinator"), reports["hub"]["class list"])
        assert has_all(json.loads(read_history(home).encode()), written)
