"""From an Arrow table under Argus's column names to checked flows."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl5g_shared.errors import InputError
from fl5g_shared.flows import cells
from fl5g_shared.flows.arrow import plain
from fl5g_shared.flows.batch import (
    ADDRESSES,
    CODES,
    COUNTS,
    MEASURES,
    NUMBERS,
    UNCORRECTED_LABEL,
    Flows,
    spelt,
)
from fl5g_shared.flows.cells import RowError
from fl5g_shared.flows.header import column_names, tunnel_columns
from fl5g_shared.flows.label_text import other_labels, tidied
from fl5g_shared.flows.layouts.argus import WHOLE
from fl5g_shared.flows.layouts.argus_states import read_state
from fl5g_shared.flows.layouts.layout import FLOATS, GROUPS, PORTS, TYPES, WORDS, Columns, Layout, is_time
from fl5g_shared.flows.schema import (
    UNKNOWN_LABEL,
    UNLABELLED,
    Missing,
    Proto,
    State,
    cause_code,
    class_code,
    handshake_code,
    missing_code,
    proto_code,
)
from fl5g_shared.sessions.events import Event

MAX_ADDRESS_BYTES = 64

_TCP = int(Proto.TCP)
_SPECIAL = UNKNOWN_LABEL  # in any row of codes: an unknown label, a management record, or one side's flags
_NUMBERED = _SPECIAL - 1  # a number in place of a word
_INT8_WORDS, _MAX_INT8_WORDS = pa.dictionary(pa.int8(), pa.string()), 128
_MAXIMA = {"sTtl": 255, "dTtl": 255, "StartTime": 1e11, "Sport": 65535, "Dport": 65535}
_LIMITS = np.array([[_MAXIMA.get(name, 1e15)] for name in NUMBERS])
_NUMBER_COLUMNS = list(range(len(NUMBERS)))
_NUMBERED_WORDS = RowError(
    "State or Cause is a category number, as in a label-encoded copy", format_error=True
)
_INTEGER_ROWS = slice(NUMBERS.index("SrcPkts"), NUMBERS.index("DstBytes") + 1)
_SCALED_SAMPLE, _SCALED_ROWS, _SCALED_SHARE = 256, 3, 0.05
_MAPPED = r"(?i)^[0:]*:ffff:"
_MAPPED_DOTTED = _MAPPED + r"(\d+\.\d+\.\d+\.\d+)$"
_MAPPED_HEX = _MAPPED + r"(?P<high>[0-9a-f]{1,4}):(?P<low>[0-9a-f]{1,4})$"


@dataclass(frozen=True, slots=True)
class ParsedBatch:
    """The good flows in a block of input, with its bad rows and management records."""

    flows: Flows
    errors: Mapping[int, RowError] = field(default_factory=dict)  # by row, or by line in text
    unknown_labels: int = 0  # such flows are kept, unlabelled
    management: Flows | None = None  # Argus's reports on itself
    extra: pa.Table | None = None  # further columns that the caller asked for
    sessions: Sequence[Event] = ()  # from a capture's PFCP, ahead of the flows that they bear on
    layout: Layout = WHOLE
    label_text: pa.DictionaryArray | None = None  # for each flow, a label that has no class yet, or null
    passed_over: Mapping[str, int] = field(default_factory=dict)  # records that are no flows, by their kind

    @property
    def rejected(self) -> int:
        return len(self.errors)


def decode_table(
    table: pa.Table | pa.RecordBatch, extra: Mapping[str, pa.DataType] | None = None
) -> ParsedBatch:
    """Decode columns in any order, letter case and sensible type. The inverse of `Flows.to_arrow`."""
    extra = extra or {}
    layout, names = _cached_column_names(tuple(table.schema.names), tuple(extra))
    return decode_columns(dict(zip(names, table.columns, strict=True)), layout, extra)


def decode_columns(given: dict[str, Any], layout: Layout, extra: Mapping[str, pa.DataType]) -> ParsedBatch:
    """Decode columns that have the names which their layout gives them."""
    if not layout.flows_are or layout.flows_are[0] not in given:
        return _decode_flows(given, layout, extra)
    name, word = layout.flows_are
    given = dict(given)
    kinds = _as_type(name, given.pop(name), WORDS, {}).cast(pa.string())
    is_flow = pc.equal(kinds, word).fill_null(True)
    if not is_flow.false_count:
        return _decode_flows(given, layout, extra)
    rows = pc.indices_nonzero(is_flow).to_numpy()
    parsed = _decode_flows({name: plain(column).take(rows) for name, column in given.items()}, layout, extra)
    others, counts = kinds.filter(pc.invert(is_flow)).value_counts().flatten()
    return replace(
        parsed,
        errors={int(rows[row]): why for row, why in parsed.errors.items()},
        passed_over=dict(zip(others.to_pylist(), counts.to_pylist(), strict=True)),
    )


def _decode_flows(given: dict[str, Any], layout: Layout, extra: Mapping[str, pa.DataType]) -> ParsedBatch:
    size, uncorrected = len(given[layout.needed[0]]), "Class" not in given and UNCORRECTED_LABEL in given
    if uncorrected:
        given["Class"] = given[UNCORRECTED_LABEL]
    errors: dict[int, RowError] = {}
    types = dict(extra) | layout.types
    columns = {
        name: _as_type(name, given[name], kind, errors) for name, kind in types.items() if name in given
    }
    if layout.convert:
        layout.convert(columns)
        _mark_missing(columns, size)
    whole = {
        name: _as_array(name, columns[name]) if name in columns else pa.nulls(size, types[name])
        for name in (*TYPES, *extra)
    }
    parsed = decode_typed(pa.record_batch(whole), uncorrected, tuple(extra), errors, other_labels(columns))
    return replace(parsed, layout=layout)


def _mark_missing(columns: Columns, size: int) -> None:
    """A group counts whole or not at all."""
    told = columns.get("Missing", 0)
    missing = np.full(size, _codes(told, missing_code) if isinstance(told, pa.Array) else told, np.int8)
    for group, names in GROUPS.items():
        if not all(name in columns for name in names):
            missing |= int(group)
            for name in names:
                columns.pop(name, None)
    columns["Missing"] = missing
    columns.setdefault("Cause", np.zeros(size, np.int8))


def _as_array(name: str, column: Any) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column
    return spelt(name, column) if name in CODES else pa.array(column)


def decode_with_tunnels(
    table: pa.Table | pa.RecordBatch, extra: Mapping[str, pa.DataType] | None = None
) -> ParsedBatch:
    """As `decode_table`, and the flows keep their tunnels if the table has them."""
    tunnelled = tunnel_columns(table.schema)
    parsed = decode_table(table, {**tunnelled, **extra} if extra else tunnelled)
    if not tunnelled or parsed.extra is None or not len(parsed.flows):
        return parsed
    (tunnels,) = parsed.extra.select(list(tunnelled)).combine_chunks().to_batches()
    if _too_long(tunnels["TunnelSrc"]) or _too_long(tunnels["TunnelDst"]):
        raise InputError("a tunnel's address is too long")
    more = parsed.extra.select(list(extra)) if extra else None
    return replace(parsed, flows=replace(parsed.flows, tunnels=tunnels), extra=more)


def decode_typed(
    batch: pa.RecordBatch,
    uncorrected: bool,
    extra: tuple[str, ...] = (),
    errors: dict[int, RowError] | None = None,
    label_text: pa.DictionaryArray | None = None,
) -> ParsedBatch:
    """Decode a batch that begins with the columns of TYPES, in that order. This is the stream's hot path."""
    size = batch.num_rows
    more = pa.Table.from_batches([batch.select(extra)]) if extra else None
    if not size:
        return ParsedBatch(Flows.of(0), extra=more)
    numbers = np.asarray(batch.select(_NUMBER_COLUMNS).to_tensor(null_to_nan=True, row_major=False)).T
    src, dst = _addresses(batch.column(len(NUMBERS))), _addresses(batch.column(len(NUMBERS) + 1))
    codes = np.empty((len(CODES), size), np.int8)
    for row, code in enumerate(_CODERS):
        codes[row] = _codes(batch.column(len(NUMBERS) + len(ADDRESSES) + row), code)
    flows = Flows(numbers, codes, src, dst, uncorrected)
    wrong = (numbers < 0) | (numbers > _LIMITS)
    wrong[: len(COUNTS)] |= np.isnan(numbers[: len(COUNTS)])
    long = _too_long(src) + _too_long(dst)
    if errors or long or np.count_nonzero(wrong) or np.count_nonzero(codes <= _SPECIAL):
        if (unknown := flows.label == UNKNOWN_LABEL).any():
            written = tidied(batch.column(list(TYPES).index("Class")))
            label_text = None if written is None else pc.if_else(unknown, written, None).dictionary_encode()
        errors = dict.fromkeys(long, RowError("an address is too long")) | (errors or {})
        return _drop_bad_rows(ParsedBatch(flows, extra=more, label_text=label_text), wrong, errors)
    return ParsedBatch(flows, extra=more, label_text=label_text)


