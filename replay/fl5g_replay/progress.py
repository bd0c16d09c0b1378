"""A replay's progress bar, drawn on a terminal only."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total_bytes: int | None) -> Iterator[Callable[[int, float], None]]:
    """Give a function of the flows sent so far, and of the file bytes that were just added to them."""
    if not sys.stderr.isatty():
        yield lambda flows, file_bytes: None
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[flows]:,} flows"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.setStream(sys.stderr)  # which now prints above the bar
        task = bar.add_task("", total=total_bytes, flows=0)
        yield lambda flows, file_bytes: bar.update(task, advance=file_bytes, flows=flows)
