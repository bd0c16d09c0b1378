"""JSON with one record on each line: Zeek's conn.log or Suricata's EVE. A bad line costs no other."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.cells import RowError
from fl5g_shared.flows.decoding import ParsedBatch, decode_columns
from fl5g_shared.flows.layouts import eve, zeek
from fl5g_shared.flows.layouts.layout import FLOATS, WORDS, Layout, bare, is_time
from fl5g_shared.flows.lines import arrow_source, count_lines
from fl5g_shared.flows.text import MAX_TITLE_LINES, line_parts

MAX_RECORD_BYTES = 1 << 20  # Suricata's statistics, and alerts with their payloads, are long

_MOST_LINES = 1 << 15  # parsed at once
_SAMPLED_LINES, _PARTS_AFTER_A_FAULT = 8, 16
_READ = json.ReadOptions(use_threads=False, block_size=1 << 30)
_ZONED = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]{8,15}(Z|[-+]\d\d:?\d\d)")
_ZONED_TIME = pa.timestamp("us", "UTC")
_NEEDED = ("StartTime", "SrcAddr", "DstAddr", "Proto")
_LONGEST_KEY = 100
_cached_bare = functools.lru_cache(1024)(bare)
_BOM = b"\xef\xbb\xbf"

Place = tuple[str, ...]  # a key, or a key and one in the object under it


class JsonReader:
    """Takes blocks of whole lines, and gives flows, with errors by line number."""

    def __init__(self, extra: Mapping[str, pa.DataType] | None = None) -> None:
        self._extra = dict(extra or {})
        self._parser: _Parser | None = None
        self._lines = 0

    def feed(self, block: bytes) -> Iterator[ParsedBatch]:
        if not block.isascii():
            block = block.decode(errors="replace").encode().replace(_BOM, b"")
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._parser is None:
            self._parser = _Parser(_layout_of(block), self._extra)
        for part in line_parts(block, _MOST_LINES):
            for parsed, count in self._parser.parse(part):
                yield self._advance(parsed, count)

    def skip_long_line(self) -> Iterator[ParsedBatch]:
        too_long = RowError(f"it is longer than {MAX_RECORD_BYTES} bytes")
        yield self._advance(ParsedBatch(Flows.of(0), {0: too_long}), 1)

    def finish(self) -> Iterator[ParsedBatch]:
        return iter(())

    def _advance(self, parsed: ParsedBatch, count: int) -> ParsedBatch:
        first, self._lines = self._lines + 1, self._lines + count
        return replace(parsed, errors={first + line: why for line, why in parsed.errors.items()})


class _Parser:
    """Arrow parses a block whose records are all alike. A part that it refuses is read line by line."""

    def __init__(self, layout: Layout, extra: Mapping[str, pa.DataType]) -> None:
        self._layout, self._extra = layout, extra
        self._types = dict(extra) | layout.types
        self._spellings = layout.spellings | {bare(name): name for name in extra}
        assert layout.flows_are
        self._kind_key, self._flow_kind = layout.flows_are
        self._has_sampled = False
        own = {name: name for name in layout.own if name not in layout.renamed.values()}
        self._places: dict[str, Place] = {
            name: tuple(key.split(".")) if layout is eve.FLOW else (key,)
            for key, name in {**layout.renamed, **own}.items()
        }
        self._times = {name: _ZONED_TIME for name in self._places if is_time(name)}

    def parse(self, block: bytes, again: bool = True) -> Iterator[tuple[ParsedBatch, int]]:
        """Flows, with errors by line from 0, and the number of lines that they came from."""
        count = count_lines(block)
        for line in _first_lines(block, _SAMPLED_LINES):
            self._cells(line)
        with suppress(pa.ArrowInvalid):
            table = self._table(block)
            if self._is_as_sampled(table):
                parsed = self._decode(table)
                if not parsed.errors or table.num_rows == count:  # else blank lines would shift their numbers
                    yield parsed, count
                    return
        lines = block.split(b"\n")[:count]
        if not again or count <= _PARTS_AFTER_A_FAULT**2:
            yield self._parse_lines(lines), count
            return
        step = -(-count // _PARTS_AFTER_A_FAULT)
        for start in range(0, count, step):
            yield from self.parse(b"\n".join([*lines[start : start + step], b""]), again=False)

    def _table(self, block: bytes) -> pa.Table:
        """The columns that are used, under our names."""
        keys: dict[str, Any] = {}
        for name, (key, *inner) in self._places.items():
            kind = self._times.get(name) or self._types.get(name, WORDS)
            kind = pa.string() if kind == WORDS else kind
            if kind == FLOATS and name.lower().endswith(("pkts", "bytes", "type", "proto")):
                kind = pa.int64()  # quicker to parse
            keys[key] = pa.struct([*keys.get(key, ()), (inner[0], kind)]) if inner else kind
        options = json.ParseOptions(explicit_schema=pa.schema(keys), unexpected_field_behavior="ignore")
        table = json.read_json(arrow_source(block), _READ, options).flatten()
        return pa.table({name: table[".".join(place)] for name, place in self._places.items()})

    def _is_as_sampled(self, table: pa.Table) -> bool:
        """A flow without an address or a time may spell its keys in another way."""
        is_flow = pc.equal(table[self._kind_key], self._flow_kind).fill_null(True)
        if not pc.any(is_flow).as_py():
            return True
        blanks = (table[name].is_null() for name in _NEEDED if table[name].null_count)
        return self._has_sampled and not any(pc.any(pc.and_(one, is_flow)).as_py() for one in blanks)

    def _parse_lines(self, lines: list[bytes]) -> ParsedBatch:
        rows, errors = {}, {}
        for number, line in enumerate(lines):
            if line.strip(b" \t\x1a"):
                if isinstance(cells := self._cells(line), RowError):
                    errors[number] = cells
                else:
                    rows[number] = cells
        columns = {name: [row.get(name) for row in rows.values()] for name in self._places}
        parsed = self._decode(pa.table(columns, pa.schema(dict.fromkeys(columns, pa.string()))))
        numbers = list(rows)
        errors |= {numbers[row]: why for row, why in parsed.errors.items()}
        return replace(parsed, errors=dict(sorted(errors.items())))

    def _cells(self, line: bytes) -> dict[str, str] | RowError:
        """A record's values as text. Where its keys are, and how it writes times, is noted for Arrow."""
        if isinstance(record := _record(line), RowError):
            return record
        if (kind := record.get((self._kind_key,))) not in (None, self._flow_kind):
            return {self._kind_key: str(kind)}
        cells = {}
        for place, value in record.items():
            if (name := self._spellings.get(_bare_key(place))) is None or value is None:
                continue
            if isinstance(value, list | dict | bool):
                return RowError(f"{printable('.'.join(place)[:40])} is neither text nor a number")
            if name in self._times:
                timed = _ZONED_TIME if _ZONED.fullmatch(str(value)) else pa.string()
                self._times[name] = timed if isinstance(value, str) else FLOATS
            self._places[name], cells[name] = place, str(value)
        if absent := [name for name in _NEEDED if name not in cells]:
            return RowError(f"it has no {'.'.join(self._places[absent[0]])}")
        if not self._has_sampled and (absent := [name for name in self._extra if name not in self._places]):
            raise InputError(f"needed keys are missing: {', '.join(absent)}")
        self._has_sampled = True
        return cells

    def _decode(self, table: pa.Table) -> ParsedBatch:
        columns = dict(zip(table.schema.names, table.columns, strict=True))
        return decode_columns(columns, self._layout, self._extra)


