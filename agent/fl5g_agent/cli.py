"""The `fl5g-agent` command."""

from fl5g_agent import commands
from fl5g_shared.process import command, lean


def main() -> None:
    lean.keep_lean()
    command.run(command.parser_for("fl5g-agent", "Detect attacks in Argus flow records.", commands))
