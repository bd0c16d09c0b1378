"""CSV text as it comes: a title, a header, rows, and perhaps further headers and a trailer."""

import functools
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.cells import RowError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.header import RA_ADVICE, Header, may_be_header, parse_header
from fl5g_shared.flows.lines import RowParser, join_records, lines_of

MAX_LINE_BYTES = 1 << 16
MAX_TITLE_LINES = 50
MAX_LINES_AT_ONCE = 1 << 17  # a line costs much the same memory however short it is
MAX_CELLS_AT_ONCE = 1 << 23  # as each is filled up to the header's width
MAX_HEADERS_AT_ONCE = 100  # changed or damaged ones, in a block

_NO_RECORD = re.compile(rb"[\s,;|\"\x1a\xef\xbb\xbf]*$|\s*Totalrecords\b")
_MAYBE_HEADER = re.compile(rb"(?i)pkts")
_DIALECT_ROWS, _DIALECT_SHARE = 3, 0.05
_LINE_END = re.compile(rb"\n|\r(?!\n)")
# Primes, so that lines of one length do not hide from the sample.
_SAMPLE_STEPS = [step for step in range(1000, 1369) if all(step % factor for factor in range(2, 37))]


class TextReader:
    """Takes blocks of whole lines from one file or message, and gives readings with faults by line number."""

    def __init__(self, extra: Mapping[str, pa.DataType] | None = None) -> None:
        self._extra = tuple((extra or {}).items())
        self._rows: RowParser | None = None
        self._lines = 0
        self._flows = 0
        self._headers = 0
        self._open_record = b""

    def feed(self, block: bytes) -> Iterator[ParsedBatch]:
        """A record whose quotes are still open at the end waits for the next block."""
        if self._rows is None:
            block = self._find_header(block)
        if self._rows is None:
            return
        self._headers = 0
        header = self._rows.header
        for part in _parts(block, _most_lines(self._rows)):
            if self._open_record or b'"' in part:
                part, self._open_record = join_records(
                    self._open_record + part, header.delimiter, len(header.names)
                )
            yield from self._read(part) if self._rows.header is header else self._read_again(part)

    def _read(self, block: bytes) -> Iterator[ParsedBatch]:
        assert self._rows
        if not block:
            return
        reading, count = self._rows.parse(block)
        if reading.faults:
            yield from self._read_closely(self._rows, lines_of(block), reading)
        else:
            yield self._passed(reading, count)

    def skip_long_line(self) -> Iterator[ParsedBatch]:
        """Count a line that was not worth reading."""
        if self._rows is None:
            raise _no_header()
        yield from self.finish()
        yield self._passed(
            ParsedBatch(Flows.of(0), {0: RowError(f"it is longer than {MAX_LINE_BYTES} bytes")}), 1
        )

    def finish(self) -> Iterator[ParsedBatch]:
        if self._rows is None:
            raise _no_header() if self._lines else InputError("it is empty")
        block, self._open_record = self._open_record, b""
        yield from self._read(block)

    def _find_header(self, block: bytes) -> bytes:
        start = 0
        while self._rows is None and start < len(block):
            if self._lines >= MAX_TITLE_LINES:
                raise _no_header()
            end = block.find(b"\n", start, start + MAX_LINE_BYTES) + 1 or start + MAX_LINE_BYTES
            line = block[start:end].splitlines(keepends=True)[0]
            self._rows = _rows_under(line.rstrip(b"\r\n"), self._extra)
            self._lines += 1
            start += len(line)
        return block[start:]

    def _read_closely(
        self, rows: RowParser, lines: list[bytes], reading: ParsedBatch
    ) -> Iterator[ParsedBatch]:
        """Some of the lines that are no flow are no fault either, and a new header changes what follows."""
        faults, start = {}, 0
        seen: dict[bytes, RowParser | None] = {}
        for number, fault in reading.faults.items():
            line = lines[number].rstrip(b"\r\n")
            if line not in seen and _MAYBE_HEADER.search(line) and may_be_header(line):
                self._count_header()
                seen[line] = _rows_under(line, self._extra, usable=False)
            under = seen.get(line)
            if under and under.header != rows.header:
                self._count_header()
                yield from self._read_again(b"".join(lines[start:number]))
                rows, start = under, number + 1
                self._rows = rows
                self._lines += 1
            elif not under and not _NO_RECORD.match(line):
                faults[number] = fault
        if start:
            yield from self._read_again(b"".join(lines[start:]))
        else:
            yield self._passed(replace(reading, faults=faults), len(lines))

    def _read_again(self, block: bytes) -> Iterator[ParsedBatch]:
        assert self._rows
        for part in _parts(block, _most_lines(self._rows)):
            yield from self._read(part)

    def _count_header(self) -> None:
        self._headers += 1
        if self._headers > MAX_HEADERS_AT_ONCE:
            raise InputError("its header changes too often; give each table in a file of its own")

    def _passed(self, reading: ParsedBatch, count: int) -> ParsedBatch:
        if reading.faults:
            reading = replace(reading, faults={self._lines + 1 + n: why for n, why in reading.faults.items()})
            dialect = [(line, fault) for line, fault in reading.faults.items() if fault.dialect]
            if not self._flows and len(dialect) >= max(_DIALECT_ROWS, _DIALECT_SHARE * count):
                raise InputError(f"line {dialect[0][0]}: {dialect[0][1].cause}. {RA_ADVICE}")
        self._lines += count
        self._flows += len(reading.flows)
        return reading


