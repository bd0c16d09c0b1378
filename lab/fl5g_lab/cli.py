"""The `fl5g` command."""

from fl5g_lab import commands
from fl5g_shared.process import command


def main() -> None:
    command.run(command.parser_for("fl5g", "Try, train and study the detector.", commands))
