"""Every file that release 2400901 stored opens, with its contents."""

import json

import numpy as np
import pytest
import zmq

from fl5g_agent.settings import AgentSettings
from fl5g_agent.store import incidents, labels, samples
from fl5g_agent.store.buffer import BUFFER
from fl5g_agent.store.history import HISTORY
from fl5g_agent.transport.origins import GapCounter
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.schedule import ScheduleState
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_coordinator.training.history import read_history
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_lab.study.runner import Trial
from fl5g_shared import curve
from fl5g_shared.cli import config
from fl5g_shared.federation.kit import Kit
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import Model
from tests.processes import run
from tests.upgrade.comparing import ask, has_all

STATIONS = ("north", "south")


def records(flows, with_label=False):
    """The flows in a form that can be compared, blanks included."""
    columns = [flows[name] for name in ("StartTime", "Dur", "SrcPkts", "DstPkts", "SrcBytes", "DstBytes")]
    columns += [
        flows[name] for name in ("Sport", "Dport", "sTtl", "dTtl", "SrcWin", "DstWin", "SynAck", "AckDat")
    ]
    columns += [flows.proto, flows.state, flows.cause, flows.label * with_label]
    numbers = map(tuple, np.nan_to_num(np.column_stack(columns), nan=-1).tolist())
    return sorted(zip(numbers, flows.src.to_pylist(), flows.dst.to_pylist(), strict=True))


def stored(database, state_dir):
    with database.reading(state_dir) as db:
        return Flows.concat([sample.flows for _, sample in samples.read(db)])


@pytest.mark.parametrize("station", STATIONS, ids=["stopped", "killed"])
def test_the_commands_say_what_that_release_said(old, reports, station):
    for what in "incidents list", "label list", "allow list", "buffer show":
        said = json.loads(reports[station][f"{what} --json"])
        assert has_all(ask(old / station, f"{what} --json"), said), what
    models = ask(old / station, "model list --json")
    assert [model["version"] for model in models["models"]] == [0, 1, 2]
    assert (models["in_use"], models["pinned"]) == (2, station == "south")
    command = "label range --from 2020-01-01 --address 0.0.0.0/0 --class Benign --dry-run --json"
    assert ask(old / station, command)["verdicts"] == json.loads(reports[station][command])["verdicts"]


def test_stored_flows_are_those_that_were_sent(old):
    sent = load_flows([old / "north.csv"])
    assert records(stored(BUFFER, old / "north"), with_label=True) == records(sent, with_label=True)
    assert records(stored(HISTORY, old / "north")) == records(sent)
    with labels.LABELS.reading(old / "north") as db:
        dismissed = labels.flows_of(db, labels.active(db)[0]).flows
    scan = records(sent.take(sent.label == CLASSES.index("SYNScan")))
    assert records(dismissed) == scan and set(dismissed.label) == {CLASSES.index("Benign")}
    with incidents.INCIDENTS.reading(old / "north") as db:
        evidence = records(incidents.find(db, "b5230a90157f")[1].flows)
    assert evidence and set(evidence) <= set(scan)


def test_a_dismissal_still_silences_its_attack_and_takes_its_rule_with_it(old, reports):
    rules = json.loads(reports["north"]["allow list --json"])
    assert has_all(ask(old / "south", f"allow import {old / 'exported.toml'} --json"), rules)

    def classes(*flags):
        alerts = run("fl5g-agent", "detect", old / "north.csv", *flags).stdout.splitlines()
        return {json.loads(line)["alert"]["metadata"]["class"][0] for line in alerts}

    assert classes() - classes("--allow", old / "north/allow.toml") == {"SYNScan"}
    assert ask(old / "north", "label withdraw 1 --json")["allow_rule_removed"]
    assert has_all(ask(old / "north", "allow list --json"), rules[1:])


def test_models_score_as_they_did(old, reports):
    for model, said in reports["evaluate"].items():
        scores = json.loads(
            run("fl5g", "evaluate", old / "south.csv", "--model", old / model, "--json").stdout
        )
        assert scores["rows"] == said["rows"] == 3000
        assert scores["accuracy"] == pytest.approx(said["accuracy"], abs=0.002), model


def test_keys_and_kits_match_those_of_the_other_end(old):
    client, keys = curve.ClientKey.read(old / "sensor.key"), curve.keys_dir(old / "north")
    assert curve.clients(keys) == {"sensor": zmq.curve_public(client.secret.encode()).decode()}
    assert zmq.curve_public(curve.server_key(keys).secret.encode()).decode() == client.server
    identity, authority = pki.identity(old / "hub"), pki.authority_file(old / "hub").read_bytes()
    for name in STATIONS:
        kit = Kit.read(old / f"{name}.kit")
        assert kit == Kit.read(old / name / "federation/kit.json")
        assert (kit.federation, kit.address) == (identity.federation, identity.address)
        assert kit.authority.encode() == pki.without_key(authority)
        assert StationRegistry(old / "hub").with_token(kit.token) == name


def test_a_senders_next_number_is_remembered(old):
    before = (old / "south/senders").read_bytes()
    with GapCounter(old / "south/senders") as numbering:
        assert len([place for place, due in numbering._senders.values() if due]) == 2
    assert (old / "south/senders").read_bytes().startswith(before)


def test_the_coordinators_models_history_and_schedule(old, reports):
    assert has_all(ask(old / "hub", "model list --json", "fl5g-coordinator"), reports["hub"])
    store = ModelStore(old / "hub")
    checkpoint, delivered = store.checkpoint(), Model.load(old / "north/models/current.onnx")
    for name, array in store.global_model().weights.items():
        np.testing.assert_array_equal(array, delivered.weights[name])
    assert (checkpoint.rounds_into_run, checkpoint.optimiser.strategy) == (2, "fedadam")
    assert checkpoint.optimiser.steps == 2 and checkpoint.optimiser.momentum["output.bias"].any()
    assert set(checkpoint.optimiser.variates) == set(STATIONS)
    for name, opened in (
        ("ledger", read_history(old / "hub")),
        ("schedule", ScheduleState.read(old / "hub/schedule.json")),
    ):
        written = json.loads((old / f"hub/{name}.json").read_text())
        assert written.pop("format") == 1 and has_all(json.loads(opened.encode()), written)


def test_a_backup_restores(old):
    run("fl5g-coordinator", "restore", old / "backup.tar.gz", "--state-dir", old / "restored")
    assert pki.identity(old / "restored") == pki.identity(old / "hub")
    assert read_history(old / "restored") == read_history(old / "hub")
    restored, head = ModelStore(old / "restored").global_model(), ModelStore(old / "hub").global_model()
    assert restored.info.version > head.info.version
    np.testing.assert_array_equal(restored.weights["output.kernel"], head.weights["output.kernel"])


def test_configuration_and_a_studys_trials(old):
    agent = config.load(AgentSettings, old / "north.toml")
    assert (agent.host, agent.history.keep_flows, agent.federation.nice) == ("north", 36500 * 86400, 0)
    learning = config.load(CoordinatorSettings, old / "coordinator.toml").learning
    assert (learning.strategy, learning.quorum, learning.local.steps) == ("fedadam", 2, 100)
    (path,) = (old / "study/trials").iterdir()
    written = json.loads(path.read_text())
    assert has_all(json.loads(Trial.read(path).encode())["rounds"], written["rounds"])
