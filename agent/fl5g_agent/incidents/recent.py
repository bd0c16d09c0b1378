"""The latest flows that no incident has claimed: all the evidence that a rule can call on."""

from bisect import bisect_right

import numpy as np

from fl5g_agent.incidents.rows import FIELDS, PLACE, TRAITS, Rows
from fl5g_shared.flows.batch import Flows

PAGE_ROWS = 4096
LOOSE_PAGES = 8


class Recent:
    """A ring of rows, numbered as they are added, and behind it pages of the flows that they stand for.

    The ring has room for one batch beyond `lookback`. So a rule that looks back from a row in the middle of a
    batch sees just what it would have seen had the batch ended there.
    """

    def __init__(self, lookback: int, largest_batch: int) -> None:
        self._lookback = lookback
        self._capacity = lookback + largest_batch
        self._ring = Rows(np.zeros((len(FIELDS), self._capacity), np.int32))
        self._ring[PLACE][:] = np.arange(self._capacity)
        self._pages: list[Flows] = []
        self._starts: list[int] = []
        self.end = 0

    def add(self, rows: Rows, flows: Flows) -> None:
        if not len(rows):
            return
        self._tidy_pages()
        place = self.end % self._capacity
        fitting = min(len(rows), self._capacity - place)
        self._ring.fields[:PLACE, place : place + fitting] = rows.fields[:PLACE, :fitting]
        self._ring.fields[:PLACE, : len(rows) - fitting] = rows.fields[:PLACE, fitting:]
        self._pages.append(flows)
        self._starts.append(self.end)
        self.end += len(rows)

    def rewind(self, end: int) -> None:
        """Take back the part of the last batch from row `end` on."""
        if end < self.end:
            self._pages[-1] = self._pages[-1].take(np.arange(end - self._starts[-1]))
            self.end = end

    def row(self, number: int) -> list[int]:
        return self._ring.fields[:, number % self._capacity].tolist()  # type: ignore[no-any-return]

    def matching(self, field: int, value: int, number: int, most: int) -> Rows:
        """The last `most` rows up to row `number` that hold a value, oldest first."""
        places = []
        for span in self._spans(number, self._lookback):
            places.append((self._ring[field][span] == value).nonzero()[0][-most:] + span.start)
        return self._ring.take(np.concatenate(places)[-most:])

    def latest(self, number: int, most: int) -> list[Rows]:
        """The last `most` rows up to row `number`, in one or two pieces that are not copies."""
        return [self._ring.take(span) for span in self._spans(number, min(most, self._lookback))]

    def mark(self, rows: Rows, trait: int) -> None:
        self._ring[TRAITS][rows[PLACE]] |= trait

    def flows(self, rows: Rows) -> Flows:
        """The flows behind some rows, which must be oldest first."""
        numbers = self.end - 1 - (self.end - 1 - rows[PLACE].astype(np.int64)) % self._capacity
        pages, firsts = np.unique(np.searchsorted(self._starts, numbers, "right") - 1, return_index=True)
        parts = zip(pages.tolist(), np.split(numbers, firsts[1:]), strict=True)
        return Flows.concat([self._pages[page].take(part - self._starts[page]) for page, part in parts])

    def _spans(self, number: int, length: int) -> list[slice]:
        stop = number % self._capacity + 1
        start = stop - min(length, number + 1)
        if start >= 0:
            return [slice(start, stop)]
        return [slice(start + self._capacity, self._capacity), slice(0, stop)]

    def _tidy_pages(self) -> None:
        """Drop the pages that are out of reach, and join small ones so that there are never many."""
        expired = max(bisect_right(self._starts, self.end - self._lookback) - 1, 0)
        del self._pages[:expired], self._starts[:expired]
        loose = bisect_right(self._starts, self.end - PAGE_ROWS)
        if len(self._pages) - loose >= LOOSE_PAGES:
            self._pages[loose:] = [Flows.concat(self._pages[loose:])]
            del self._starts[loose + 1 :]
