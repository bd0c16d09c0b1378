"""Tells CSV, Zeek's tab-separated logs and JSON lines apart by how the text begins."""

import re
from collections.abc import Iterator, Mapping
from typing import Protocol

import pyarrow as pa

from fl5g_shared.errors import InputError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.text import MAX_LINE_BYTES, TextReader

_SPACE = rb"(?:\xef\xbb\xbf)?\s*+"
_ZEEK = re.compile(_SPACE + rb"#(?:separator |set_separator\s|fields\s)")
_JSON = re.compile(_SPACE + rb'(?:\{\s*+"|[^\n]*+\n\{")')  # the first line may have lost its start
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
