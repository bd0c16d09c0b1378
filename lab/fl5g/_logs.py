"""Keeping fl5g's log off stderr, unless the caller has set logging up."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fl5g_shared.cli.command import LOGGERS


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines += record.getMessage().splitlines()


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Python prints a warning only if no handler takes it. The caller's own handlers still get them all."""
    handler = _Warnings()
    for name in LOGGERS:
        logging.getLogger(name).addHandler(handler)
    try:
        yield handler.lines
    finally:
        for name in LOGGERS:
            logging.getLogger(name).removeHandler(handler)
