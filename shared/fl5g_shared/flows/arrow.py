"""Reading an untrusted Arrow IPC stream, as a table of the columns that are used and of bounded size.

pyarrow allocates whatever a stream declares, and hides the declarations, so they are read here first. They
are FlatBuffers tables, whose fields go by number: see Message.fbs and Schema.fbs in Arrow's format.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import CODES, TUNNEL, UNCORRECTED_LABEL
from fl5g_shared.flows.header import tunnel_columns, used_columns

MAX_METADATA_BYTES = 1 << 18  # of one schema or batch
MAX_BATCHES = 4096
MAX_FIELDS = 2048  # nested ones too
DICTIONARY_REUSE = 4  # batches times their dictionaries may come to so many times the limit on bytes

_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_TIMESTAMP, _UNION = 10, 14
_U8, _U16, _U32, _I32, _U64, _I64 = (struct.Struct(f"<{code}") for code in "BHIiQq")
_SPAN = struct.Struct("<QQ")
_SMALL_DICTIONARY_BYTES = 256
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())


class _Plan(NamedTuple):
    options: pa.ipc.IpcReadOptions
    indirect: tuple[int, ...]  # the columns whose rows can share a value, and so outgrow their buffers
    words: frozenset[int]  # those that the decoder takes as dictionaries


def read_ipc(frame: bytes | memoryview, max_bytes: int, max_rows: int) -> pa.Table | pa.RecordBatch:
    """`max_bytes` holds for the unpacked buffers, and again for shared values once each row has its own."""
    _check_sizes(frame, max_bytes, max_rows)
    try:
        plan = _plan(bytes(frame[: 8 + int.from_bytes(frame[4:8], "little")]))
        stream = pa.ipc.open_stream(frame, options=plan.options)
        batches = list(stream)
        indirect = list(plan.indirect)
        for batch in batches:
            batch.validate()
        if len(batches) == 1:
            indirect = [one for one in indirect if not (one in plan.words and _is_small(batches[0][one]))]
        size = 0
        for batch in batches:
            for place in indirect:
                size += int(_lengths(batch[place], max_bytes // len(batches)).sum())
            if size > max_bytes:
                raise _too_large(max_bytes)
            batch.validate(full=True)
        if len(batches) == 1 and not indirect:
            return batches[0]
        table = pa.Table.from_batches(batches, stream.schema)
        for place in indirect:
            table = table.set_column(place, table.field(place).name, plain(table[place]))
        return table
    except (pa.ArrowException, OSError, ValueError, IndexError) as error:
        raise InputError(f"the Arrow stream is damaged: {str(error)[:200]}") from error


def plain(column: Any) -> Any:
    """The column with a value of its own in each row."""
    if pa.types.is_run_end_encoded(column.type):
        return plain(pc.run_end_decode(column))
    if pa.types.is_dictionary(column.type):
        values = pa.string() if column.type.value_type in _VIEWS else column.type.value_type
        return column.cast(pa.dictionary(column.type.index_type, values)).cast(values)
    return column.cast(pa.string()) if column.type in _VIEWS else column


def with_tunnel_types(table: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """pandas makes floats of integers with blanks. Columns that are only named alike are left alone."""
    places = [table.schema.get_field_index(name) for name in TUNNEL.names]
    if -1 in places:
        return table
    try:
        tunnels = table.select(places).cast(TUNNEL)
    except (pa.ArrowException, ValueError):
        return table
    for place, field, column in zip(places, TUNNEL, tunnels.columns, strict=True):
        table = table.set_column(place, field, column)
    return table


def check_type(field: pa.Field) -> bool:
    """Refuse a column that holds no single values. Return whether its rows can share one."""
    encoded = pa.types.is_dictionary(field.type) or pa.types.is_run_end_encoded(field.type)
    kind = field.type.value_type if encoded else field.type
    if kind.num_fields or isinstance(kind, pa.BaseExtensionType | pa.DictionaryType):
        raise InputError(f"the column {field.name[:40]} cannot be of type {str(field.type)[:80]}")
    return encoded or kind in _VIEWS


@functools.lru_cache(16)
def _plan(schema_message: bytes) -> _Plan:
    schema = pa.ipc.open_stream(schema_message).schema
    used = used_columns(schema.names, tuple(tunnel_columns(schema)))
    options = pa.ipc.IpcReadOptions(
        use_threads=False,
        ensure_alignment=pa.ipc.Alignment.DataTypeSpecific,
        included_fields=list(used) if len(used) < len(schema) else None,
    )
    indirect = tuple(place for place, column in enumerate(used) if check_type(schema.field(column)))
    words = frozenset(
        place
        for place, (column, name) in enumerate(used.items())
        if name in (*CODES, UNCORRECTED_LABEL)
        and pa.types.is_dictionary(kind := schema.field(column).type)
        and kind.value_type == pa.string()
    )
    return _Plan(options, indirect, words)


def _is_small(column: pa.DictionaryArray) -> bool:
    return bool(column.dictionary.get_total_buffer_size() <= _SMALL_DICTIONARY_BYTES)


def _lengths(column: Any, max_shared: int) -> NDArray[np.int64]:
    """The bytes in each row, found without reading them. Offsets and indices are not yet validated."""
    if not len(column) or pa.types.is_null(column.type):
        return np.zeros(len(column), np.int64)
    if column.type in _VIEWS:
        return np.frombuffer(column.buffers()[1], np.uint32, 4 * len(column))[::4].astype(np.int64)
    if column.type in _TEXTS:
        return np.array(pc.binary_length(column).fill_null(0), np.int64).clip(0, 1 << 32)
    if pa.types.is_dictionary(column.type):
        values, rows = column.dictionary, column.indices.drop_null().to_numpy()
    elif pa.types.is_run_end_encoded(column.type):
        values, rows = column.values, column.run_ends.to_numpy().searchsorted(np.arange(len(column)), "right")
    else:
        return np.full(len(column), column.type.bit_width // 8)
    lengths = _lengths(values, max_shared)
    if values.type in _VIEWS and lengths.sum() > max_shared:  # validation reads them, used or not
        raise InputError("its dictionaries of string views unpack to too much")
    return np.asarray(lengths.take(rows.astype(np.int64)))


class _IpcMessage(NamedTuple):
    kind: int
    body_bytes: int
    rows: int = 0
    buffer_bytes: int = 0
    compressed: bytes = b""  # the offset and length of each buffer, if they are compressed


def _check_sizes(stream: bytes | memoryview, max_bytes: int, max_rows: int) -> None:
    """Refuse a stream that would unpack to too much, going by its metadata alone."""
    rows = unpacked = dictionaries = reused = 0
    try:
        for count, (part, size) in enumerate(_messages(stream)):
            unpacked += size
            if part.kind == _BATCH:
                rows += part.rows
                reused += dictionaries  # each batch has them checked again, and perhaps copied
            else:
                dictionaries += size
            if rows > max_rows or part.rows > max_rows:
                raise InputError(f"it has more than {max_rows} rows")
            if unpacked > max_bytes or reused > DICTIONARY_REUSE * max_bytes:
                raise _too_large(max_bytes)
            if count > MAX_BATCHES:
                raise InputError(f"it has more than {MAX_BATCHES} batches")
    except (struct.error, OverflowError, RecursionError) as error:
        raise InputError("the Arrow stream is damaged: its metadata cannot be read") from error


def _too_large(max_bytes: int) -> InputError:
    return InputError(f"it unpacks to over {max_bytes >> 20} MiB")


def _messages(stream: bytes | memoryview) -> Iterator[tuple[_IpcMessage, int]]:
    """Each message, and the unpacked size of its buffers."""
    at = 0
    while at < len(stream):
        (length,) = _U32.unpack_from(stream, at)
        at += 4
        if length == 0xFFFFFFFF:
            (length,) = _U32.unpack_from(stream, at)
            at += 4
        if not length:
            return
        if length > MAX_METADATA_BYTES:
            raise _too_much_metadata()
        part = _parse_message(bytes(stream[at : at + length]))
        at += length
        size = part.buffer_bytes
        for offset, packed in _SPAN.iter_unpack(part.compressed):
            if packed:  # it begins with its unpacked size, or with -1 if it was left as it is
                size += max(_I64.unpack_from(stream, at + offset)[0] - packed, 0)
        yield part, size
        at += part.body_bytes


@functools.lru_cache(16)  # a sender's schema and dictionaries seldom change
def _parse_message(metadata: bytes) -> _IpcMessage:
    message = _Table(metadata, 0)
    kind, header, body_bytes = message.number(1, _U8), message.table(2), message.number(3, _U64)
    if header is None or kind not in (_SCHEMA, _DICTIONARY, _BATCH):
        raise InputError("the Arrow stream is damaged: a part of it is no schema, dictionary or batch")
    if message.number(0, _U16) < 4 and message.length(4):
        raise InputError("the Arrow stream is older than Arrow 1.0, and may be compressed")
    _check_texts(message, header if kind == _SCHEMA else None)
    batch = header.table(1) if kind == _DICTIONARY else header
    if kind == _SCHEMA or batch is None:
        return _IpcMessage(kind, body_bytes)
    spans = batch.structs(2, _SPAN.size)
    rows = batch.number(0, _U64)
    if kind == _DICTIONARY and (nodes := batch.structs(1, _SPAN.size)):
        rows = max(rows, _SPAN.unpack_from(nodes)[0])
    size = sum(length for _, length in _SPAN.iter_unpack(spans))
    return _IpcMessage(kind, body_bytes, rows, size, spans if batch.table(3) else b"")


def _check_texts(message: "_Table", schema: "_Table | None") -> None:
    """Any number of fields may point to one name, note or child, and Arrow would copy it for each."""
    size = 0
    for count, length in enumerate(_text_lengths(message, schema)):
        size += length
        if size > MAX_METADATA_BYTES or count > MAX_FIELDS:
            raise _too_much_metadata()


def _text_lengths(message: "_Table", schema: "_Table | None") -> Iterator[int]:
    def notes(owner: _Table, slot: int) -> Iterator[int]:
        return (pair.length(0) + pair.length(1) for pair in owner.tables(slot))

    def fields(owner: _Table, slot: int) -> Iterator[int]:
        for field in owner.tables(slot):
            details = field.table(3) if field.number(2, _U8) in (_TIMESTAMP, _UNION) else None
            yield field.length(0) + (details.length(1) if details else 0)
            yield from notes(field, 6)
            yield from fields(field, 5)

    yield from notes(message, 4)
    if schema:
        yield from notes(schema, 2)
        yield from fields(schema, 1)


def _too_much_metadata() -> InputError:
    return InputError(f"its Arrow metadata is over {MAX_METADATA_BYTES >> 10} KiB or {MAX_FIELDS} fields")


class _Table:
    """A FlatBuffers table, found through the offset that is stored at `pointer`."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._at: int = pointer + _U32.unpack_from(data, pointer)[0]
        self._slots: int = self._at - _I32.unpack_from(data, self._at)[0]
        self._slots_size: int = _U16.unpack_from(data, self._slots)[0]

    def number(self, slot: int, form: struct.Struct) -> int:
        return form.unpack_from(self._data, at)[0] if (at := self._field(slot)) else 0

    def table(self, slot: int) -> "_Table | None":
        return _Table(self._data, at) if (at := self._field(slot)) else None

    def length(self, slot: int) -> int:
        return self._vector(slot)[1]

    def structs(self, slot: int, size: int) -> bytes:
        start, count = self._vector(slot)
        return self._data[start : start + count * size]

    def tables(self, slot: int) -> Iterator["_Table"]:
        start, count = self._vector(slot)
        return (_Table(self._data, start + 4 * place) for place in range(count))

    def _vector(self, slot: int) -> tuple[int, int]:
        if not (at := self._field(slot)):
            return 0, 0
        at += _U32.unpack_from(self._data, at)[0]
        return at + 4, _U32.unpack_from(self._data, at)[0]

    def _field(self, slot: int) -> int:
        place = 4 + 2 * slot
        offset: int = _U16.unpack_from(self._data, self._slots + place)[0] if place < self._slots_size else 0
        return offset and self._at + offset
