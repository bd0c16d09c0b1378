import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import fl5g_shared  # noqa: F401  (sets up Flower, ONNX Runtime and NumPy before any test imports them)

COMPILE = """
from fl5g_agent.detection.engine import Engine, IncidentSettings
Engine(IncidentSettings())
"""

# These start first, so that no worker is left with one while the others have nothing to do.
LONGEST = (
    "tests/test_fresh_install.py",
    "tests/coordinator/test_no_harm.py",
    "tests/lab/test_demo.py",
    "tests/federation/test_life.py",
    "tests/federation/",
    "tests/upgrade/",
    "tests/lab/",
    "tests/coordinator/",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Compile once, before the workers start, so that no test's deadline includes it."""
    if not hasattr(session.config, "workerinput"):
        subprocess.run([sys.executable, "-c", COMPILE], check=True)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in LONGEST])


def missing(reason):
    """CI has everything, so there a skipped test would hide a fault."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    """The folder of real data, which is not part of the repository."""
    folder = Path(os.environ.get("FL5G_DATA") or Path(__file__).parents[2] / "shared/data")
    if not folder.is_dir():
        missing("real data is absent; set FL5G_DATA to its folder")
    return folder


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for program in mark.args:
            if not (shutil.which(program) or shutil.which(program, path="/usr/sbin")):
                missing(f"{program} is not installed")
