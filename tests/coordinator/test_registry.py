"""The registry sees every change at once, and reads no more than it must."""

import os

import pytest

from fl5g_coordinator.enrolment.registry import FOLDER, Enrolment, StationRegistry
from fl5g_shared.errors import Fl5gError


@pytest.fixture
def registry(tmp_path):
    (tmp_path / FOLDER).mkdir()
    return StationRegistry(tmp_path)


def test_a_key_that_is_replaced_at_once_is_never_taken_for_the_old_one(registry, tmp_path):
    reader = StationRegistry(tmp_path)
    for number in range(100, 200):
        registry.add("a", f"key{number}", f"token{number}")
        assert reader.with_key(f"key{number}") == reader.with_token(f"token{number}") == "a"
        assert reader.with_key(f"key{number - 1}") is None
        registry.remove("a")


def test_only_a_new_station_s_file_is_read(registry, tmp_path, monkeypatch):
    for name in "abc":
        registry.add(name, name, name)
    for path in (tmp_path / FOLDER, *tmp_path.glob("*/*")):
        os.utime(path, (1, 1))
    assert registry.stations() is registry.stations()
    paths, read = [], Enrolment.read
    monkeypatch.setattr(Enrolment, "read", lambda path: paths.append(path.name) or read(path))
    registry.add("d", "d", "d")
    assert list(registry.stations()) == list("abcd") and paths == ["d.json"]


def test_a_name_is_taken_in_any_letter_case_even_by_a_damaged_file(registry, tmp_path):
    (tmp_path / FOLDER / "North.json").write_text("{")
    with pytest.raises(Fl5gError, match="North is already enrolled"):
        registry.check_free("north")
