"""Which open incident, if any, each new flow belongs to."""

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.case import Scope
from fl5g_agent.incidents.rows import Ints, Rows

NOBODY = -1
MOST_KEYS = 2048  # of one incident
_FILTER_BITS = 16

Lines = NDArray[np.intp]


class _Index:
    """The keys of one scope and their owners, behind a filter that turns most other keys away at once."""

    def __init__(self, keys: Ints, owners: Lines) -> None:
        self.keys, firsts = np.unique(keys, return_index=True)
        self.owners = owners[firsts]
        self._filter = np.zeros(1 << _FILTER_BITS, np.bool_)
        self._filter[_slot(keys)] = True

    def find(self, keys: Ints, among: NDArray[np.bool_]) -> tuple[NDArray[np.intp], Lines]:
        rows = (self._filter.take(_slot(keys)) & among).nonzero()[0]
        wanted = keys[rows]
        places = self.keys[:-1].searchsorted(wanted)
        found = self.keys[places] == wanted
        return rows[found], self.owners[places[found]]


class Claims:
    def __init__(self) -> None:
        self._indexes: dict[Scope, _Index] = {}

    def add(self, owner: int, scope: Scope, evidence: Rows) -> None:
        keys = np.unique(evidence.key(scope.fields))
        held = sum(int(np.count_nonzero(index.owners == owner)) for index in self._indexes.values())
        keys = keys[: max(MOST_KEYS - held, 0)]
        owners = np.full(len(keys), owner, np.intp)
        if index := self._indexes.get(scope):
            keys, owners = np.append(index.keys, keys), np.append(index.owners, owners)
        self._store(scope, keys, owners)

    def release(self, owner: int) -> None:
        for scope, index in list(self._indexes.items()):
            if not (others := index.owners != owner).all():
                self._store(scope, index.keys[others], index.owners[others])

    def assign(self, rows: Rows, owners: Lines) -> None:
        """Fill in the owner of each row that this has a claim on, in place of any other."""
        for scope, index in self._indexes.items():
            eligible = rows.have(scope.needs, scope.lacks)
            if eligible.any():
                claimed, found = index.find(rows.key(scope.fields), eligible)
                owners[claimed] = found

    def _store(self, scope: Scope, keys: Ints, owners: Lines) -> None:
        if len(keys):
            self._indexes[scope] = _Index(keys, owners)
        else:
            self._indexes.pop(scope, None)


def _slot(keys: Ints) -> NDArray[np.integer]:
    return keys.view(np.uint32) >> 32 - _FILTER_BITS
