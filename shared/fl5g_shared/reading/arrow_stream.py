"""An Arrow IPC stream from outside, as a table of the columns that are used and of bounded size."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl5g_shared.errors import InputError
from fl5g_shared.flows import CODES, RELEASED_LABEL
from fl5g_shared.reading.arrow_sizes import check_sizes, too_large
from fl5g_shared.reading.header import used_columns

_SMALL_DICTIONARY_BYTES = 256
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())


class _Plan(NamedTuple):
    options: pa.ipc.IpcReadOptions
    indirect: tuple[int, ...]  # the columns whose rows can share a value, and so outgrow their buffers
    words: frozenset[int]  # those that the decoder takes as dictionaries


def read_ipc(frame: bytes | memoryview, max_bytes: int, max_rows: int) -> pa.Table | pa.RecordBatch:
    """`max_bytes` holds for the unpacked buffers, and again for shared values once each row has its own."""
    check_sizes(frame, max_bytes, max_rows)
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
                raise too_large(max_bytes)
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
    used = used_columns(schema.names)
    options = pa.ipc.IpcReadOptions(
        use_threads=False,
        ensure_alignment=pa.ipc.Alignment.DataTypeSpecific,
        included_fields=list(used) if len(used) < len(schema) else None,
    )
    indirect = tuple(place for place, column in enumerate(used) if check_type(schema.field(column)))
    words = frozenset(
        place
        for place, (column, name) in enumerate(used.items())
        if name in (*CODES, RELEASED_LABEL)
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
