"""Text as it arrives: cut into whole lines, and read as CSV, a Zeek log or JSON, by how it begins."""

import re
from collections.abc import Iterator, Mapping
from typing import Protocol

import pyarrow as pa

from fl5g_shared.errors import InputError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.text import MAX_LINE_BYTES, TextReader

_SPACE = rb"(?:\xef\xbb\xbf)?\s*+"
_TITLE = rb"(?:[^\n]{0,200}+\n){0,5}?"
_ZEEK = re.compile(_SPACE + _TITLE + rb"#(?:separator |set_separator\s|fields\s)")
_JSON = re.compile(_SPACE + rb'(?:\{\s*+"|[^\n]*+\n\{")')  # the first line may have lost its start
_FIRST_LINE = re.compile(_SPACE + rb"[^\r\n]{2,}+[\r\n]|\s*+\S\s++\S")
_ARRAY = re.compile(_SPACE + rb"\[\s*+[{\]]")


class LineReader(Protocol):
    """Takes blocks of whole lines from one file or message, and gives flows, with errors by line number."""

    def feed(self, block: bytes) -> Iterator[ParsedBatch]: ...

    def skip_long_line(self) -> Iterator[ParsedBatch]: ...

    def finish(self) -> Iterator[ParsedBatch]: ...


def reader_for(
    head: bytes | memoryview, extra: Mapping[str, pa.DataType] | None = None
) -> tuple[LineReader, int]:
    """The reader for text that begins so, and the most bytes that a line of it may have."""
    if _ARRAY.match(head):
        raise InputError(
            "it is one JSON array, and records are read one to a line; `jq -c '.[]'` prints them so"
        )
    if _JSON.match(head):
        from fl5g_shared.flows.json_lines import MAX_RECORD_BYTES, JsonReader

        return JsonReader(extra), MAX_RECORD_BYTES
    if _ZEEK.match(head):
        from fl5g_shared.flows.zeek_text import ZeekReader

        return ZeekReader(extra), MAX_LINE_BYTES
    return TextReader(extra), MAX_LINE_BYTES


class TextStream:
    """Takes text in pieces of any size. A line waits until it is whole."""

    def __init__(self, extra: Mapping[str, pa.DataType] | None = None) -> None:
        self._extra = extra
        self._reader: LineReader | None = None
        self._longest = MAX_LINE_BYTES
        self._rest, self._skipping = b"", False

    def feed(self, chunk: bytes) -> Iterator[ParsedBatch]:
        if self._reader is None:
            chunk, self._rest = self._rest + chunk, b""
            if len(chunk) <= MAX_LINE_BYTES and not _FIRST_LINE.match(chunk):
                self._rest = chunk
                return
            self._reader, self._longest = reader_for(chunk, self._extra)
        if self._skipping:
            _, found, chunk = chunk.partition(b"\n")
            self._skipping = not found
        if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1:
            block, self._rest = b"".join([self._rest, memoryview(chunk)[:end]]), b""
            yield from self._reader.feed(block)
        self._rest += chunk[end:]
        if len(self._rest) > self._longest:
            self._rest, self._skipping = b"", True
            yield from self._reader.skip_long_line()

    def finish(self) -> Iterator[ParsedBatch]:
        """The last line needs no end."""
        block, self._rest = self._rest, b""
        self._reader = self._reader or reader_for(block, self._extra)[0]
        if block:
            yield from self._reader.feed(block)
        yield from self._reader.finish()
