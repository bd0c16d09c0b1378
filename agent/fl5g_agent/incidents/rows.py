"""Flows boiled down to the few whole numbers that incidents are judged on."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.addresses import hash_addresses
from fl5g_agent.incidents.traits import ANONYMOUS, PORTS, traits_of
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, Proto

Ints = NDArray[np.int32]
Mask = NDArray[np.bool_]

# SOURCE and TARGET are hashes. TIME is in milliseconds and wraps, so only differences mean anything. INSTANT
# tells a record from a copy of it. PACE is packets sent a second. PLACE is where `Recent` keeps the row.
SOURCE, TARGET, SPORT, DPORT, CHANNEL, VERDICT, TRAITS, TIME, INSTANT, PACE, PLACE = FIELDS = range(11)

UNTIMED_ROW_MS = 20  # flows without times or addresses are spaced evenly, whatever the replay rate
# A pace is taken over at least a second, since any two packets can be close; a long burst needs less.
BURST_PACKETS, BURST_SECONDS = 1000, 0.25
MOST_PACE = 10**8
LATEST_TIME = 1e12
_MIX = np.int32(-1640531535)


class Rows:
    """A field is `rows[SOURCE]`."""

    __slots__ = ("fields",)

    def __init__(self, fields: Ints) -> None:
        self.fields = fields

    @classmethod
    def of(cls, flows: Flows, verdicts: NDArray[np.int8], salt: int, first_row: int) -> Self:
        """`salt` keeps one origin's hosts apart from another's; `first_row` counts that origin's flows."""
        fields = np.empty((len(FIELDS), len(flows)), np.int32)
        source, target, multicast, maybe_broadcast = hash_addresses(flows.src, flows.dst)
        fields[SOURCE], fields[TARGET] = source ^ salt, target ^ salt
        has_ports = (flows.proto == int(Proto.TCP)) | (flows.proto == int(Proto.UDP))
        with np.errstate(invalid="ignore"):
            for field, name in ((SPORT, "Sport"), (DPORT, "Dport")):
                fields[field] = flows[name]
                fields[field] *= has_ports & (flows[name] >= 0) & (flows[name] < PORTS)
        traits, fields[CHANNEL] = traits_of(flows, verdicts, fields[SPORT], fields[DPORT])
        addressed = target != 0
        # Announcements to a subnet go from a service's port to the same port.
        announced = maybe_broadcast & (fields[SPORT] == fields[DPORT]) & (fields[SPORT] > 0)
        np.multiply(traits, addressed & ~multicast & ~announced, out=fields[TRAITS])
        fields[VERDICT] = verdicts
        shortest = np.where(flows["SrcPkts"] < BURST_PACKETS, 1, BURST_SECONDS)
        fields[PACE] = np.minimum(flows["SrcPkts"] / np.maximum(flows["Dur"], shortest), MOST_PACE)

        seconds = flows["StartTime"]
        timed = addressed & (np.abs(seconds) < LATEST_TIME)
        if not timed.all():
            spaced = np.arange(first_row, first_row + len(flows)) * (UNTIMED_ROW_MS / 1000)
            seconds = np.where(timed, seconds, spaced)
            fields[TRAITS] |= (~addressed & (verdicts != BENIGN)) * np.int32(ANONYMOUS)
        fields[TIME] = (seconds * 1000).astype(np.int64)
        ended = (seconds + flows["Dur"]).view(np.int64)
        fields[INSTANT] = ended ^ ended >> 32
        return cls(fields)

    def __len__(self) -> int:
        return int(self.fields.shape[1])

    def __getitem__(self, field: int) -> Ints:
        return self.fields[field]  # type: ignore[no-any-return]

    def take(self, chosen: slice | NDArray[Any]) -> Self:
        if isinstance(chosen, slice):
            return type(self)(self.fields[:, chosen])
        return type(self)(self.fields.take(chosen.nonzero()[0] if chosen.dtype == bool else chosen, axis=1))

    def have(self, needs: int, lacks: int = 0) -> Mask:
        """Marks the rows with every trait in `needs` and none in `lacks`."""
        return self.fields[TRAITS] & (needs | lacks) == needs  # type: ignore[no-any-return]

    def key(self, fields: Sequence[int], chosen: slice | NDArray[np.intp] = slice(None)) -> Ints:
        """A hash of some fields of the chosen rows."""
        key: Ints = self.fields[fields[0]][chosen] * _MIX
        for field in fields[1:]:
            mix_in(key, self.fields[field][chosen])
        return key

    def distinct(self, fields: Sequence[int]) -> Self:
        """The first row with each combination of these fields."""
        _, firsts = np.unique(self.key(fields), return_index=True)
        return self if len(firsts) == len(self) else self.take(np.sort(firsts))


class Batch(NamedTuple):
    flows: Flows
    rows: Rows
    clock: NDArray[np.int64]  # the origin's, in milliseconds

    def part(self, start: int, stop: int) -> "Batch":
        if start == 0 and stop >= len(self.rows):
            return self
        part = slice(start, stop)
        return Batch(self.flows.take(part), self.rows.take(part), self.clock[part])


def mix_in(key: Ints, more: Ints) -> None:
    """Fibonacci hashing, which mixes a key's top bits best."""
    key += more
    key *= _MIX


def commonest(values: NDArray[Any]) -> tuple[int, float]:
    """The value that occurs most, and its share."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), int(counts.max()) / len(values)


def count_distinct(values: NDArray[Any]) -> int:
    ordered = np.sort(values)
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + bool(len(values))
