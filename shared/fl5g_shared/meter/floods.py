"""Picking the flows that are worth reporting early: unanswered ones towards a host that is being flooded."""

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place
from fl5g_shared.meter.table import SLICE, Records, Slices

AGE = 100_000  # microseconds for which a flow must have gone unanswered
WINDOW, PACKETS = 100_000, 200  # a flood is so many packets, in flows that began within such a time
BUDGET = 4096  # early records for one host in the time of a slice

_HOSTS = 1 << 12
_HOST = np.dtype(
    [
        ("high", np.uint64),
        ("low", np.uint64),
        ("counted_since", np.int64),
        ("packets", np.int64),
        ("reported_since", np.int64),
        ("reported", np.int64),
    ]
)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Floods:
    def __init__(self) -> None:
        self._hosts = np.zeros(_HOSTS, _HOST)

    def pick(self, slices: Slices) -> Slices:
        """Copies of some. Give each slice once, in order, when it has reached AGE."""
        picked = np.zeros(len(slices.flows), np.bool_)
        _pick(slices.flows, slices.ends, self._hosts, picked)
        rows = np.flatnonzero(picked)
        ends = slices.ends.reshape(-1, 2).take(rows, axis=0).ravel()
        return Slices(slices.flows.take(rows), ends, slices.tunnels.take(rows))


@in_place
def _pick(flows: Records, ends: Records, hosts: Records, picked: NDArray[np.bool_]) -> None:
    for row in range(len(flows)):
        if ends[2 * row + 1]["sent"]:
            continue
        flow = flows[row]
        high, low, start = flow["dst_high"], flow["dst_low"], flow["start"]
        host = hosts[(high * _MULTIPLIER ^ low) * _MULTIPLIER >> np.uint64(52)]
        counting = abs(start - host["counted_since"]) < WINDOW
        reporting = abs(start - host["reported_since"]) < SLICE
        if host["high"] != high or host["low"] != low:
            if counting and host["packets"] > 1:  # the busier of two hosts keeps the place
                host["packets"] -= 1
                continue
            host["high"], host["low"], host["reported_since"] = high, low, 0
            counting = reporting = False
        if not counting:
            host["counted_since"], host["packets"] = start, 0
        host["packets"] += ends[2 * row]["packets"]
        if host["packets"] >= PACKETS:
            if not reporting:
                host["reported_since"], host["reported"] = start, 0
            host["reported"] += 1
            picked[row] = host["reported"] <= BUDGET
