"""The `fl5g-agent` command."""

from fl5g_agent import commands
from fl5g_shared.cli import command
from fl5g_shared.service import runtime


def main() -> None:
    runtime.tune_runtime()
    command.run(command.parser_for("fl5g-agent", "Detect attacks in Argus flow records.", commands))
