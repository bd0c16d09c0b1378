"""CSV text as it comes: a title, a header, rows, and perhaps further headers and a trailer."""

import codecs
import functools
import itertools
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
from fl5g_shared.flows.headerless import implied_header
from fl5g_shared.flows.lines import RowParser, join_records, lines_of

MAX_LINE_BYTES = 1 << 16
MAX_TITLE_LINES = 50
MAX_LINES_AT_ONCE = 1 << 17  # a line costs much the same memory however short it is
MAX_CELLS_AT_ONCE = 1 << 23  # as each is filled up to the header's width
MAX_HEADERS_AT_ONCE = 100  # changed or damaged ones, in a block

_NO_RECORD = re.compile(rb"[\s,;|\"\x1a\xef\xbb\xbf]*$|\s*Totalrecords\b")
_MAYBE_HEADER = re.compile(rb"(?i)pkt|packets")
_FORMAT_ERROR_ROWS, _FORMAT_ERROR_SHARE = 3, 0.05
_NUMBERS_IN_A_ROW = 12
_LINE_END = re.compile(rb"\n|\r(?!\n)")
# Primes, so that lines of one length do not hide from the sample.
_SAMPLE_STEPS = [step for step in range(1000, 1369) if all(step % factor for factor in range(2, 37))]
_random = random.Random()  # the shared one belongs to whoever imports fl5g


class TextReader:
    """Takes blocks of whole lines from one file or message, and gives flows, with errors by line number."""

    def __init__(self, extra: Mapping[str, pa.DataType] | None = None) -> None:
        self._extra = tuple((extra or {}).items())
        self._parser: RowParser | None = None
        self._lines = 0
        self._flows = 0
        self._headers = 0
        self._open_record = b""
        self._title: list[bytes] = []

    def feed(self, block: bytes) -> Iterator[ParsedBatch]:
        """A record whose quotes are still open at the end waits for the next block."""
        if self._parser is None:
            block = self._find_header(block)
        if self._parser is None:
            return
        self._headers = 0
        header = self._parser.header
        for part in line_parts(block, most_lines_for(self._parser)):
            if self._open_record or b'"' in part:
                part, self._open_record = join_records(
                    self._open_record + part, header.delimiter, len(header.names)
                )
            yield from self._read(part) if self._parser.header is header else self._read_in_parts(part)

    def _read(self, block: bytes) -> Iterator[ParsedBatch]:
        assert self._parser
        if not block:
            return
        parsed, count = self._parser.parse(block)
        if parsed.errors:
            yield from self._review_errors(self._parser, lines_of(block), parsed)
        else:
            yield self._advance(parsed, count)

    def skip_long_line(self) -> Iterator[ParsedBatch]:
        """Count a line that was too long to read."""
        if self._parser is None:
            raise _no_header()
        yield from self.finish()
        yield self._advance(
            ParsedBatch(Flows.of(0), {0: RowError(f"it is longer than {MAX_LINE_BYTES} bytes")}), 1
        )

    def finish(self) -> Iterator[ParsedBatch]:
        if self._parser is None:
            raise _no_header() if self._lines else InputError("it is empty")
        block, self._open_record = self._open_record, b""
        yield from self._read(block)

    def _find_header(self, block: bytes) -> bytes:
        start = 0
        while self._parser is None and start < len(block):
            if self._lines >= MAX_TITLE_LINES:
                raise _no_header()
            end = block.find(b"\n", start, start + MAX_LINE_BYTES) + 1 or start + MAX_LINE_BYTES
            line = block[start:end].splitlines(keepends=True)[0]
            if implied := implied_header(line):
                self._parser = _parser_for(implied, self._extra)
                rows = list(itertools.dropwhile(_is_title, self._title))  # the first rows may be bad ones
                self._lines -= len(rows)
                return b"".join([*rows, block[start:]]).removeprefix(codecs.BOM_UTF8)
            self._title.append(line)
            self._parser = _parser_for(line.rstrip(b"\r\n"), self._extra)
            self._lines += 1
            start += len(line)
        return block[start:]

    def _review_errors(
        self, parser: RowParser, lines: list[bytes], parsed: ParsedBatch
    ) -> Iterator[ParsedBatch]:
        """Blank lines and trailers are not errors, and a new header takes effect."""
        errors, start = {}, 0
        seen: dict[bytes, RowParser | None] = {}
        for number, row_error in parsed.errors.items():
            line = lines[number].rstrip(b"\r\n")
            if line not in seen and _MAYBE_HEADER.search(line) and may_be_header(line):
                self._count_header()
                seen[line] = _parser_for(line, self._extra, usable=False)
            found_parser = seen.get(line)
            if found_parser and _is_cut_short(
                found_parser.header, parser.header, lines[number + 1 : number + 2]
            ):
                found_parser = None
            if found_parser and found_parser.header != parser.header:
                self._count_header()
                yield from self._read_in_parts(b"".join(lines[start:number]))
                parser, start = found_parser, number + 1
                self._parser = parser
                self._lines += 1
            elif not found_parser and not _NO_RECORD.match(line):
                trailer = parser.header.layout.trailer
                if not trailer or not trailer.match(line):
                    errors[number] = row_error
        if start:
            yield from self._read_in_parts(b"".join(lines[start:]))
        else:
            yield self._advance(replace(parsed, errors=errors), len(lines))

    def _read_in_parts(self, block: bytes) -> Iterator[ParsedBatch]:
        assert self._parser
        for part in line_parts(block, most_lines_for(self._parser)):
            yield from self._read(part)

    def _count_header(self) -> None:
        self._headers += 1
        if self._headers > MAX_HEADERS_AT_ONCE:
            raise InputError("its header changes too often; give each table in a file of its own")

    def _advance(self, parsed: ParsedBatch, count: int) -> ParsedBatch:
        if parsed.errors:
            parsed = replace(parsed, errors={self._lines + 1 + n: why for n, why in parsed.errors.items()})
            in_format = [
                (line, row_error) for line, row_error in parsed.errors.items() if row_error.format_error
            ]
            if not self._flows and len(in_format) >= max(_FORMAT_ERROR_ROWS, _FORMAT_ERROR_SHARE * count):
                raise InputError(f"line {in_format[0][0]}: {in_format[0][1].cause}. {RA_ADVICE}")
        self._lines += count
        self._flows += len(parsed.flows)
        return parsed


