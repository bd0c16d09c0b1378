"""A layout: how one tool's columns map onto the flow schema."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_shared.flows.batch import ADDRESSES, CODES, NUMBERS, UNCORRECTED_LABEL
from fl5g_shared.flows.schema import Missing, missing_code

WORDS = pa.dictionary(pa.int32(), pa.string())
FLOATS, PORTS = pa.float64(), pa.int64()
TYPES = {
    **{name: PORTS if name.endswith("port") else FLOATS for name in NUMBERS},
    **dict.fromkeys(ADDRESSES, pa.string()),
    **dict.fromkeys(CODES, WORDS),
}
# Where other data sets keep their labels. IoT-23 has spaces for tabs between its last three columns.
OTHER_LABELS = ("Label", "DetailedLabel", "Category", "Subcategory", "TunnelParentsLabelDetailedLabel")
GROUPS = {
    Missing.TTL: ("sTtl", "dTtl"),
    Missing.WINDOW: ("SrcWin", "DstWin"),
    Missing.TIMING: ("SynAck", "AckDat"),
    Missing.STATE: ("State",),
    Missing.CAUSE: ("Cause",),
}

# By our names and a layout's own. Arrow arrays going in; numbers and codes may come out as NumPy's.
Columns = dict[str, pa.Array | NDArray[np.float64] | NDArray[np.int8]]


@dataclass(frozen=True, eq=False)
class Layout:
    """`convert` changes the columns in place, row for row. A group that it leaves out counts as missing."""

    name: str
    needed: tuple[str, ...]  # once renamed; they also tell the layouts apart. "A|B" is either
    renamed: Mapping[str, str] = field(default_factory=dict)  # to the schema's names, or to those in `own`
    own: Mapping[str, pa.DataType] = field(default_factory=dict)  # further columns, for `convert`
    convert: Callable[[Columns], None] | None = None  # None only for whole Argus records
    signs: tuple[str, ...] = ()  # if given, the file must also have one of these columns, as it names them
    trailer: re.Pattern[bytes] | None = None  # lines that are no records, and no errors
    one_way: bool = False  # the two directions of a flow come as two records
    blanks: tuple[str, ...] = ("",)  # how its text spells a cell without a value
    flows_are: tuple[str, str] | None = None  # a column and a word; a record with another word is passed over
    some_lack: int = 0  # bits of `Missing` that its tool leaves out of some records only

    @functools.cached_property
    def types(self) -> dict[str, pa.DataType]:
        return TYPES | dict.fromkeys(OTHER_LABELS, WORDS) | dict(self.own)

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """The name that a column is read under, by its bare name in the file."""
        usual = {bare(name): name for name in (*self.types, UNCORRECTED_LABEL)}
        return usual | {bare(written): name for written, name in self.renamed.items()}


def bare(name: str) -> str:
    return re.sub(r"[\s_.'\"-]", "", name).lower()


def is_time(name: str) -> bool:
    """Such a column of numbers may also be given as dates and times."""
    return name.endswith("Time")


def floats(columns: Columns, name: str) -> NDArray[np.float64]:
    """A column of numbers, with NaN for a blank."""
    column = columns[name]
    return np.asarray(column if isinstance(column, np.ndarray) else column.to_numpy(False), np.float64)


def mark(columns: Columns, group: Missing, rows: NDArray[np.bool_]) -> None:
    """Add a group to what these rows lack."""
    told = columns.get("Missing", np.zeros(len(rows), np.int8))
    codes = told if isinstance(told, np.ndarray) else coded(told, missing_code)
    columns["Missing"] = codes.astype(np.int8) | rows * np.int8(group)


def coded(column: pa.DictionaryArray, code: Callable[[str], int]) -> NDArray[np.int8]:
    """A code for each word. Python sees only the distinct ones."""
    table = np.array(
        [*(code((word or "")[:64]) for word in column.dictionary.to_pylist()), code("")], np.int8
    )
    indices = (
        column.indices.cast(pa.int32()).fill_null(len(table) - 1) if column.null_count else column.indices
    )
    codes: NDArray[np.int8] = table.take(indices.to_numpy())
    return codes
