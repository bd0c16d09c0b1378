import json

import pytest

from fl5g_shared.errors import FormatError, StateError
from fl5g_shared.federation import packing
from fl5g_shared.formats import Format, Stored

RENAMED_THEN_DOUBLED = Format([lambda old: {"size": old["length"]}, lambda old: {"size": 2 * old["size"]}])


class Note(Stored):
    WHAT = "a note"
    FORMAT = RENAMED_THEN_DOUBLED

    size: int


@pytest.mark.parametrize(("version", "content"), [(1, {"length": 4}), (2, {"size": 4}), (3, {"size": 8})])
def test_an_older_file_is_migrated_step_by_step_and_not_changed_by_reading(tmp_path, version, content):
    text, packed = tmp_path / "text", tmp_path / "packed"
    text.write_text(json.dumps({"format": version, **content}))
    packed.write_bytes(packing.pack(content, version))
    assert Note.read(text) == packing.read(packed, Note, RENAMED_THEN_DOUBLED) == Note(8)
    assert json.loads(text.read_text())["format"] == version
    assert json.loads(Note.read(text).encode()) == {"format": 3, "size": 8}


@pytest.mark.parametrize(
    ("version", "message"), [(4, "newer release"), *((odd, "not a version") for odd in (0, "1", True, None))]
)
def test_any_other_version_is_refused_by_name(tmp_path, version, message):
    (tmp_path / "note").write_text(json.dumps({"format": version, "size": 1}))
    with pytest.raises(FormatError, match=f"note .*{message}"):
        Note.read(tmp_path / "note")


@pytest.mark.parametrize(
    "text", ['{"x":' + "[" * 200_000, "[]", "{}", ""], ids=["nested", "list", "bare", "empty"]
)
def test_what_is_no_such_file_gets_a_plain_error(tmp_path, text):
    (tmp_path / "note").write_text(text)
    with pytest.raises(StateError, match="is not a note"):
        Note.read(tmp_path / "note")
