"""Lines of CSV under a known header. A bad line or a stray quote does not affect the other lines."""

import csv as stdlib_csv
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fl5g_shared.flows import cells
from fl5g_shared.flows.batch import COUNTS, UNCORRECTED_LABEL
from fl5g_shared.flows.cells import RowError
from fl5g_shared.flows.decoding import ParsedBatch, decode_columns, decode_typed
from fl5g_shared.flows.header import Header
from fl5g_shared.flows.layouts.layout import OTHER_LABELS, is_time

MAX_RECORD_LINES = 100  # for quoted cells that hold line breaks

_WHOLE = ("SrcPkts", "DstPkts", "SrcBytes", "DstBytes", "SrcWin", "DstWin", "Sport", "Dport")
_NEVER_BLANK = {*COUNTS, "Proto", "State", "Cause", "SynAck", "AckDat"}
_SLOW_BLOCKS = 16  # parsed cell by cell after a failure
_ONE_BLOCK = 1 << 30

# Or a SIGTERM would abort the parse under way, though the agent only notes it and means to finish its flows.
pa.enable_signal_handlers(False)


class RowParser:
    """Parses straight into numbers while that works, and cell by cell for a while after it has failed."""

    def __init__(self, header: Header, extra: Mapping[str, pa.DataType]) -> None:
        self.header = header
        self._extra = extra
        self._slow_blocks_left = 0
        self._last_used = max(place for place, name in enumerate(header.names) if name[:1] != "#")
        self._uncorrected = "Class" not in header.names and UNCORRECTED_LABEL in header.names
        known = header.layout.types
        types = {
            name: kind for name, kind in known.items() if name not in OTHER_LABELS or name in header.names
        }
        types |= {name: extra[name] for name in extra if name not in known or name in OTHER_LABELS}
        if self._uncorrected:
            types = {UNCORRECTED_LABEL if name == "Class" else name: kind for name, kind in types.items()}
        self._types = {name: kind for name, kind in types.items() if name in header.names}
        self._read = csv.ReadOptions(use_threads=False, column_names=header.names, block_size=_ONE_BLOCK)
        self._unquoted = csv.ParseOptions(
            delimiter=header.delimiter, quote_char=False, ignore_empty_lines=False
        )
        self._quoted = csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False)
        self._is_plain = not header.layout.convert and set(OTHER_LABELS).isdisjoint(header.names)
        self._as_numbers = _typed(types if self._is_plain else self._types, header)
        self._with_dates = _typed(
            self._types | {name: pa.string() for name in self._types if is_time(name)}, header
        )
        self._has_dates = False
        self._as_text = csv.ConvertOptions(
            column_types={
                name: pa.string() if _is_number(kind) else kind for name, kind in self._types.items()
            },
            include_columns=list(self._types),
            null_values=header.layout.blanks,
            strings_can_be_null=True,
        )

    def parse(self, block: bytes) -> tuple[ParsedBatch, int]:
        """Return the flows, with errors by line from 0, and the number of lines in the block."""
        if self._slow_blocks_left:
            self._slow_blocks_left -= 1
        else:
            for dates in self._has_dates, not self._has_dates:
                with suppress(pa.ArrowInvalid):
                    return self._parse_typed(block, dates)
            self._slow_blocks_left = _SLOW_BLOCKS
        if not block.isascii():
            block = block.decode(errors="replace").replace("\ufeff", " ").encode()
        return self._parse_cells(block)

    def _parse_typed(self, block: bytes, dates: bool) -> tuple[ParsedBatch, int]:
        quoted = b'"' in block
        options = self._quoted if quoted else self._unquoted, self._with_dates if dates else self._as_numbers
        # open_csv would parse on another thread, and so mostly on another core, with cold caches.
        (batch,) = csv.read_csv(arrow_source(block), self._read, *options).to_batches()
        if quoted and batch.num_rows != count_lines(block):
            raise pa.ArrowInvalid("a stray quote has swallowed lines")
        if self._is_plain and not dates:
            return decode_typed(batch, self._uncorrected, tuple(self._extra)), batch.num_rows
        if dates and not any(_is_clock(batch[name]) for name in self._types if is_time(name)):
            self._has_dates = False
            raise pa.ArrowInvalid("the times are numbers")
        self._has_dates = dates
        return self._decode(batch), batch.num_rows

    def _parse_cells(self, block: bytes) -> tuple[ParsedBatch, int]:
        table, ragged = self._split(block)
        if b'"' in block and len(table) + len(ragged) != count_lines(block):
            block = _without_stray_quotes(
                block, self.header.delimiter
            )  # one has swallowed the lines after it
            table, ragged = self._split(block)
        if any(self._fit_to_header(row.text) for row in ragged.values()):
            lines = block.splitlines()
            for line, row in ragged.items():
                lines[line] = self._fit_to_header(row.text) or lines[line]
            table, ragged = self._split(b"\n".join([*lines, b""]))
        if self.header.delimiter != "," and b"," in block:
            for place, (name, kind) in enumerate(self._types.items()):
                if _is_number(kind):
                    pointed = cells.with_decimal_points(table[name], whole=name in _WHOLE)
                    table = table.set_column(place, name, pointed)
        parsed = self._decode(table)
        count = len(table) + len(ragged)
        line_of = np.delete(np.arange(count), list(ragged))
        errors = {int(line_of[row]): row_error for row, row_error in parsed.errors.items()}
        for line, row in ragged.items():
            errors[line] = RowError(
                f"it has {row.actual_columns} fields and the header has {row.expected_columns}"
            )
        return replace(parsed, errors=dict(sorted(errors.items()))), count

    def _decode(self, table: pa.Table | pa.RecordBatch) -> ParsedBatch:
        columns = dict(zip(table.schema.names, table.columns, strict=True))
        return decode_columns(columns, self.header.layout, self._extra)

    def _split(self, block: bytes) -> tuple[pa.Table, dict[int, csv.InvalidRow]]:
        """The cells of the lines that have the header's width, and the other lines by number."""
        ragged = {}

        def skip_ragged(row: csv.InvalidRow) -> str:
            ragged[row.number - 1] = row
            return "skip"

        options = csv.ParseOptions(
            delimiter=self.header.delimiter, ignore_empty_lines=False, invalid_row_handler=skip_ragged
        )
        return csv.read_csv(arrow_source(block), self._read, options, self._as_text), ragged

    def _fit_to_header(self, line: str) -> bytes | None:
        """The line at the header's width, if only blank fields at its end make the difference."""
        delimiter, names = self.header.delimiter, self.header.names
        width = line.count(delimiter) + 1
        if width > len(names) and line.endswith(delimiter * (width - len(names))):
            return line[: len(names) - width].encode()
        # Between tabs, ra leaves out trailing blanks. A spreadsheet may add nameless columns to the header.
        droppable = width > self._last_used
        if width < len(names) and (
            droppable or (delimiter == "\t" and _NEVER_BLANK.isdisjoint(names[width:]))
        ):
            return (line + delimiter * (len(names) - width)).encode()
        return None


