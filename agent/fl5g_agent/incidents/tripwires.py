"""Cheap counters in a table of fixed size, which pick out the few flows at which a rule is worth running."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.rows import TIME, TRAITS, Ints, Rows, mix_in
from fl5g_agent.incidents.watches import Watch

SLOT_BITS = 16
MOST_POINTS = 1 << 30
ENTRY_BITS = 20
FINE_STEPS_BELOW = 4
_FRACTION_BITS = 23  # of a float32

Slots = NDArray[np.int64]


class Count(NamedTuple):
    """The counters as they would stand after each row of a batch."""

    trips: list[tuple[int, int]]  # row and watch, in order
    rows: NDArray[np.intp]
    slots: Slots
    keys: Ints
    points: Ints
    details: Ints


class Tripwires:
    """Each watch has its own slots, and a slot follows the key that used it last.

    A count trips on reaching its watch's `first` and then at ever wider steps, so a busy, innocent host is
    judged only a few times a window. Counts are worked out for every row by sorting the batch by slot, so
    the same rows trip however the stream is cut.
    """

    def __init__(self, watches: Sequence[Watch]) -> None:
        self._watches = watches
        self._firsts = np.array([watch.first for watch in watches], np.float32)
        self._table = np.zeros((len(watches) << SLOT_BITS, 3), np.int32)  # key, points, last detail
        self._table.fill(0)  # or the first flows would wait for the kernel to hand over its pages

    def count(self, rows: Rows) -> Count | None:
        """Changes nothing; see `keep`."""
        present = int(np.bitwise_or.reduce(rows[TRAITS]))
        entries = [
            _entries(rows, watch, number)
            for number, watch in enumerate(self._watches)
            if present & watch.needs == watch.needs
        ]
        if not entries:
            return None
        chosen, slots, keys, gains, details = map(np.concatenate, zip(*entries, strict=True))
        entry = np.arange(len(slots))
        packed = np.sort(slots << ENTRY_BITS | entry)
        slots, order = packed >> ENTRY_BITS, packed & (1 << ENTRY_BITS) - 1
        chosen, keys, gains, details = (values.take(order) for values in (chosen, keys, gains, details))

        stored_keys, stored_points, stored_details = self._table.take(slots, axis=0).T
        new_slot = slots != _previous(slots)
        same_key = keys == np.where(new_slot, stored_keys, _previous(keys))
        repeated = details == np.where(new_slot, stored_details, _previous(details))
        gains *= ~(same_key & repeated & (details != 0))
        running = gains.cumsum()
        run_start = np.maximum.accumulate(entry * (new_slot | ~same_key))
        before_run = running - gains - stored_points * same_key
        points = np.minimum(running - before_run.take(run_start), MOST_POINTS).astype(np.int32)

        watch = slots >> SLOT_BITS
        firsts = self._firsts.take(watch)
        tripped = _stepped(*(value.astype(np.float32) / firsts for value in (points - gains, points)))
        trips = sorted(zip(chosen[tripped].tolist(), watch[tripped].tolist(), strict=True))
        return Count(trips, chosen, slots, keys, points, details)

    def keep(self, count: Count, rows: int) -> None:
        """Let the first so many rows of a count stand."""
        kept = (count.rows < rows).nonzero()[0]
        slots = count.slots.take(kept)
        for column, values in zip(self._table.T, (count.keys, count.points, count.details), strict=True):
            column[slots] = values.take(kept)  # where a slot recurs, its last entry is the one that stays

    def reset(self, count: Count, row: int) -> None:
        """Start afresh the counters that a row went into."""
        self._table[count.slots[count.rows == row]] = 0


def _entries(rows: Rows, watch: Watch, number: int) -> tuple[NDArray[np.intp], Slots, Ints, Ints, Ints]:
    chosen = rows.have(watch.needs, watch.lacks).nonzero()[0]
    keys = rows.key(watch.key, chosen)
    mix_in(keys, rows[TIME][chosen] // int(watch.seconds * 1000))
    slots = (keys.view(np.uint32) >> 32 - SLOT_BITS) + np.int64(number << SLOT_BITS)
    gains = watch.points(rows, chosen) if watch.points else np.ones(len(chosen), np.int32)
    details = np.zeros(len(chosen), np.int32) if watch.changing is None else rows[watch.changing][chosen] + 1
    return chosen, slots, keys, gains, details


def _stepped(before: NDArray[np.float32], after: NDArray[np.float32]) -> NDArray[np.intp]:
    """Where a value has reached 1, 1.5, 2, 3, 4, 8, 16 and so on: where a float's top bits change."""
    changed = (before.view(np.int32) ^ after.view(np.int32)) >> _FRACTION_BITS - 1
    return ((changed > (after >= FINE_STEPS_BELOW)) & (after >= 1)).nonzero()[0]


def _previous(values: NDArray[np.integer]) -> NDArray[np.integer]:
    shifted = np.empty_like(values)
    shifted[:1], shifted[1:] = -1, values[:-1]
    return shifted
