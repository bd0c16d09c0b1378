"""Flow records that a program holds in memory: a pandas frame or an Arrow table, in any layout."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.errors import InputError
from fl5g_shared.flows.arrow import check_type, plain, with_tunnel_types
from fl5g_shared.flows.batch import UNCORRECTED_LABEL, Flows
from fl5g_shared.flows.decoding import ParsedBatch, decode_with_tunnels
from fl5g_shared.flows.header import column_names, tunnel_columns, used_columns
from fl5g_shared.flows.headerless import implied_header
from fl5g_shared.sessions.events import Event

BATCH_ROWS = 16_384
ROW = "fl5g row"  # in each batch's `extra`: the flows' positions in the table, from 0
SESSIONS = "PfcpEvents"  # a column of JSON: what a capture told of sessions, ahead of that row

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
        whole, extra = with_tunnel_types(_with_names(self.table.flatten())), dict(extra or {})
        # pandas.json_normalize makes a column of each of Suricata's hundreds of counters.
        whole = whole.drop_columns([name for name in whole.column_names if name.startswith("stats.")])
        wanted = (*extra, *tunnel_columns(whole.schema))
        layout, _ = column_names(whole.column_names, wanted)
        table = whole.select(list(used_columns(whole.column_names, wanted)))
        for field in table.schema:
            check_type(field)
        for start in range(0, len(table), BATCH_ROWS):
            part = table.slice(start, BATCH_ROWS)
            columns = [_without_blanks(plain(one.combine_chunks()), layout.blanks) for one in part.columns]
            rows = np.arange(start, start + len(part), dtype=np.int64)
            batch = pa.record_batch([*columns, rows], [*part.column_names, ROW])
            parsed = decode_with_tunnels(batch, extra | {ROW: pa.int64()})
            errors = {start + row: why for row, why in parsed.errors.items()}
            yield replace(parsed, errors=errors, sessions=_events(whole.slice(start, BATCH_ROWS)))


Input = Path | str | InMemory


def table_of(batches: Sequence[ParsedBatch]) -> pa.Table:
    """One table from which `InMemory` reads the same flows, labels and sessions again."""
    filled = [parsed for parsed in batches if len(parsed.flows)]
    parts = [parsed.flows for parsed in filled]
    if not all(flows.uncorrected for flows in parts):  # one table has one kind of label
        parts = [flows.corrected()[0] for flows in parts]
    flows = Flows.concat(parts)
    table = pa.Table.from_batches([flows.to_arrow()])
    if any(parsed.unknown_labels for parsed in filled):
        name = UNCORRECTED_LABEL if flows.uncorrected else "Class"
        texts = (pa.nulls(len(one.flows)) if one.label_text is None else one.label_text for one in filled)
        unknown = pa.chunked_array([text.cast(pa.string()) for text in texts])
        labels = pc.coalesce(unknown, table[name].cast(pa.string())).dictionary_encode()
        table = table.set_column(table.schema.get_field_index(name), name, labels)
    events: dict[int, list[Event]] = {}
    for parsed, end in zip(batches, accumulate(len(parsed.flows) for parsed in batches), strict=True):
        if parsed.sessions:
            events.setdefault(min(end - len(parsed.flows), len(flows) - 1), []).extend(parsed.sessions)
    if events:
        places = pc.index_in(np.arange(len(flows)), pa.array(list(events)))
        written = pa.array([msgspec.json.encode(some).decode() for some in events.values()])
        table = table.append_column(SESSIONS, written.take(places))
    return table


def _events(table: pa.Table) -> list[Event]:
    cells = table[SESSIONS].drop_null().to_pylist() if SESSIONS in table.column_names else ()
    try:
        return [event for cell in cells for event in msgspec.json.decode(cell, type=list[Event])]
    except (msgspec.DecodeError, TypeError) as error:
        raise InputError(f"the column {SESSIONS} is not as `fl5g.read` wrote it: {error}") from error


def _with_names(table: pa.Table) -> pa.Table:
    """Put right what pandas makes of Zeek's header, and of a data set's lack of one."""
    names = table.column_names
    if names[:1] == ["#fields"]:
        return table.rename_columns([*names[1:], ""])
    if len(table) and names and re.fullmatch(r"[\d.]+", names[0]):
        cells = (column[0].as_py() for column in table.columns)
        line = ",".join(
            f"{cell:.15g}" if isinstance(cell, float | int) else str(cell or "") for cell in cells
        )
        if header := implied_header(line.encode()):
            implied = header.decode().split(",")
            return table.select(range(len(implied))).rename_columns(implied)
    return table


def _without_blanks(column: pa.Array, blanks: Sequence[str]) -> pa.Array:
    if column.type not in (pa.string(), pa.large_string()):
        return column
    return pc.if_else(pc.is_in(column, pa.array(blanks, column.type)), None, column)


def _array(column: Any) -> pa.Array:
    """A column of mixed types becomes text, as it was in its file."""
    try:
        array = pa.array(column, from_pandas=True)
    except _UNCONVERTED:
        return pa.array(list(map(str, column)), pa.string(), mask=np.asarray(column.isna()))
    if pa.types.is_duration(array.type):
        return pa.array(column.dt.total_seconds(), from_pandas=True)
    return array
