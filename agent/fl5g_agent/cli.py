"""The `fl5g-agent` command."""

from fl5g_agent import commands
from fl5g_shared import command


def main() -> None:
    command.keep_pandas_out()
    command.run(command.parser_for("fl5g-agent", "Detect attacks in Argus flow records.", commands))