def refuse_scaled(flows: Flows) -> None:
    """Given the first flows of an input, refuse a copy that was prepared for machine learning."""
    with_handshake = flows.proto[flows["SynAck"] > 0]
    if len(with_handshake) >= _SCALED_ROWS and not np.count_nonzero(with_handshake == _TCP):
        raise InputError(
            "none of its flows with a TCP handshake has the Proto tcp: it seems to be a label-encoded copy. "
            "Give the records as Argus wrote them"
        )
    counts = flows.numbers[_INTEGER_ROWS, :_SCALED_SAMPLE]
    fractional = counts != np.floor(counts)
    if not np.count_nonzero(fractional):
        return
    if fractional.any(axis=0).sum() >= max(min(_SCALED_ROWS, len(flows)), _SCALED_SHARE * counts.shape[1]):
        raise InputError(
            f"its packet and byte counts are not whole, such as {counts[fractional][0]:g}: it seems to be a "
            "scaled copy. Give the records as Argus wrote them"
        )


def _drop_bad_rows(rows: ParsedBatch, wrong: NDArray[np.bool_], errors: dict[int, RowError]) -> ParsedBatch:
    """Separate the good flows from bad rows, empty rows and management records."""
    flows = replace(rows.flows, numbers=rows.flows.numbers.copy())
    is_management = flows.proto == _SPECIAL
    management = flows.take(is_management) if is_management.any() else None
    empty = np.isnan(flows.numbers).all(axis=0) & (flows.proto == 0)
    empty[list(errors)] = False
    for name, default in ("Sport", np.nan), ("Dport", np.nan), ("SynAck", 0), ("AckDat", 0):
        # Argus prints IPsec's SPI as a port, and a negative time for a handshake captured out of order.
        tolerated = wrong[NUMBERS.index(name)] & ((flows[name] < 0) | (name not in MEASURES))
        flows[name][tolerated] = default
        wrong[NUMBERS.index(name), tolerated] = False
    numbered = (flows.state == _NUMBERED) | (flows.cause == _NUMBERED)
    errors = errors | dict.fromkeys(np.flatnonzero(numbered).tolist(), _NUMBERED_WORDS)
    untold = flows.state == _SPECIAL
    flows.state[untold] = State.OTHER
    flows.missing[untold] |= int(Missing.STATE)
    bad = np.asarray(wrong.any(axis=0))
    bad[list(errors)] = True
    rejects = np.flatnonzero(bad & ~is_management & ~empty).tolist()
    errors = {row: errors.get(row) or _row_error(flows.numbers[:, row], wrong[:, row]) for row in rejects}
    good = ~(bad | is_management)
    unknown = flows.label == UNKNOWN_LABEL
    flows.label[unknown] = UNLABELLED
    more, text = (one if one is None else one.filter(good) for one in (rows.extra, rows.label_text))
    count = int(np.count_nonzero(unknown & good))
    return ParsedBatch(flows.take(good), errors, count, management, more, label_text=text)


