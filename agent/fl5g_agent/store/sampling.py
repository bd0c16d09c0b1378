"""Which flows to keep when there is not room for all: priority sampling, where the lowest numbers are kept.

Half of the capacity goes to distinct feature vectors, whose priority is their hash, so that one repeated
vector cannot push out the variety. The rest goes to flows, whose priority is random, so that a common vector
stays common. The numbers grow with age, so that new traffic slowly replaces old.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.batch import MEASURES, NUMBERS, Flows
from fl5g_shared.flows.schema import CLASSES

HALF_LIFE = 7 * 86400  # a flow of this age has half the chance of a new one

_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 2**64) for n in range(len(NUMBERS) + 2)], np.uint64)
_OLDEST = 100  # half-lives


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """Flows, each with the time at which it arrived and its random priority from 0 to 1."""

    flows: Flows
    arrived: NDArray[np.float64]
    priority: NDArray[np.float64]

    @classmethod
    def of(cls, flows: Flows, now: float) -> Self:
        return cls(flows, np.full(len(flows), now, np.float64), np.random.default_rng().random(len(flows)))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) <= 1:
            return parts[0] if parts else cls(Flows.of(0), np.empty(0), np.empty(0))
        return cls(
            Flows.concat([part.flows for part in parts]),
            np.concatenate([part.arrived for part in parts]),
            np.concatenate([part.priority for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.priority)

    def take(self, rows: slice | NDArray[Any]) -> Self:
        return type(self)(self.flows.take(rows), self.arrived[rows], self.priority[rows])

    def labelled(self, class_name: str) -> Self:
        return type(self)(self.flows.labelled(CLASSES.index(class_name)), self.arrived, self.priority)


class Thresholds(NamedTuple):
    """The priorities above which a new flow, or a new vector, would not have been kept."""

    flow: float = 1.0
    vector: float = 1.0


def downsample(sample: Sample, capacity: int, now: float) -> tuple[Sample, Thresholds]:
    """At most `capacity` of the flows, in their order."""
    if len(sample) <= capacity:
        return sample, Thresholds()
    ageing = np.exp2(np.clip((now - sample.arrived) / HALF_LIFE, 0, _OLDEST))
    priorities = sample.priority * ageing
    by_priority = priorities.argsort()
    hashes = vector_hashes(sample.flows)
    vectors = by_priority[np.unique(hashes[by_priority], return_index=True)[1]]
    vector_priorities = hashes[vectors] / 2.0**64 * ageing[vectors]
    ranking = vector_priorities.argsort()
    half = capacity // 2
    kept = np.zeros(len(sample), np.bool_)
    kept[vectors[ranking[:half]]] = True
    others, places = by_priority[~kept[by_priority]], capacity - min(half, len(vectors))
    kept[others[:places]] = True
    vector_threshold = vector_priorities[ranking[half]] if len(vectors) > half else 1.0
    return sample.take(kept), Thresholds(float(priorities[others[places]]), float(vector_threshold))


def fair_share(sizes: Sequence[int], capacity: int) -> int:
    """The largest size to which the biggest can be cut so that all fit. Smaller ones lose nothing."""
    for done, size in enumerate(sorted(sizes)):
        share = capacity // (len(sizes) - done)
        if size > share:
            return share
        capacity -= size
    return max(sizes, default=0)


def vector_hashes(flows: Flows) -> NDArray[np.uint64]:
    """Equal for flows that differ only in time, addresses, ports and label, which the model does not see."""
    codes = flows.proto.astype(np.uint64) << 16 | flows.state.astype(np.uint64) << 8
    return _hash(flows.numbers[: len(MEASURES)], codes | flows.cause.astype(np.uint64))


def flow_hashes(flows: Flows) -> NDArray[np.uint64]:
    """Equal for two records of the same flow within this batch, whatever their labels."""
    addresses = [column.dictionary_encode().indices.to_numpy() for column in (flows.src, flows.dst)]
    return _hash(np.vstack([flows.numbers[len(MEASURES) :], *addresses]), vector_hashes(flows))


def _hash(numbers: NDArray[np.float64], seed: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = numbers.view(np.uint64)
    folded = bits >> 32  # a round number's low bits are all zero
    folded ^= bits
    hashes: NDArray[np.uint64] = np.einsum("c,cn->n", _MULTIPLIERS[1 : len(bits) + 1], folded)
    hashes += seed * _MULTIPLIERS[-1]
    hashes ^= hashes >> 32
    hashes *= _MULTIPLIERS[0]
    return hashes
