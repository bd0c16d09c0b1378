"""Argus's records joined into one for each connection, as tools that do not cut at 5 seconds write them."""

import numpy as np

from fl5g_shared.flows.batch import COUNTS, Flows
from fl5g_shared.flows.schema import Cause


def whole_connections(flows: Flows) -> Flows:
    """In the order of their last records, whose state they have. The flows need addresses and times."""
    if not len(flows):
        return flows
    hosts = (column.dictionary_encode().indices.to_numpy() for column in (flows.src, flows.dst))
    keys = np.nan_to_num([*hosts, flows.proto, flows["Sport"], flows["Dport"]])
    order = np.lexsort((flows["StartTime"], *keys))
    flows = flows.take(order)
    another = np.diff(keys[:, order], prepend=-1).any(axis=0)
    firsts = np.flatnonzero(another | (flows.cause == Cause.START))
    lasts = np.append(firsts[1:], len(flows)) - 1
    joined = flows.take(firsts)
    for name in COUNTS:
        joined[name][:] = np.add.reduceat(flows[name], firsts)
    joined["Dur"][:] = flows["StartTime"][lasts] - joined["StartTime"] + flows["Dur"][lasts]
    joined.state[:] = flows.state[lasts]
    return joined.take(np.argsort(order[lasts]))