def has_more_lines(block: bytes | memoryview, limit: int) -> bool:
    """Counting costs 4% of a parse, so a sample comes first. It is random, to be hard to evade."""
    if len(block) <= limit:
        return False
    step = random.choice(_SAMPLE_STEPS)
    sample = bytes(block[random.randrange(step) :: step])
    if (sample.count(b"\n") + sample.count(b"\r")) * step <= limit // 2:
        return False
    text = bytes(block)
    return text.count(b"\n") + (b"\r" in text and text.count(b"\r") - text.count(b"\r\n")) > limit


def next_line(text: bytes | memoryview, start: int) -> int:
    """Where the first line that begins after `start` does so, or else the end of the text."""
    return found.end() if (found := _LINE_END.search(text, start)) else len(text)


def _parts(block: bytes, most_lines: int) -> Iterator[bytes]:
    if not has_more_lines(block, most_lines):
        yield block
        return
    start = 0
    while start < len(block):
        end = next_line(block, start + most_lines - 1)
        yield block[start:end]
        start = end


def _most_lines(rows: RowParser) -> int:
    return min(MAX_LINES_AT_ONCE, MAX_CELLS_AT_ONCE // len(rows.header.names))


def begins_table(line: bytes) -> bool:
    """Whether this is one line, and a header under which flows can be read."""
    return len(line.splitlines()) == 1 and _rows_under(line.rstrip(b"\r\n"), (), usable=False) is not None


def _rows_under(
    line: bytes, extra: tuple[tuple[str, pa.DataType], ...], usable: bool = True
) -> RowParser | None:
    """The parser for the rows under this line, if it is a header."""
    try:
        return _cached_rows(line[:MAX_LINE_BYTES], extra)
    except InputError:
        if usable:
            raise
        return None  # among rows, a damaged header is one more bad line


@functools.lru_cache(32)
def _cached_rows(line: bytes, extra: tuple[tuple[str, pa.DataType], ...]) -> RowParser | None:
    header: Header | None = parse_header(line, [name for name, _ in extra])
    return RowParser(header, dict(extra)) if header else None


def _no_header() -> InputError:
    return InputError(
        f"no header line with Argus's column names is among the first {MAX_TITLE_LINES} lines. "
        f"Flow records are UTF-8 CSV with a header. {RA_ADVICE}"
    )
