"""A layout: how one tool's columns map onto the flow schema."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_shared.flows.batch import ADDRESSES, CODES, NUMBERS, UNCORRECTED_LABEL
from fl5g_shared.flows.schema import Missing

WORDS = pa.dictionary(pa.int32(), pa.string())
FLOATS, PORTS = pa.float64(), pa.int64()
TYPES = {
    **{name: PORTS if name.endswith("port") else FLOATS for name in NUMBERS},
    **dict.fromkeys(ADDRESSES, pa.string()),
    **dict.fromkeys(CODES, WORDS),
}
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
    needed: tuple[str, ...]  # once renamed; they also tell the layouts apart
    renamed: Mapping[str, str] = field(default_factory=dict)  # to the schema's names, or to those in `own`
    own: Mapping[str, pa.DataType] = field(default_factory=dict)  # further columns, for `convert`
    convert: Callable[[Columns], None] | None = None  # None only for whole Argus records

    @functools.cached_property
    def types(self) -> dict[str, pa.DataType]:
        return TYPES | dict(self.own)

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """The name that a column is read under, by its bare name in the file."""
        usual = {bare(name): name for name in (*self.types, UNCORRECTED_LABEL)}
        return usual | {bare(written): name for written, name in self.renamed.items()}


def bare(name: str) -> str:
    return re.sub(r"[\s_.'\"-]", "", name).lower()


def floats(columns: Columns, name: str) -> NDArray[np.float64]:
    """A column of numbers, with NaN for a blank."""
    column = columns[name]
    return np.asarray(column if isinstance(column, np.ndarray) else column.to_numpy(False), np.float64)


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