def _is_title(line: bytes) -> bool:
    return len(re.findall(rb"\d+", line)) < _NUMBERS_IN_A_ROW


def _is_cut_short(new: Header, old: Header, following: list[bytes]) -> bool:
    """What is left of a damaged header may pass for a shorter one, but the rows go on as wide as before."""
    widths = [line.count(old.delimiter.encode()) + 1 for line in following]
    return len(new.names) < len(old.names) and new.layout is not old.layout and widths == [len(old.names)]


def has_more_lines(block: bytes | memoryview, limit: int) -> bool:
    """Counting costs 4% of a parse, so a sample comes first. It is random, to be hard to evade."""
    if len(block) <= limit:
        return False
    step = _random.choice(_SAMPLE_STEPS)
    sample = bytes(block[_random.randrange(step) :: step])
    if (sample.count(b"\n") + sample.count(b"\r")) * step <= limit // 2:
        return False
    text = bytes(block)
    return text.count(b"\n") + (b"\r" in text and text.count(b"\r") - text.count(b"\r\n")) > limit


def next_line(text: bytes | memoryview, start: int) -> int:
    """Where the first line that begins after `start` does so, or else the end of the text."""
    return found.end() if (found := _LINE_END.search(text, start)) else len(text)


def line_parts(block: bytes, most_lines: int) -> Iterator[bytes]:
    if not has_more_lines(block, most_lines):
        yield block
        return
    start = 0
    while start < len(block):
        end = next_line(block, start + most_lines - 1)
        yield block[start:end]
        start = end


def most_lines_for(parser: RowParser) -> int:
    return min(MAX_LINES_AT_ONCE, MAX_CELLS_AT_ONCE // len(parser.header.names))


def begins_table(line: bytes) -> bool:
    """Whether this is one line, and a header under which flows can be read."""
    return len(line.splitlines()) == 1 and _parser_for(line.rstrip(b"\r\n"), (), usable=False) is not None


def _parser_for(
    line: bytes, extra: tuple[tuple[str, pa.DataType], ...], usable: bool = True
) -> RowParser | None:
    """The parser for the rows under this line, if it is a header."""
    try:
        return _cached_parser(line[:MAX_LINE_BYTES], extra)
    except InputError:
        if usable:
            raise
        return None  # among rows, a damaged header is one more bad line


@functools.lru_cache(32)
def _cached_parser(line: bytes, extra: tuple[tuple[str, pa.DataType], ...]) -> RowParser | None:
    header: Header | None = parse_header(line, [name for name, _ in extra])
    return RowParser(header, dict(extra)) if header else None


def _no_header() -> InputError:
    return InputError(
        f"no header line with known column names is among the first {MAX_TITLE_LINES} lines. "
        f"Flow records are UTF-8 CSV with a header. {RA_ADVICE}"
    )
