"""The `fl5g-agent` command."""

import os

from fl5g_agent import commands
from fl5g_shared import command


def main() -> None:
    command.keep_pandas_out()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle workers would spin, and the matrices here are tiny
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # the others keep 14 MB for each thread
    command.run(command.parser_for("fl5g-agent", "Detect attacks in Argus flow records.", commands))