def _bare_key(place: Place) -> str:
    return _cached_bare("".join(place)[:_LONGEST_KEY])


def _record(line: bytes) -> dict[Place, Any] | RowError:
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        return RowError("it is cut short" if "truncated" in str(error) else "it is not valid JSON")
    if not isinstance(record, dict):
        return RowError("it is not a JSON object")
    values: dict[Place, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            values |= {(key, inner): one for inner, one in value.items()}
        else:
            values[key,] = value
    return values


def _first_lines(block: bytes, count: int) -> list[bytes]:
    return [found[0] for found in itertools.islice(re.finditer(rb"\S.*", block), count)]


def _layout_of(block: bytes) -> Layout:
    records = [one for one in map(_record, _first_lines(block, MAX_TITLE_LINES)) if isinstance(one, dict)]
    names = {_bare_key(place) for record in records for place in record}
    if "eventtype" in names or "flowpktstoserver" in names:
        return eve.FLOW
    if "origpkts" in names or ({"path", "ts"} <= names and any(("_path",) in record for record in records)):
        return zeek.CONN
    if zeek.is_other_log(names):
        raise InputError(zeek.OTHER_LOG)
    if not records:
        raise InputError("its JSON is not one whole record on each line; `jq -c .` prints it so")
    raise InputError(
        "its JSON records are neither Zeek's conn.log (with orig_pkts) nor Suricata's (with event_type)"
    )
