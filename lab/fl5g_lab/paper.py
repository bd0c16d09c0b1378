"""The `paper` profile: the publication's preparation of every feature column, under the labels as released.

Its features include Seq and Offset, which are positions in a file, so it is for study and never for a stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.label_map import SHIPPED, LabelMap
from fl5g_shared.flows.memory import InMemory, Input
from fl5g_shared.flows.reader import Skipped, read_flows, usable_batches
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.model import ModelInfo
from fl5g_shared.model.weights import Moments, Scaling
from fl5g_shared.training.dataset import vector_ids

NUMBERS = (
    *("Seq", "Dur", "RunTime", "Mean", "Sum", "Min", "Max", "sTos", "dTos", "sTtl", "dTtl", "sHops", "dHops"),
    *("TotPkts", "SrcPkts", "DstPkts", "TotBytes", "SrcBytes", "DstBytes", "Offset", "sMeanPktSz"),
    *("dMeanPktSz", "Load", "SrcLoad", "DstLoad", "Loss", "SrcLoss", "DstLoss", "pLoss", "SrcGap", "DstGap"),
    *("Rate", "SrcRate", "DstRate", "SrcWin", "DstWin", "sVid", "dVid", "SrcTCPBase", "DstTCPBase"),
    *("TcpRtt", "SynAck", "AckDat"),
)
FLAGS = "Flgs"  # in BTS_1.csv and BTS_2.csv, but not in Combined.csv
WORDS = ("Proto", "sDSb", "dDSb", "Cause", "State", FLAGS)
MAX_CATEGORIES = 200
MAX_NUMBER = 1e15


@dataclass(frozen=True, eq=False)
class PaperRows:
    flows: Flows
    numbers: Matrix  # a column for each of NUMBERS; NaN where blank
    words: pa.Table  # a column for each of WORDS; "" where blank

    def __len__(self) -> int:
        return len(self.flows)

    @property
    def labels(self) -> NDArray[np.int8]:
        return self.flows.label

    def take(self, rows: NDArray[Any]) -> Self:
        """The rows at some indices or under a mask."""
        indices = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        return type(self)(self.flows.take(indices), self.numbers[indices], self.words.take(indices))

    def distinct(self) -> Self:
        """Without the rows that repeat an earlier one in every feature and in the label."""
        codes = [pc.index_in(column, column.unique()).to_numpy() for column in self.words.columns]
        whole = np.column_stack([self.numbers, *(code.astype(np.float32) for code in codes), self.labels])
        return self.take(np.sort(np.unique(vector_ids(whole), return_index=True)[1]))


def read_paper(
    paths: Sequence[Input], skipped: Skipped | None = None, labels: LabelMap = SHIPPED
) -> PaperRows:
    flows, numbers, words = [], [], []
    for path in paths:
        for parsed in usable_batches(read_flows(path, _columns_of(path), labels), str(path), skipped):
            if parsed.extra is not None:
                flows.append(parsed.flows)
                columns = np.column_stack([parsed.extra[name].to_numpy() for name in NUMBERS])
                numbers.append(columns.clip(-MAX_NUMBER, MAX_NUMBER).astype(np.float32))
                words.append(pa.table({name: _words(parsed.extra, name) for name in WORDS}))
    return PaperRows(Flows.concat(flows), np.concatenate(numbers), pa.concat_tables(words))


def _columns_of(path: Input) -> dict[str, pa.DataType]:
    if not isinstance(path, InMemory) and not Path(path).is_file():
        raise InputError(f"{path}: the paper profile reads its input twice, so it needs a file")
    columns = dict.fromkeys(NUMBERS, pa.float64()) | dict.fromkeys(WORDS, pa.string())
    try:
        next(read_flows(path, {FLAGS: pa.string()}))
    except InputError:  # any error but the lack of this column comes up again in the full read
        del columns[FLAGS]
    return columns


def _words(table: pa.Table, name: str) -> Any:
    if name not in table.column_names:
        return pa.repeat("", len(table))
    return pc.utf8_trim_whitespace(table[name].cast(pa.string()).fill_null(""))


@dataclass(frozen=True)
class PaperEncoding:
    """Mean imputation, one-hot encoding and standard scaling. A model file holds all that defines it."""

    features: tuple[str, ...]  # NUMBERS, then a name such as "Proto=udp" for each category
    scaling: Scaling

    @classmethod
    def fit(cls, stations: Sequence[PaperRows]) -> Self:
        """Agree on an encoding from each station's training rows. Only categories, sums and counts meet."""
        features = (*NUMBERS, *(f"{name}={word}" for name in WORDS for word in _categories(stations, name)))
        imputing = cls(features, Scaling.pooled([Moments.of(rows.numbers) for rows in stations]))
        return cls(features, Scaling.pooled([Moments.of(imputing.encode(rows)) for rows in stations]))

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(profile="paper", features=self.features)

    def encode(self, rows: PaperRows) -> Matrix:
        """Unscaled features. A blank number becomes the training mean; an unseen category sets no column."""
        x = np.empty((len(rows), len(self.features)), np.float32)
        means = np.array(self.scaling.mean[: len(NUMBERS)], np.float32)
        x[:, : len(NUMBERS)] = np.where(np.isnan(rows.numbers), means, rows.numbers)
        for column, feature in enumerate(self.features[len(NUMBERS) :], len(NUMBERS)):
            name, _, word = feature.partition("=")
            x[:, column] = pc.equal(rows.words[name], word).to_numpy()
        return x

    def oversampled(self, x: Matrix, y: NDArray[Any], seed: int) -> tuple[Matrix, NDArray[Any]]:
        """SMOTE on unscaled features, with neighbours found among the scaled ones."""
        from fl5g_lab.training import balance  # scoring a model needs no `train` extra

        x, y = balance(self.scaling.apply(x), y, seed, smote=True)
        x *= np.array(self.scaling.scale, np.float32)
        x += np.array(self.scaling.mean, np.float32)
        return x, y


def _categories(stations: Sequence[PaperRows], name: str) -> list[str]:
    words = {word for rows in stations for word in rows.words[name].unique().to_pylist()} - {""}
    if len(words) > MAX_CATEGORIES:
        raise InputError(f"{name} has {len(words)} different values; the limit is {MAX_CATEGORIES}")
    return sorted(words)
