import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from fl5g_constants import STEP
from fl5g_shared.compiled import cache_folder, compiled

@compiled
def step(number):
    return number + STEP

print(step(1), "cached" if step.stats.cache_hits else "compiled", cache_folder())
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "fl5g_constants.py").write_text("STEP = 1")

    def start(**variables):
        variables = {"HOME": tmp_path / "home", **variables}
        command = [sys.executable, "-B", tmp_path / "program.py"]
        return subprocess.check_output(command, env=variables, text=True).split()

    return start


def test_a_constant_that_is_passed_on_counts_too(start, tmp_path):
    (tmp_path / "fl5g_constants.py").write_text("from fl5g_origin import *")
    for step in 1, 10:
        (tmp_path / "fl5g_origin.py").write_text(f"STEP = {step}")
        assert start(CACHE_DIRECTORY=tmp_path / "service")[:2] == [str(1 + step), "compiled"]


def test_code_is_compiled_again_only_after_a_change_or_damage(start, tmp_path):
    service = {"CACHE_DIRECTORY": tmp_path / "service"}
    assert start(**service) == ["2", "compiled", f"{tmp_path}/service/fl5g"]
    assert start(**service)[:2] == ["2", "cached"]
    (tmp_path / "fl5g_constants.py").write_text("STEP = 5")
    assert start(**service)[:2] == ["6", "compiled"]
    for file in tmp_path.rglob("*.nb?"):
        file.write_bytes(b"")
    assert start(**service)[:2] == ["6", "compiled"]
    assert start(**service)[:2] == ["6", "cached"]
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize("fault", ["open", "open parent", "link", "another's", "file"])
def test_a_folder_that_is_not_private_is_passed_over(tmp_path, monkeypatch, fault):
    from fl5g_shared.compiled import cache_folder

    folder = tmp_path / "cache/fl5g"
    folder.mkdir(0o700, parents=True)
    folder.parent.chmod(0o777 if fault == "open parent" else 0o755)
    if fault == "open":
        folder.chmod(0o1777)
    elif fault == "link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    elif fault == "file":
        folder.rmdir()
        folder.touch(0o600)
    elif fault == "another's":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(folder, 12345, -1)
    monkeypatch.delenv("CACHE_DIRECTORY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache_folder.__wrapped__() == Path(f"/var/tmp/fl5g-cache-{os.geteuid()}").resolve()
