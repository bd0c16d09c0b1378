"""Where the marks of the two charts go. Positions are percentages of the plot, from its top left."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fl5g_coordinator.training.history import RoundRecord
from fl5g_shared.rules.attacks import KINDS


class Bar(NamedTuple):
    x: float
    y: float
    height: float
    kind: str
    incidents: int
    start: float


class Timeline(NamedTuple):
    bars: list[Bar]
    width: float  # of a bar
    top: int  # the count at the top of the plot
    totals: dict[str, int]
    start: float
    end: float


class Point(NamedTuple):
    x: float
    y: float
    record: RoundRecord


class AccuracyChart(NamedTuple):
    points: list[Point]
    floor: float  # the accuracy at the bottom of the plot; the top is 1


def timeline(counts: Sequence[Counter[str]], start: float, end: float) -> Timeline:
    """Stacked bars."""
    top = 2 * _round_up(max(bucket.total() for bucket in counts) / 2)
    bars, totals, step = [], Counter[str](), 100 / len(counts)
    for index, bucket in enumerate(counts):
        y, began = 100.0, start + index * (end - start) / len(counts)
        for kind, count in bucket.items():
            if count:
                y -= (height := 100 * count / top)
                bars.append(
                    Bar(round((index + 0.1) * step, 2), round(y, 2), round(height, 2), kind, count, began)
                )
                totals[kind] += count
    in_order = {kind: totals[kind] for kind in (*KINDS, "other") if totals[kind]}
    return Timeline(bars, round(0.8 * step, 2), top, in_order, start, end)


def accuracy(rounds: Sequence[RoundRecord]) -> AccuracyChart:
    scored = [(record, record.accuracy) for record in rounds if record.accuracy is not None]
    depth = min(100, _round_up(100 * (1 - min((share for _, share in scored), default=0)))) / 100
    points = [
        Point(round(100 * (index + 0.5) / len(scored), 2), round(100 * (1 - share) / depth, 2), record)
        for index, (record, share) in enumerate(scored)
    ]
    return AccuracyChart(points, 1 - depth)


def _round_up(value: float) -> int:
    """To a round whole number, of at least 1."""
    power: int = 10 ** math.floor(math.log10(max(value, 1)))
    return next(factor * power for factor in (1, 2, 3, 4, 5, 6, 8, 10) if factor * power >= value)
