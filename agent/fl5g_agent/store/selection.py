"""Which flows an operator means."""

import math
import socket
from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_agent.incidents.eve import DATED
from fl5g_agent.store.sampling import Sample
from fl5g_shared.subnets import parse_subnet

TICK = 1e-6  # alerts round their times to this
LIVE_SECONDS = 120  # a flow that arrives later than this after its start is taken to be replayed
_MAPPED = bytes(10) + b"\xff\xff"  # before an IPv4 address in its IPv6 form


class Selection(msgspec.Struct, frozen=True):
    """Flows that meet every condition. Addresses may be subnets, and an empty condition allows anything."""

    start: float
    end: float
    addresses: tuple[str, ...] = ()  # at either end of the flow
    peers: tuple[str, ...] = ()  # at its other end
    origin: str | None = None
    classes: tuple[int, ...] = ()  # that the flow has so far, by verdict or by label

    def matches(self, sample: Sample, origin: str) -> NDArray[np.bool_]:
        """A live flow is placed at its start time. A replayed one is also found by when it arrived."""
        flows = sample.flows
        started = np.where(flows["StartTime"] > DATED[0], flows["StartTime"], math.nan)
        live = np.abs(sample.arrived - started) <= LIVE_SECONDS
        found = (self._during(started) | (self._during(sample.arrived) & ~live)) & (
            self.origin in (None, origin)
        )
        if self.classes:
            found &= np.isin(flows.label, self.classes)
        if (self.addresses or self.peers) and found.any():
            found &= self._between(flows.src, flows.dst) | self._between(flows.dst, flows.src)
        return found

    def _during(self, times: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (self.start - TICK <= times) & (times <= self.end + TICK)

    def _between(self, one_end: pa.StringArray, other_end: pa.StringArray) -> NDArray[np.bool_]:
        return _among(one_end, self.addresses) & _among(other_end, self.peers)


def _among(column: pa.StringArray, subnets: Iterable[str]) -> NDArray[np.bool_]:
    ranges = [(network[0].packed, network[-1].packed) for network in map(parse_subnet, subnets)]
    if not ranges:
        return np.ones(len(column), np.bool_)
    encoded = column.dictionary_encode()
    inside = [_inside(address, ranges) for address in encoded.dictionary.to_pylist()]
    among: NDArray[np.bool_] = np.array(inside, np.bool_).take(encoded.indices.to_numpy())
    return among


def _inside(text: str, ranges: list[tuple[bytes, bytes]]) -> bool:
    try:
        address = socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text).removeprefix(
            _MAPPED
        )
    except (OSError, ValueError):
        return False  # blank, or a MAC address
    return any(first <= address <= last and len(address) == len(first) for first, last in ranges)
