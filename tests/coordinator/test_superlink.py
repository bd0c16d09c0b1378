"""Runs on a real SuperLink, with no stations."""

import hashlib
from contextlib import closing

import pytest
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient

from fl5g_coordinator.link.superlink import MAX_RUNS, RunConfig, SuperLinkSupervisor
from fl5g_coordinator.settings import LearningSettings
from fl5g_shared.federation.flower import PYPROJECT
from fl5g_shared.service.children import fresh_scratch
from tests.fleet import Fleet
from tests.processes import wait_for


@pytest.fixture
def supervisor(tmp_path, monkeypatch):
    for name, value in fresh_scratch(tmp_path / "scratch").items():
        monkeypatch.setenv(name, value)
    with closing(SuperLinkSupervisor(tmp_path / "scratch")) as supervisor:
        wait_for(lambda: supervisor.poll() or supervisor.link)
        yield supervisor


def finished(supervisor, state_dir):
    supervisor.start_run(RunConfig("deliver", str(state_dir), 10, LearningSettings()))
    server_app = supervisor.run.server_app
    wait_for(lambda: server_app.exit_code is not None)
    supervisor.end_run()
    return server_app


def test_only_our_own_runs_start_and_each_is_ended(supervisor, tmp_path):
    control = ControlHttpClient(supervisor.link.url, verify=supervisor.tls.context)
    project = PYPROJECT.replace(b"fl5g_coordinator.link.server_app", b"other")
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()".encode()
    other = build_fab_from_files({"pyproject.toml": project, "other.py": code})[0]
    fab = Fab(hash_str=hashlib.sha256(other).hexdigest(), content=other)
    foreign = control.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id
    assert finished(supervisor, Fleet(tmp_path).home).exit_code == 0
    assert "run `fl5g-coordinator init`" in finished(supervisor, tmp_path / "empty").exit_message()
    runs = control.ListRuns(control_pb2.ListRunsRequest()).run_dict
    assert [bool(run.finished_at) for number, run in runs.items() if number != foreign] == [True, True]
    assert not (tmp_path / "ran").exists()


def test_a_superlink_is_replaced_before_its_records_pile_up(supervisor):
    worn = supervisor.link
    worn.runs = MAX_RUNS
    wait_for(lambda: supervisor.poll() or supervisor.link not in (None, worn))
    assert worn.process.exit_code is not None and supervisor.link.runs == 0
