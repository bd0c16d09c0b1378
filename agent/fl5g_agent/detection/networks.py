"""The operator's subscriber pools and core networks, and which way a flow goes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.addresses import MAPPED, Words
from fl5g_agent.detection.records import Records
from fl5g_shared.net import parse_subnet

_DIRECTIONS = {
    r.TO_SUBSCRIBER: "inbound",
    r.FROM_SUBSCRIBER: "outbound",
    r.FROM_SUBSCRIBER | r.TO_SUBSCRIBER: "between_subscribers",
}


class Networks:
    def __init__(self, subnets: Sequence[str]) -> None:
        self._subnets = [
            (_words(~int(net.hostmask)), _words(int(net.network_address) | int(MAPPED) * (net.version == 4)))
            for net in map(parse_subnet, subnets)
        ]

    def __len__(self) -> int:
        return len(self._subnets)

    def hold(self, hosts: Words) -> Any:
        found = np.zeros(len(hosts), np.bool_)
        for mask, first in self._subnets:
            found |= (hosts[:, 0] & mask[0] == first[0]) & (hosts[:, 1] & mask[1] == first[1])
        return found


def mark_subscribers(records: Records, pools: Networks) -> None:
    """An end is a subscriber if its address is in a pool, or if the flow went through its tunnel."""
    flags, ends = records["flags"], records["ends"]
    sends = pools.hold(ends[:, :2]) | (flags & r.UPLINK != 0)
    receives = pools.hold(ends[:, 2:]) | (flags & r.DOWNLINK != 0)
    flags |= (r.FROM_SUBSCRIBER * sends | r.TO_SUBSCRIBER * receives) * (flags != 0)


def direction(samples: Records) -> str:
    """That of most of these flows, or ""."""
    ways, counts = np.unique(samples["flags"] & (r.FROM_SUBSCRIBER | r.TO_SUBSCRIBER), return_counts=True)
    return _DIRECTIONS.get(int(ways[counts.argmax()]), "")


def _words(address: int) -> Words:
    return np.array(divmod(address % (1 << 128), 1 << 64), np.uint64)