def _typed(types: Mapping[str, pa.DataType], header: Header) -> csv.ConvertOptions:
    return csv.ConvertOptions(
        column_types=types,
        include_columns=list(types),
        include_missing_columns=True,
        null_values=header.layout.blanks,
        true_values=[],  # each call copies these lists several times
        false_values=[],
    )


def _is_clock(column: pa.StringArray) -> bool:
    """Going by its first cell. A decimal comma needs the reading cell by cell."""
    first = column[0].as_py()
    return ":" in first and "," not in first


def count_lines(block: bytes) -> int:
    if b"\r" in block:
        return len(block.splitlines())
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) + (not block.endswith(b"\n"))


def lines_of(block: bytes) -> list[bytes]:
    """With their ends. `readlines` is several times as quick, but knows only one kind of end."""
    return block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block).readlines()


def arrow_source(block: bytes) -> pa.BufferReader:
    """A copy in Arrow's own memory. To let go of Python's, its I/O thread takes the GIL: fatal at exit."""
    copy = pa.allocate_buffer(len(block))
    memoryview(copy).cast("B")[:] = block
    return pa.BufferReader(copy)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def join_records(block: bytes, delimiter: str, width: int) -> tuple[bytes, bytes]:
    """Put each record on one line, with empty lines after it so that the later ones keep their numbers.

    A record that is still open at the end is returned apart.
    """
    if not _splits_a_pair(block):
        return block, b""
    lines, mark = block.splitlines(), delimiter.encode()
    odd = [place for place, line in enumerate(lines) if line.count(b'"') % 2]
    done = 0
    for first, last in zip(odd, [*odd[1:], len(lines)], strict=False):
        if first < done or last - first >= MAX_RECORD_LINES:
            continue
        record = lines[first : last + 1]
        if sum(line.count(mark) >= width - 1 for line in record) > 1:
            continue  # these are rows in their own right, after a stray quote
        if last == len(lines):
            if sum(map(len, record)) <= stdlib_csv.field_size_limit():
                return b"\n".join([*lines[:first], b""]), b"\n".join([*record, b""])
        elif _width(joined := b" ".join(record), delimiter) == width:
            lines[first : last + 1] = [joined, *[b""] * (last - first)]
            done = last + 1
    return b"\n".join([*lines, b""]), b""


def _without_stray_quotes(block: bytes, delimiter: str) -> bytes:
    """Take out each quote that opens a cell and is not closed on its line."""
    inside, other = rb'(?:[^"]++|"")*+', rb"[^%b]*+" % (mark := re.escape(delimiter).encode())
    cell = rb'(?:"%b"|(?!"))%b%b' % (inside, other, mark)
    unclosed = re.compile(rb'((?:%b)*+)"(%b)' % (cell, inside))
    lines = block.splitlines()
    for place, line in enumerate(lines):
        if b'"' in line and (found := unclosed.fullmatch(line)):
            lines[place] = found[1] + found[2].replace(b'"', b"")
    return b"\n".join([*lines, b""])


def _splits_a_pair(block: bytes) -> bool:
    codes = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero((codes == ord("\n")) | (codes == ord("\r")))
    return bool((np.flatnonzero(codes == ord('"')).searchsorted(ends) % 2).any())


def _width(line: bytes, delimiter: str) -> int | None:
    try:
        return len(next(stdlib_csv.reader([line.decode("latin-1")], delimiter=delimiter, strict=True)))
    except stdlib_csv.Error:
        return None
