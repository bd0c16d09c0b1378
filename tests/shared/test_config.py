from pathlib import Path

import pytest

from fl5g_agent.settings import AgentSettings
from fl5g_shared.errors import ConfigError
from fl5g_shared.process import config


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
    ],
)
def test_errors_name_the_key(tmp_path, written, named):
    with pytest.raises(ConfigError, match=named):
        load(tmp_path, written)
