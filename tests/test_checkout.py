"""What `make` and the suite do where something that they need is missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.needs("make")
def test_make_refuses_a_python_on_which_the_pinned_versions_do_not_install(tmp_path):
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 0)")
    command = ["make", "setup", f"PYTHON={sys.executable}"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.11, 3.12 or 3.13, not 3.14" in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(("ci", "outcome"), [("true", "1 error"), ("", "1 skipped")])
def test_missing_data_fails_in_ci_and_skips_elsewhere(tmp_path, ci, outcome):
    shutil.copy(REPOSITORY / "tests/conftest.py", tmp_path)
    (tmp_path / "test_one.py").write_text("def test_one(data): assert data")
    env = {**os.environ, "CI": ci, "FL5G_DATA": str(tmp_path / "absent")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert outcome in done.stdout
