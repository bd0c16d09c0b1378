"""Flow records that a program holds in memory: a pandas frame or an Arrow table, in any layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fl5g_shared.flows.arrow import check_type, plain
from fl5g_shared.flows.batch import TUNNEL
from fl5g_shared.flows.decoding import ParsedBatch, decode_with_tunnels
from fl5g_shared.flows.header import tunnel_columns, used_columns

BATCH_ROWS = 16_384
ROW = "fl5g row"  # in each batch's `extra`: the flows' positions in the table, from 0

_UNCONVERTED = (pa.ArrowException, TypeError, ValueError, OverflowError)


@dataclass(frozen=True, eq=False)
class InMemory:
    """Stands wherever the path of a flow file can."""

    name: str
    table: pa.Table

    @classmethod
    def of_frame(cls, name: str, frame: Any) -> Self:
        """A named level of the index counts as a column."""
        columns = [(str(label), column) for label, column in frame.items()]
        levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
        columns += [(str(level), frame.index.get_level_values(level).to_series()) for level in levels]
        return cls(name, pa.table([_array(column) for _, column in columns], [one for one, _ in columns]))

    def __str__(self) -> str:
        return self.name

    def batches(self, extra: Mapping[str, pa.DataType] | None) -> Iterator[ParsedBatch]:
        """Errors are given by position, from 0."""
        table, extra = _with_tunnel_types(self.table.flatten()), dict(extra or {})
        # pandas.json_normalize makes a column of each of Suricata's hundreds of counters.
        table = table.drop_columns([name for name in table.column_names if name.startswith("stats.")])
        table = table.select(list(used_columns(table.column_names, (*extra, *tunnel_columns(table.schema)))))
        for field in table.schema:
            check_type(field)
        for start in range(0, len(table), BATCH_ROWS):
            part = table.slice(start, BATCH_ROWS)
            columns = [plain(column.combine_chunks()) for column in part.columns]
            rows = np.arange(start, start + len(part), dtype=np.int64)
            batch = pa.record_batch([*columns, rows], [*part.column_names, ROW])
            parsed = decode_with_tunnels(batch, extra | {ROW: pa.int64()})
            yield replace(parsed, errors={start + row: why for row, why in parsed.errors.items()})


Input = Path | str | InMemory


def _array(column: Any) -> pa.Array:
    """A column of mixed types becomes text, as it was in its file."""
    try:
        array = pa.array(column, from_pandas=True)
    except _UNCONVERTED:
        return pa.array(list(map(str, column)), pa.string(), mask=np.asarray(column.isna()))
    if pa.types.is_duration(array.type):
        return pa.array(column.dt.total_seconds(), from_pandas=True)
    return array


def _with_tunnel_types(table: pa.Table) -> pa.Table:
    """pandas makes floats of integers with blanks. Columns that are only named alike are left alone."""
    places = [table.schema.get_field_index(name) for name in TUNNEL.names]
    if -1 in places:
        return table
    try:
        tunnels = table.select(places).cast(TUNNEL)
    except _UNCONVERTED:
        return table
    for place, field, column in zip(places, TUNNEL, tunnels.columns, strict=True):
        table = table.set_column(place, field, column)
    return table
