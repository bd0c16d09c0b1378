"""A station's membership and models, with no coordinator."""

import importlib.util
import io
import json
import os
import time
from contextlib import closing, contextmanager, suppress

import httpx
import numpy as np
import psutil
import pytest
from msgspec import structs

from fl5g_agent import commands, models
from fl5g_agent.federation import client, client_app, supervisor
from fl5g_agent.federation.client_app import LocalState
from fl5g_agent.federation.supernode import SuperNode
from fl5g_agent.federation.supervisor import TrainerSupervisor
from fl5g_agent.federation.trainer import CheckInThread
from fl5g_agent.models import ModelStore
from fl5g_agent.settings import BufferSettings, FederationSettings
from fl5g_agent.store.buffer import TrainingBuffer
from fl5g_coordinator.enrolment import pki
from fl5g_shared.cli import command
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import check_in
from fl5g_shared.federation.kit import Kit
from fl5g_shared.flows.schema import Missing
from fl5g_shared.model.model import DEFAULT_MODEL, TOO_LITTLE, load_live
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.net import free_port
from fl5g_shared.service import children
from fl5g_shared.service.children import fresh_scratch
from fl5g_shared.training.hiding import hide
from tests.fleet import descendant
from tests.learning import generated
from tests.processes import wait_for


@pytest.fixture
def home(tmp_path):
    return tmp_path / "station"


@pytest.fixture
def operator(home, capsys):
    parser = command.parser_for("fl5g-agent", "", commands)

    def do(*words):
        args = parser.parse_args([*map(str, words), "--state-dir", str(home)])
        args.handler(args)
        return capsys.readouterr().out

    return do


@pytest.fixture
def kit(tmp_path):
    authority = pki.without_key(pki.new_authority("f")).decode()
    key = pki.new_station_key()[0]
    Kit("f", "a", f"127.0.0.1:{free_port()}", authority, key, "token").write(tmp_path / "a.kit")
    return tmp_path / "a.kit"


def model(version, federation="f", like=None):
    """Each version has weights of its own, unless it is an earlier one issued again."""
    shipped = ModelParameters.of(load_live(DEFAULT_MODEL))
    scale = np.float32(1 + (version if like is None else like) / 100)
    weights = {name: scale * array for name, array in shipped.weights.items()}
    return shipped.with_weights(weights).issued(federation, version)


def running(home):
    return load_live(home / "models/current.onnx").info.version


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 2}, "newer release"),
        ({"address": "nowhere"}, "not a kit"),
        ({"authority": "x"}, "damaged"),
    ],
)
def test_a_bad_kit_is_refused(operator, kit, home, change, said):
    kit.write_text(json.dumps(json.loads(kit.read_text()) | change))
    with pytest.raises(Fl5gError, match=said):
        operator("join", kit)
    assert not home.exists()


@pytest.mark.parametrize("part", ["key", "authority"])
def test_a_kit_with_a_cut_or_changed_key_is_refused(operator, kit, home, part):
    good = Kit.read(kit)
    text = getattr(good, part)
    place = text.index("\n", len(text) - 170) + 5  # in the secret number, or in the signature
    for damaged in (
        "",
        text[:100],
        text[:-40],
        text[:place] + "AB"[text[place] == "A"] + text[place + 1 :],
        "é",
    ):
        structs.replace(good, **{part: damaged}).write(kit)
        with pytest.raises(Fl5gError, match=r"a\.kit holds a damaged"):
            operator("join", kit)
    assert not home.exists()


def test_a_join_replaces_only_an_earlier_kit_of_the_same_station_and_says_so(operator, kit, home, tmp_path):
    first, own, other = Kit.read(kit), home / "federation/kit.json", tmp_path / "other.kit"
    operator("join", kit)
    for change in {"federation": "g"}, {"name": "b"}:
        structs.replace(first, **change).write(other)
        with pytest.raises(Fl5gError, match=r"already joined federation f .* `fl5g-agent leave` first"):
            operator("join", other)
    with pytest.raises(Fl5gError, match="own copy"):
        operator("join", own)
    assert Kit.read(own) == first and "in place of" not in operator("join", kit)
    structs.replace(first, token="new").write(kit)
    assert "in place of its earlier kit" in operator("join", kit)
    operator("leave")
    operator("join", other)
    assert Kit.read(own).name == "b"
    own.write_text("{")
    assert "in place of a damaged kit" in operator("join", kit)


def test_a_rollback_passes_over_the_model_that_the_fleet_rolled_back(operator, kit, home):
    operator("join", kit)
    station = LocalState(home, DEFAULT_MODEL)
    for one in model(1), model(2), model(3), model(4, like=2):
        station.install(one)
    operator("model", "rollback")
    assert running(home) == 1


def test_a_base_install_says_that_training_needs_the_extra(operator, kit, home, monkeypatch):
    operator("join", kit)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(Fl5gError, match="`train` extra"):
        operator("join", kit)
    with TrainerSupervisor(home, FederationSettings()) as federation:
        assert "`train` extra" in wait_for(lambda: federation.status()["error"])


def test_a_join_is_noticed_and_an_absent_coordinator_is_named(operator, kit, home):
    with TrainerSupervisor(home, FederationSettings(nice=0)) as federation:
        assert federation.status() == {"joined": False, "error": None}
        operator("join", kit)
        assert "cannot reach the coordinator at 127.0.0.1" in wait_for(lambda: federation.status()["error"])
        assert federation.status()["restarts"] == 0
    assert (home / "federation/kit.json").stat().st_mode & 0o077 == 0


