from pathlib import Path

import pytest

from fl5g_agent.settings import AgentSettings
from fl5g_shared.cli import config
from fl5g_shared.errors import ConfigError
from fl5g_shared.rules.allow import read_rules


def load(tmp_path, written, **flags):
    (tmp_path / "agent.toml").write_text(written)
    return config.load(AgentSettings, tmp_path / "agent.toml", flags)


def test_flags_override_the_file(tmp_path):
    written = '\ufeffhost = "mast"\nlisten = "ipc://a"\n[history]\nkeep_flows = "2 D"'
    settings = load(tmp_path, written, listen="ipc://b", host=None, **{"outputs.file.path": Path("/eve")})
    assert (settings.host, settings.listen) == ("mast", "ipc://b")
    assert (settings.history.keep_flows, settings.outputs.file.path) == (2 * 86400, Path("/eve"))


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ("lisen = 1", "lisen"),
        ("[buffer]\nperclass = 1", "perclass.*buffer"),
        ("[buffer]\nper_class = -1", "buffer.per_class"),
        ('[history]\nkeep_flows = "soon"', "'soon' is not a duration"),
        ('metrics = "9465"', "HOST:PORT"),
        ("model = 5", "model"),
        ("host = ", "line 1|end of document"),
        ('[history]\nkeep_flows = "3M"', "minutes or months"),
    ],
)
def test_errors_name_the_key(tmp_path, written, named):
    with pytest.raises(ConfigError, match=named):
        load(tmp_path, written)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (90, 90),
        ("500ms", 0.5),
        ("1.5 Min", 90),
        ("2 hours", 7200),
        ("2H", 7200),
        ("1 day", 86400),
        ("1w", 604_800),
    ],
)
def test_durations_as_users_write_them(written, seconds):
    assert config.Duration.parse(written) == seconds


@pytest.mark.parametrize("written", ["3M", "3 months", "-1s", "h", "", "9" * 400, True])
def test_what_is_no_duration_is_refused(written):
    with pytest.raises(ValueError, match=r"not a duration|months"):
        config.Duration.parse(written)


BAD_FILES = {
    "arrays": (b"a=" + b"[" * 5000, "nested too deeply"),
    "tables": (b"a=" + b"{a=" * 5000, "nested too deeply"),
    "keys": (b"a" + b""" . "b".'c'.d""" * 1000 + b"=1", "nested too deeply"),
    "large": (b"#" * (3 << 20), "limit of 2 MiB"),
    "utf-16": ("a=1".encode("utf-16"), "not UTF-8"),
    "missing": (None, "No such file"),
}


@pytest.mark.parametrize(
    "read", [read_rules, lambda path: config.load(AgentSettings, path)], ids=["rules", "config"]
)
@pytest.mark.parametrize("name", BAD_FILES)
def test_a_file_that_cannot_be_read_is_named(tmp_path, read, name):
    content, cause = BAD_FILES[name]
    if content:
        (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"bad.toml: .*{cause}"):
        read(tmp_path / "bad.toml")
