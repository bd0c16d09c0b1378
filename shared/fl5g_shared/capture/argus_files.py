"""Argus's own files as the CSV text that ra prints, through pipes alone."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from fl5g_shared.capture import ra
from fl5g_shared.errors import Fl5gError, InputError


@contextmanager
def printed(records: io.BufferedReader, name: str) -> Iterator[BinaryIO]:
    """Give text, to be read to its end. Damage is raised on leaving, after the flows that came before it."""
    try:
        with ExitStack() as running:
            printer = running.enter_context(ra.Printer(records))
            rows = _CountedRows(running.enter_context(printer.output))
            if anything := printer.output.peek(1):
                yield io.BufferedReader(rows)
            printer.done.result()
            if not anything:
                raise InputError("it holds no flow records")
            if rows.flows < printer.flow_records:
                raise InputError(f"it is damaged: ra could read {rows.flows} of {printer.flow_records} flows")
    except Fl5gError as error:
        raise InputError(f"{name}: {error}") from error


class _CountedRows(io.RawIOBase):
    """ra's text, with a count of its flows, because ra skips what it cannot read without a word."""

    def __init__(self, text: io.BufferedReader) -> None:
        self.flows = 0
        self._text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = self._text.read1(len(buffer))
        buffer[: len(text)] = text
        self.flows += text.count(b"\n") - text.count(b",man,") - text.count(b"StartTime")
        return len(text)