def test_the_runtime_api_stays_on_loopback():
    with pytest.raises(ValueError, match="loopback"):
        FederationSettings(runtime_host="0.0.0.0")


def test_models_are_kept_in_bounds_and_can_be_gone_back_to(operator, kit, home, monkeypatch):
    monkeypatch.setattr(models, "KEEP", 3)
    operator("join", kit)
    station = LocalState(home, DEFAULT_MODEL)
    for version in range(1, 6):
        station.install(model(version))
    assert [one["version"] for one in json.loads(operator("model", "list", "--json"))["models"]] == [
        0,
        3,
        4,
        5,
    ]
    operator("model", "rollback")
    station.install(model(6))  # a delivery that was under way
    assert (running(home), station.version(), station.pinned) == (4, 4, True)
    with pytest.raises(Fl5gError, match="not kept here"):
        operator("model", "pin", "1")
    operator("model", "pin", "0")
    assert (running(home), station.version()) == (0, None) and "in use, pinned" in operator("model", "list")
    operator("model", "unpin")
    station.install(model(7))
    assert running(home) == 7


def test_a_damaged_model_never_replaces_the_last_good_one(operator, kit, home):
    operator("join", kit)
    station = LocalState(home, DEFAULT_MODEL)
    station.install(model(1))
    station.install(model(2))
    (home / "models/current.onnx").write_bytes(b"torn")
    assert station.version() == 1
    station.install(model(3))
    assert (load_live(home / "models/previous.onnx").info.version, running(home)) == (1, 3)
    with pytest.raises(Fl5gError, match="not from the federation"):
        station.install(model(4, "other"))
    with pytest.raises(Fl5gError, match="damaged"):
        ModelStore(home).install(b"torn")


@contextmanager
def one_busy_core():
    """What this thread starts shares a core with a busy loop."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    loop = children.spawn(["timeout", "60", "sh", "-c", "while :; do :; done"])
    try:
        yield
    finally:
        children.stop(loop)
        os.sched_setaffinity(0, cores)


def test_a_starved_trainer_is_named_and_left_to_work_but_a_frozen_one_is_restarted(
    operator, kit, home, monkeypatch
):
    monkeypatch.setattr(supervisor, "HEARTBEAT_TIMEOUT", 4)
    operator("join", kit)
    with one_busy_core(), TrainerSupervisor(home, FederationSettings(nice=14)) as federation:
        trainer = wait_for(lambda: descendant(psutil.Process(), "federation.trainer"))
        time.sleep(supervisor.HEARTBEAT_TIMEOUT + 1.5)
        assert federation.status()["restarts"] == 0 and trainer.is_running()
        monkeypatch.setattr("fl5g_shared.service.cpu_usage.WINDOW", 4)
        wait_for(lambda: "starved of CPU" in (federation.status()["error"] or ""))
        trainer.suspend()
        wait_for(lambda: federation.status()["restarts"])
        assert federation.status()["last_failure"] == "the trainer stopped responding"


@pytest.mark.parametrize(
    ("ran", "waited", "hung"), [(9, 291, False), (0, 0, True), (300, 0, True), (50, 250, True)]
)
def test_a_trainer_that_the_coordinator_finds_stalled_is_hung_unless_it_waited_for_a_core(
    operator, kit, home, monkeypatch, ran, waited, hung
):
    reports = []

    def contact(_, report):
        reports.append(report)
        return client.Contact(check_in.CheckInReply(report.release, 0, stalled=True), 0, 0)

    monkeypatch.setattr(client, "contact", contact)
    operator("join", kit)
    check_ins = CheckInThread(Kit.read(kit), LocalState(home, DEFAULT_MODEL), io.BytesIO())
    check_ins._check_in(check_ins._report())
    assert not check_ins.status.stalled
    start = check_ins.cpu.latest
    check_ins.cpu.add(start._replace(time=start.time + 300, ran=ran, waited=waited))
    check_ins._check_in(check_ins._report())
    assert check_ins.status.stalled == hung
    assert ("starved of CPU" in reports[-1].error) == bool(waited)
    check_ins.note_progress()
    check_ins._check_in(check_ins._report())
    assert not check_ins.status.stalled


def test_a_task_that_the_supernode_has_given_up_does_not_end_the_trainer(kit, tmp_path, monkeypatch):
    for name, value in fresh_scratch(tmp_path / "scratch").items():
        monkeypatch.setenv(name, value)

    def sat_out():
        with suppress(httpx.ConnectError):  # it is still starting
            return node.run_task("a token that has lapsed", client_app.app, {}) is None

    with closing(SuperNode(Kit.read(kit), tmp_path / "scratch", FederationSettings())) as node:
        wait_for(sat_out)
        assert node.next_task(starved=False) is None


def test_a_station_trains_only_on_flows_that_its_model_can_judge(operator, kit, home):
    operator("join", kit)
    flows = generated(0, 10)
    with TrainingBuffer(home, BufferSettings()) as buffer:
        for groups in 0, Missing.TTL, TOO_LITTLE:
            buffer.add(hide(flows, groups, False), f"without {groups}")
    station, earlier = LocalState(home, DEFAULT_MODEL), model(1)
    assert sum(len(part.y) for part in station.examples()) == 2 * len(flows)
    station.install(structs.replace(earlier, info=structs.replace(earlier.info, takes_partial=False)))
    assert sum(len(part.y) for part in station.examples()) == len(flows)
