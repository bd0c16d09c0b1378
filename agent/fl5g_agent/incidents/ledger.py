"""Running totals of all open incidents, in arrays with one line for each."""

import math

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.alert import Totals
from fl5g_agent.incidents.rows import SOURCE, VERDICT, Rows
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN

_SUMMED = ("SrcPkts", "DstPkts", "SrcBytes", "DstBytes")
_REGISTER_BITS = 10
_REGISTERS = 1 << _REGISTER_BITS
_EMPTY = 1 << 32 - _REGISTER_BITS
_MOST = 2.0**62


class Ledger:
    def __init__(self, lines: int) -> None:
        self._totals = np.zeros((len(Totals._fields), lines))
        self._first, self._last = np.full((2, lines), np.nan)
        self._least_hashes = np.full((lines, _REGISTERS), _EMPTY, np.uint32)

    @property
    def flows(self) -> NDArray[np.float64]:
        return self._totals[0, :]

    def add(self, lines: NDArray[np.intp], chosen: NDArray[np.intp], rows: Rows, flows: Flows) -> None:
        """Enter each chosen flow on its line."""
        addends = (None, rows[VERDICT][chosen] != BENIGN, *(flows[name][chosen] for name in _SUMMED))
        for total, addend in zip(self._totals, addends, strict=True):
            total += np.bincount(lines, addend, len(total))
        starts = flows["StartTime"][chosen]
        np.fmin.at(self._first, lines, starts)
        np.fmax.at(self._last, lines, starts + flows["Dur"][chosen])
        hashes = rows[SOURCE][chosen].view(np.uint32)
        registers = lines * _REGISTERS + (hashes & _REGISTERS - 1)
        np.minimum.at(self._least_hashes.reshape(-1), registers, hashes >> _REGISTER_BITS)

    def clear(self, line: int) -> None:
        self._totals[:, line] = 0
        self._first[line] = self._last[line] = np.nan
        self._least_hashes[line] = _EMPTY

    def totals(self, line: int) -> Totals:
        return Totals(*(int(min(total, _MOST)) for total in self._totals[:, line]))

    def times(self, line: int) -> tuple[float | None, float | None]:
        first, last = float(self._first[line]), float(self._last[line])
        return (None, None) if math.isnan(first) else (first, last)

    def sources(self, line: int) -> int:
        """An estimate, from the registers still empty or, once those are few, from the least hashes."""
        least = self._least_hashes[line]
        empty = int(np.count_nonzero(least == _EMPTY))
        if empty >= _REGISTERS // 16:
            estimate = _REGISTERS * math.log(_REGISTERS / empty)
        else:
            estimate = _REGISTERS * (_REGISTERS - empty - 1) / max(float(least.sum()) / _EMPTY, 1e-6)
        return min(round(estimate), int(self.flows[line]))
