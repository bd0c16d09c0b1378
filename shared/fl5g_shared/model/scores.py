"""How well verdicts match labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.schema import BENIGN, CLASSES, NO_VERDICT

_ATTACKS = np.arange(len(CLASSES)) != BENIGN


@dataclass(frozen=True, eq=False)
class Scores:
    confusion: NDArray[np.int64]  # a row for each label, a column for each verdict
    no_verdict: int = 0  # rows that are in no other figure

    @classmethod
    def of(cls, truth: NDArray[Any], predicted: NDArray[Any]) -> Self:
        cells = (truth.astype(np.intp) * len(CLASSES) + predicted.astype(np.intp))[predicted != NO_VERDICT]
        confusion = np.bincount(cells, minlength=len(CLASSES) ** 2).reshape(len(CLASSES), -1)
        return cls(confusion, len(truth) - len(cells))

    @classmethod
    def pooled(cls, parts: Iterable[Self]) -> Self:
        return sum(parts, cls(np.zeros((len(CLASSES), len(CLASSES)), np.int64)))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.confusion + other.confusion, self.no_verdict + other.no_verdict)

    @property
    def rows(self) -> int:
        return int(self.confusion.sum())

    @property
    def accuracy(self) -> float:
        return _share(self.confusion.trace(), self.rows) or 0.0

    @property
    def recall(self) -> dict[str, float]:
        """For each class that occurs among the labels."""
        rows = enumerate(self.confusion)
        return {CLASSES[label]: float(row[label] / row.sum()) for label, row in rows if row.any()}

    @property
    def balanced_accuracy(self) -> float:
        return _share(sum(self.recall.values()), len(self.recall)) or 0.0

    @property
    def macro_f1(self) -> float:
        """The mean over the classes that occur among the labels."""
        return self._mean_f1(np.sign(self.confusion.sum(axis=1)))

    @property
    def weighted_f1(self) -> float:
        return self._mean_f1(self.confusion.sum(axis=1))

    @property
    def false_alarm_rate(self) -> float | None:
        """The share of Benign rows given an attack class."""
        return _share(self.confusion[BENIGN, _ATTACKS].sum(), self.confusion[BENIGN].sum())

    @property
    def attack_recall(self) -> float | None:
        """The share of attack rows given an attack class, be it the right one or not."""
        attacks = self.confusion[_ATTACKS]
        return _share(attacks[:, _ATTACKS].sum(), attacks.sum())

    def to_dict(self) -> dict[str, Any]:
        names = ("rows", "accuracy", "balanced_accuracy", "macro_f1", "weighted_f1", "attack_recall")
        figures = {name: getattr(self, name) for name in (*names, "false_alarm_rate", "recall")}
        if self.no_verdict and not self.rows:
            figures |= dict.fromkeys(names[1:])
        figures["no_verdict"] = self.no_verdict
        return {**figures, "classes": list(CLASSES), "confusion": self.confusion.tolist()}

    def _mean_f1(self, importance: NDArray[Any]) -> float:
        labelled_or_predicted = self.confusion.sum(axis=0) + self.confusion.sum(axis=1)
        f1 = 2 * self.confusion.diagonal() / np.maximum(labelled_or_predicted, 1)
        return _share((f1 * importance).sum(), importance.sum()) or 0.0


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
