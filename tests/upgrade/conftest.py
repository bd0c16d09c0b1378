import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def release():
    return "2400901"


@pytest.fixture
def old(release, tmp_path, monkeypatch):
    """A fresh copy of all that the release stored; see write_fixture.py."""
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.tar.xz"), tmp_path, filter="data")
    monkeypatch.setenv("TZ", "UTC")
    return tmp_path


@pytest.fixture
def reports(old):
    """What that release's commands said of those files."""
    return json.loads((old / "reports.json").read_text())
