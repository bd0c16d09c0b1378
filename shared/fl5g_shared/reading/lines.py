"""Lines of CSV under a known header. A bad line never costs the good ones around it."""

import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fl5g_shared.flows import COUNTS, RELEASED_LABEL
from fl5g_shared.reading import cells
from fl5g_shared.reading.cells import Fault
from fl5g_shared.reading.decoding import TYPES, Reading, decode_table, decode_typed
from fl5g_shared.reading.header import Header
from fl5g_shared.reading.quotes import without_strays

_WHOLE = ("SrcPkts", "DstPkts", "SrcBytes", "DstBytes", "SrcWin", "DstWin", "Sport", "Dport")
_NEVER_BLANK = {*COUNTS, "Proto", "State", "Cause", "SynAck", "AckDat"}
_CAREFUL_BLOCKS = 16
_ONE_BLOCK = 1 << 30

# Or a SIGTERM would abort the parse under way, though the agent only notes it and means to finish its flows.
pa.enable_signal_handlers(False)


class Rows:
    """Parses straight into numbers while that works, and cell by cell for a while after it has failed."""

    def __init__(self, header: Header, extra: Mapping[str, pa.DataType]) -> None:
        self.header = header
        self._extra = extra
        self._careful_for = 0
        self._last_used = max(place for place, name in enumerate(header.names) if name[:1] != "#")
        self._released = "Class" not in header.names and RELEASED_LABEL in header.names
        types = TYPES | {name: extra[name] for name in extra if name not in TYPES}
        if self._released:
            types = {RELEASED_LABEL if name == "Class" else name: kind for name, kind in types.items()}
        self._types = {name: kind for name, kind in types.items() if name in header.names}
        self._read = csv.ReadOptions(use_threads=False, column_names=header.names, block_size=_ONE_BLOCK)
        self._unquoted = csv.ParseOptions(
            delimiter=header.delimiter, quote_char=False, ignore_empty_lines=False
        )
        self._as_numbers = csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            include_missing_columns=True,
            null_values=[""],
            true_values=[],  # each call copies these lists several times
            false_values=[],
        )
        self._as_text = csv.ConvertOptions(
            column_types={
                name: pa.string() if _is_number(kind) else kind for name, kind in self._types.items()
            },
            include_columns=list(self._types),
            null_values=[""],
            strings_can_be_null=True,
        )

    def parse(self, block: bytes) -> tuple[Reading, int]:
        """Return the reading, with its faults by line from 0, and the number of lines in the block."""
        if self._careful_for:
            self._careful_for -= 1
        elif b'"' not in block:
            with suppress(pa.ArrowInvalid):
                # open_csv would parse on another thread, and so mostly on another core, with cold caches.
                table = csv.read_csv(_source(block), self._read, self._unquoted, self._as_numbers)
                (batch,) = table.to_batches()
                return decode_typed(batch, self._released, tuple(self._extra)), batch.num_rows
            self._careful_for = _CAREFUL_BLOCKS
        if not block.isascii():
            block = block.decode(errors="replace").replace("\ufeff", " ").encode()
        return self._parse_carefully(block)

    def _parse_carefully(self, block: bytes) -> tuple[Reading, int]:
        table, misfits = self._split(block)
        if b'"' in block and len(table) + len(misfits) != len(lines_of(block)):
            block = without_strays(block, self.header.delimiter)  # one has swallowed the lines after it
            table, misfits = self._split(block)
        if any(self._mended(row.text) for row in misfits.values()):
            lines = block.splitlines()
            for line, row in misfits.items():
                lines[line] = self._mended(row.text) or lines[line]
            table, misfits = self._split(b"\n".join([*lines, b""]))
        if self.header.delimiter != "," and b"," in block:
            for place, (name, kind) in enumerate(self._types.items()):
                if _is_number(kind):
                    pointed = cells.with_decimal_points(table[name], whole=name in _WHOLE)
                    table = table.set_column(place, name, pointed)
        reading = decode_table(table, self._extra)
        count = len(table) + len(misfits)
        line_of = np.delete(np.arange(count), list(misfits))
        faults = {int(line_of[row]): fault for row, fault in reading.faults.items()}
        for line, row in misfits.items():
            faults[line] = Fault(
                f"it has {row.actual_columns} fields and the header has {row.expected_columns}"
            )
        return replace(reading, faults=dict(sorted(faults.items()))), count

    def _split(self, block: bytes) -> tuple[pa.Table, dict[int, csv.InvalidRow]]:
        """The cells of the lines that have the header's width, and the other lines by number."""
        misfits = {}

        def set_aside(row: csv.InvalidRow) -> str:
            misfits[row.number - 1] = row
            return "skip"

        options = csv.ParseOptions(
            delimiter=self.header.delimiter, ignore_empty_lines=False, invalid_row_handler=set_aside
        )
        return csv.read_csv(_source(block), self._read, options, self._as_text), misfits

    def _mended(self, line: str) -> bytes | None:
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


def lines_of(block: bytes) -> list[bytes]:
    """With their ends. `readlines` is several times as quick, but knows only one kind of end."""
    return block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block).readlines()


def _source(block: bytes) -> pa.BufferReader:
    """A copy in Arrow's own memory. To let go of Python's, its I/O thread takes the GIL: fatal at exit."""
    copy = pa.allocate_buffer(len(block))
    memoryview(copy).cast("B")[:] = block
    return pa.BufferReader(copy)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))
