"""A batch of flow records, in columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from fl5g_shared.flows.schema import BENIGN, CLASSES, UNLABELLED, Cause, Handshake, Missing, Proto, State

COUNTS = ("Dur", "SrcPkts", "DstPkts", "SrcBytes", "DstBytes")
MEASURES = (*COUNTS, "sTtl", "dTtl", "SrcWin", "DstWin", "SynAck", "AckDat")
NUMBERS = (*MEASURES, "StartTime", "Sport", "Dport")
OPTIONAL_CODES = ("Missing", "Handshake")  # 0 for a whole Argus record
CODES = ("Proto", "State", "Cause", "Class", *OPTIONAL_CODES)
ADDRESSES = ("SrcAddr", "DstAddr")
UNCORRECTED_LABEL = "Attack Type"
# The GTP-U tunnel that a flow's source sent through. What is not known is null.
TUNNEL = pa.schema(
    {
        "TunnelSrc": pa.string(),
        "TunnelDst": pa.string(),
        "TEID": pa.uint32(),
        "QFI": pa.uint8(),
        "Uplink": pa.bool_(),
    }
)

_NUMBER_ROW = {name: row for row, name in enumerate(NUMBERS)}
_PAIRED = np.int8(Cause.PAIRED)
_SPELLINGS = (
    [proto.name.lower().replace("icmp6", "ipv6-icmp") for proto in Proto],
    [state.name.replace("ERROR", "UR") for state in State],
    [cause.name.title() for cause in Cause],
    [*CLASSES, ""],
    [Missing(groups).spelling for groups in range(2 ** len(Missing))],
    ["", *(step.name.lower() for step in Handshake if step)],
)


@dataclass(frozen=True, slots=True, eq=False)
class Flows:
    """Flow records under Argus's column names: `flows["Dur"]`, `flows.proto`, `flows.src`.

    A blank number is NaN, never 0, and COUNTS are never blank. A blank address is "". StartTime is in seconds
    since 1970 where the input gave a date, and since midnight or the hour where it did not.
    """

    numbers: NDArray[np.float64]  # a row for each of NUMBERS
    codes: NDArray[np.int8]  # a row for each of CODES
    src: pa.StringArray
    dst: pa.StringArray
    uncorrected: bool = False  # the labels are 5G-NIDD's own, with their known error
    tunnels: pa.RecordBatch | None = None  # the columns of TUNNEL, if any flow may have one
    details: pa.RecordBatch | None = None  # further columns, from a meter that was asked for them; never sent

    @classmethod
    def of(cls, size: int, **columns: ArrayLike) -> Self:
        """Build flows from a value or an array for each named column; the rest are blank or 0."""
        unknown = columns.keys() - {*NUMBERS, *CODES, *ADDRESSES}
        if unknown:
            raise KeyError(f"not flow columns: {sorted(unknown)}")
        numbers = np.empty((len(NUMBERS), size))
        for row, name in enumerate(NUMBERS):
            numbers[row] = columns.get(name, 0 if name in COUNTS else np.nan)
        codes = np.empty((len(CODES), size), np.int8)
        for row, name in enumerate(CODES):
            codes[row] = columns.get(name, UNLABELLED if name == "Class" else 0)
        src, dst = (_strings(columns.get(name, ""), size) for name in ADDRESSES)
        return cls(numbers, codes, src, dst)

    @classmethod
    def concat(cls, batches: Sequence[Self]) -> Self:
        if len(batches) <= 1:
            return batches[0] if batches else cls.of(0)
        return cls(
            np.concatenate([batch.numbers for batch in batches], axis=1),
            np.concatenate([batch.codes for batch in batches], axis=1),
            pa.concat_arrays([batch.src for batch in batches]),
            pa.concat_arrays([batch.dst for batch in batches]),
            all(batch.uncorrected for batch in batches),
            _joined([batch.tunnels for batch in batches], batches),
            _joined([batch.details for batch in batches], batches),
        )

    def __len__(self) -> int:
        return int(self.codes.shape[1])

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        return self.numbers[_NUMBER_ROW[name], :]

    @property
    def proto(self) -> NDArray[np.int8]:
        return self.codes[0, :]

    @property
    def state(self) -> NDArray[np.int8]:
        return self.codes[1, :]

    @property
    def cause(self) -> NDArray[np.int8]:
        return self.codes[2, :]

    @property
    def label(self) -> NDArray[np.int8]:
        """An index into CLASSES, or UNLABELLED."""
        return self.codes[3, :]

    @property
    def missing(self) -> NDArray[np.int8]:
        """Bits of `Missing`."""
        return self.codes[4, :]

    @property
    def handshake(self) -> NDArray[np.int8]:
        return self.codes[5, :]

    def distinct(self) -> NDArray[np.bool_] | None:
        """Marks the rows that are not PAIRED, in which all traffic counts once. None if that is every row."""
        repeats: NDArray[np.bool_] = self.cause == _PAIRED
        return ~repeats if np.count_nonzero(repeats) else None

    def take(self, rows: slice | NDArray[Any]) -> Self:
        """The rows in a slice (not copied), at some indices, or under a mask."""
        columns = self.src, self.dst, self.tunnels, self.details
        if isinstance(rows, slice):
            numbers, codes = self.numbers[:, rows], self.codes[:, rows]
            src, dst, tunnels, details = (one if one is None else one[rows] for one in columns)
        else:
            indices = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
            numbers, codes = self.numbers.take(indices, axis=1), self.codes.take(indices, axis=1)
            chosen = pa.array(indices)
            src, dst, tunnels, details = (one if one is None else one.take(chosen) for one in columns)
        return type(self)(numbers, codes, src, dst, self.uncorrected, tunnels, details)

    def pieces(self, most: int) -> Iterator[Self]:
        """All the rows in order, so many at a time. A piece does not keep the others in memory."""
        for start in range(0, len(self), most):
            yield self if len(self) <= most else self.take(np.arange(start, min(start + most, len(self))))

    def labelled(self, label: ArrayLike) -> Self:
        """The same flows with these labels, which `corrected` leaves alone."""
        codes = self.codes.copy()
        codes[3] = label
        return replace(self, codes=codes, uncorrected=False)

    def mislabelled(self) -> NDArray[np.bool_]:
        """Marks the UDP flood that 5G-NIDD calls Benign at station 1, and UDPFlood at station 2."""
        if not self.uncorrected:
            return np.zeros(len(self), np.bool_)
        empty_datagrams = (self.proto == Proto.UDP) & (self["SrcBytes"] == 42 * self["SrcPkts"])
        unanswered = (self["DstPkts"] == 0) & (self["sTtl"] == 63)
        flood: NDArray[np.bool_] = (self.label == BENIGN) & empty_datagrams & unanswered
        return flood

    def corrected(self) -> tuple[Self, int]:
        """The flows with 5G-NIDD's label error put right, and how many labels that changed."""
        if not self.uncorrected:
            return self, 0
        wrong = self.mislabelled()
        return self.labelled(np.where(wrong, CLASSES.index("UDPFlood"), self.label)), int(wrong.sum())

    def to_arrow(self) -> pa.RecordBatch:
        """The flows in the form that `decoding.decode_table` reads back, for the wire and for storage."""
        names = (*CODES[:3], UNCORRECTED_LABEL if self.uncorrected else CODES[3], *OPTIONAL_CODES)
        columns = dict(zip(NUMBERS, map(pa.array, self.numbers), strict=True))
        for name, usual, codes in zip(names, CODES, self.codes, strict=True):
            if name not in OPTIONAL_CODES or codes.any():
                columns[name] = spelt(usual, codes)
        columns |= {"SrcAddr": self.src, "DstAddr": self.dst}
        if self.tunnels is not None:
            columns |= zip(TUNNEL.names, self.tunnels.columns, strict=True)
        return pa.record_batch(columns)


def spelt(name: str, codes: NDArray[np.int8]) -> pa.DictionaryArray:
    """The words for a row of CODES."""
    spellings = _SPELLINGS[CODES.index(name)]
    if name == "Missing":  # most of its many words would go unused
        used = np.flatnonzero(np.bincount(codes))
        codes, spellings = (
            used.searchsorted(codes).astype(np.int8),
            [spellings[code] for code in used] or [""],
        )
    return pa.DictionaryArray.from_arrays(np.where(codes < 0, np.int8(len(spellings) - 1), codes), spellings)


def _joined(parts: Sequence[pa.RecordBatch | None], batches: Sequence[Flows]) -> pa.RecordBatch | None:
    """Optional columns, with nulls for the batches that lack them."""
    schema = next((part.schema for part in parts if part is not None), None)
    if schema is None:
        return None
    return pa.concat_batches(
        pa.record_batch([pa.nulls(len(batch), kind) for kind in schema.types], schema)
        if part is None
        else part
        for part, batch in zip(parts, batches, strict=True)
    )


def _strings(values: Any, size: int) -> pa.StringArray:
    return pa.repeat(values, size) if isinstance(values, str) else pa.array(values, pa.string())