def _row_error(numbers: NDArray[np.float64], wrong: NDArray[np.bool_]) -> RowError:
    column = int(wrong.argmax())
    value = numbers[column]
    return RowError(
        f"{NUMBERS[column]} is blank" if np.isnan(value) else f"{NUMBERS[column]} {value:g} is out of range"
    )


def _as_type(name: str, column: Any, kind: pa.DataType, errors: dict[int, RowError]) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if column.type == kind or _needs_no_cast(column, kind):
        return column
    try:
        if kind == WORDS:
            return column.cast(pa.string()).dictionary_encode()
        if kind == pa.string():
            return column.cast(kind)
        if pa.types.is_timestamp(column.type):
            return pc.divide(
                column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).cast(kind, safe=False), 1e6
            )
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return column.cast(pa.float64(), safe=False)
        read = cells.times if is_time(name) else cells.ports if name.endswith("port") else cells.numbers
        values, unread = read(column.cast(pa.string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise InputError(f"the column {name} cannot be of type {column.type}") from error
    for row, row_error in unread.items():
        errors.setdefault(row, RowError(f"{name}: {row_error.cause}", row_error.format_error))
    return pa.array(values, from_pandas=True)


def _needs_no_cast(column: pa.Array, kind: pa.DataType) -> bool:
    """The types of `Flows.to_arrow` need no cast."""
    if column.type == _INT8_WORDS:
        return bool(kind == WORDS and len(column.dictionary) < _MAX_INT8_WORDS)
    return bool(column.type == FLOATS and kind == PORTS)


def _addresses(column: pa.StringArray) -> pa.StringArray:
    if column.null_count:
        column = column.fill_null("")
    text = data.to_pybytes() if (data := column.buffers()[2]) else b""
    return _unmap_ipv4(pc.ascii_trim_whitespace(column) if b" " in text else column, text)


def _unmap_ipv4(column: pa.StringArray, text: bytes) -> pa.StringArray:
    """Turn a dual-stack exporter's `::ffff:10.0.0.1` or `::ffff:a00:1` into IPv4. `text` is the raw data."""
    if b":" not in text or b":ffff:" not in text.lower():
        return column
    column = pc.replace_substring_regex(column, _MAPPED_DOTTED, r"\1")
    groups = pc.extract_regex(column, _MAPPED_HEX)
    if groups.null_count == len(groups):
        return column
    octets = []
    for digits in groups.flatten():
        group = pc.binary_join_element_wise("0x", digits, "").cast(pa.int32())
        octets += [pc.shift_right(group, 8).cast(pa.string()), pc.bit_wise_and(group, 255).cast(pa.string())]
    return pc.coalesce(pc.binary_join_element_wise(*octets, "."), column)


def _too_long(column: pa.StringArray) -> list[int]:
    _, offsets, text = column.buffers()
    if not text or text.size <= MAX_ADDRESS_BYTES:
        return []
    ends = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    return [*np.flatnonzero(ends[1:] - ends[:-1] > MAX_ADDRESS_BYTES).tolist()]


def _codes(column: pa.DictionaryArray, code: Callable[[str], int]) -> NDArray[np.int8] | int:
    blanks = column.null_count
    if blanks == len(column):
        return code("")
    table = [code((word or "")[:64]) for word in column.dictionary.to_pylist()]
    if len(table) == 1 and not blanks:
        return table[0]
    indices = column.indices.fill_null(len(table)) if blanks else column.indices
    codes: NDArray[np.int8] = np.array([*table, code("")], np.int8).take(indices.to_numpy())
    return codes


def _proto(text: str) -> int:
    return _SPECIAL if text.strip().lower() == "man" else proto_code(text)


def _state(text: str) -> int:
    if _is_number(text):
        return _NUMBERED
    state, _ = read_state(text)
    return _SPECIAL if state is None else state


def _cause(text: str) -> int:
    return _NUMBERED if _is_number(text) else cause_code(text)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", text.strip()) is not None


def _label(text: str) -> int:
    return UNLABELLED if text.strip() in cells.BLANKS else class_code(text)


_CODERS = [
    functools.lru_cache(1024)(code) for code in (_proto, _state, _cause, _label, missing_code, handshake_code)
]
_cached_column_names = functools.lru_cache(16)(column_names)
