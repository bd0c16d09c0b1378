import json

import pytest

from fl5g_agent import commands
from fl5g_shared.cli import command


@pytest.fixture
def operator(tmp_path, capsys):
    parser = command.parser_for("fl5g-agent", "", commands)

    def run(line, *more, as_json=True):
        args = parser.parse_args([*line.split(), *more, "--state-dir", str(tmp_path), *["--json"] * as_json])
        args.handler(args)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return run
