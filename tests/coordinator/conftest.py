import pytest

from fl5g_coordinator import commands
from fl5g_shared.cli import command


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def operator(home, capsys):
    parser = command.parser_for("fl5g-coordinator", "", commands)

    def do(*words, state_dir=home):
        args = parser.parse_args([*map(str, words), "--state-dir", str(state_dir)])
        args.handler(args)
        return capsys.readouterr().out

    do("init", "--address", "127.0.0.1:8443")
    return do
