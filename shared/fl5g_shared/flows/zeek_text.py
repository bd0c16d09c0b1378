"""Zeek's tab-separated logs: rows between `#` lines, of which `#fields` names the columns."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.cells import RowError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.header import Header, column_names
from fl5g_shared.flows.layouts import zeek
from fl5g_shared.flows.layouts.layout import bare
from fl5g_shared.flows.lines import RowParser
from fl5g_shared.flows.text import (
    MAX_HEADERS_AT_ONCE,
    MAX_LINE_BYTES,
    MAX_TITLE_LINES,
    line_parts,
    most_lines_for,
)

_FIELDS = re.compile(rb"\n#fields([\t,;| ].*)")
_COMMENT = re.compile(rb"\n#.*")


class ZeekReader:
    """Takes blocks of whole lines from one log or several in a row, and gives flows, with errors by line."""

    def __init__(self, extra: Mapping[str, pa.DataType] | None = None) -> None:
        self._extra = dict(extra or {})
        self._fields = b""
        self._parser: RowParser | None = None
        self._lines, self._has_rows = 0, False

    def feed(self, block: bytes) -> Iterator[ParsedBatch]:
        if b"\r" in block or not block.isascii():
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\xef\xbb\xbf", b"")
        start = changes = 0
        for found in _FIELDS.finditer(b"\n" + block) if b"#" in block else ():
            if found[1] != self._fields:
                if (changes := changes + 1) > MAX_HEADERS_AT_ONCE:
                    raise InputError("its header changes too often; give each log in a file of its own")
                yield from self._read(block[start : found.start()])
                start, self._fields = found.start(), found[1]
                self._parser = RowParser(self._header(), self._extra)
        yield from self._read(block[start:])

    def skip_long_line(self) -> Iterator[ParsedBatch]:
        self._lines += 1
        yield ParsedBatch(Flows.of(0), {self._lines: RowError(f"it is longer than {MAX_LINE_BYTES} bytes")})

    def finish(self) -> Iterator[ParsedBatch]:
        if self._parser is None and self._has_rows:
            raise _no_fields()
        return iter(())

    def _header(self) -> Header:
        text = self._fields.decode(errors="replace")
        delimiter = text[0]
        written = text[1:].split(delimiter)
        if not zeek.is_conn_log(set(map(bare, written))):
            raise InputError(f"line {self._lines + 1}: {zeek.OTHER_LOG}")
        return Header(delimiter, *column_names(written, tuple(self._extra)))

    def _read(self, block: bytes) -> Iterator[ParsedBatch]:
        """Lines that are all under the present header."""
        for part in line_parts(block, most_lines_for(self._parser)) if self._parser else [block]:
            rows, dropped = _COMMENT.subn(b"", b"\n" + part) if b"#" in part else (b"", 0)
            rows = rows[1:] if dropped else part
            self._has_rows |= (has_rows := bool(rows.strip()))
            is_title = self._parser is None and self._lines + rows.count(b"\n") < MAX_TITLE_LINES
            if is_title or not has_rows:
                self._lines += part.count(b"\n")
                continue
            if self._parser is None:
                raise _no_fields()
            parsed, count = self._parser.parse(rows)
            if parsed.errors:
                kept = [(n, line) for n, line in enumerate(part.split(b"\n"), 1) if line[:1] != b"#"]
                errors = {
                    self._lines + kept[row][0]: why
                    for row, why in parsed.errors.items()
                    if kept[row][1].strip()
                }
                parsed = replace(parsed, errors=errors)
            self._lines += count + dropped
            yield parsed


def _no_fields() -> InputError:
    return InputError("it has rows before any `#fields` line, which names the columns of Zeek's log")
