"""The `fl5g-coordinator` command."""

from fl5g_coordinator import commands
from fl5g_shared.cli import command


def main() -> None:
    command.run(command.parser_for("fl5g-coordinator", "Train one model across stations.", commands))
