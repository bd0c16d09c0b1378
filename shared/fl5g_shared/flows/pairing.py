"""Joining the one-way records of NetFlow into flows with two directions.

Every record keeps its row. The first row of a pair becomes the whole flow. The other becomes a copy of it
with the Cause PAIRED, so that it gets the same verdict, and is left out of detection and training.
"""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_shared.compiled import compiled
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.layouts.nfdump import WELL_KNOWN
from fl5g_shared.flows.schema import UNLABELLED, Cause, Handshake, Missing, Proto, State

WINDOW_ROWS = 1 << 17  # a record waits for at least so many later ones; twice as many may be held
SLACK_SECONDS = 5  # between the end of one direction and the start of the other
BARE_BYTES = 80  # a TCP packet without data
RESET_BYTES = 54  # and without the options that a real SYN has
TAIL_PACKETS = 3

_LEAST_ROWS = 16  # what a batch counts for, so that tiny ones cannot take much memory
_ODD = np.uint64(0x9E3779B97F4A7C15)

Rows = NDArray[np.intp]


class Pairer:
    """Batches come out in the order in which they went in, each with its own rows."""

    def __init__(self, window: int = WINDOW_ROWS) -> None:
        self._window = window
        self._held: deque[tuple[float, ParsedBatch]] = deque()
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, parsed: ParsedBatch, now: float = 0) -> list[ParsedBatch]:
        """Returns the batches that there is no more room for."""
        self._held.append((now, parsed))
        self._size += _size(parsed)
        if self._size < 2 * self._window:
            return []
        later = self._size - np.cumsum([_size(batch) for _, batch in self._held])
        return self._release(int(np.count_nonzero(later >= self._window)))

    def added_by(self, time: float) -> list[ParsedBatch]:
        """Gives up waiting for these."""
        return self._release(sum(added <= time for added, _ in self._held))

    def finish(self) -> list[ParsedBatch]:
        return self._release(len(self._held))

    def _release(self, count: int) -> list[ParsedBatch]:
        if not count:
            return []
        held, self._held, released, start = self._held, deque(), [], 0
        parts = [batch.flows for _, batch in held]
        flows = joined(Flows.concat(parts), sum(map(len, parts[:count])))
        for place, (added, batch) in enumerate(held):
            own = flows.take(np.arange(start, start := start + len(batch.flows)))
            batch = replace(batch, flows=replace(own, uncorrected=batch.flows.uncorrected))
            if place < count:
                released.append(batch)
                self._size -= _size(batch)
            else:
                self._held.append((added, batch))
        return released


def _size(parsed: ParsedBatch) -> int:
    return max(len(parsed.flows) + parsed.rejected, _LEAST_ROWS)


def joined(flows: Flows, before: int) -> Flows:
    """Join each flow that has a record among the first `before` rows."""
    rows = np.arange(len(flows))
    mate, owner = _find(flows)
    first = np.minimum(rows, mate)
    np.minimum.at(first, owner, rows)
    first = np.minimum(first, first[mate])[owner]
    mate, owner = (np.where(first < before, links, rows) for links in (mate, owner))
    flows = replace(flows, numbers=flows.numbers.copy(), codes=flows.codes.copy())
    _add_tails(flows, owner)
    one = np.flatnonzero(mate > rows)
    source = np.where(_began(flows, one, mate[one]), one, mate[one])
    _add_answers(flows, source, mate[source])
    whole = rows.copy()
    whole[mate[source]] = source
    flows = flows.take(whole[owner])
    flows.cause[(first < before) & (first != rows)] = Cause.PAIRED
    return flows


def _find(flows: Flows) -> tuple[Rows, Rows]:
    """For each row, that of the other direction, and the row that it is the tail of. Else its own."""
    size, state, start = len(flows), flows.state, flows["StartTime"]
    icmp = (flows.proto == Proto.ICMP) | (flows.proto == Proto.ICMP6)
    hosts = pa.concat_arrays([flows.src, flows.dst]).dictionary_encode().indices.to_numpy().reshape(2, size)
    # A ping's reply has the request's ends, turned round, if the side that asks is given a port.
    ports = np.where(icmp, [state == State.ECO, state == State.ECR], [flows["Sport"], flows["Dport"]])
    ends = hosts.astype(np.uint64) << 16 | np.nan_to_num(ports).astype(np.uint64)
    low, high = ends.min(axis=0), ends.max(axis=0) << 8 | flows.proto.astype(np.uint64)
    pairable = ~icmp | (state == State.ECO) | (state == State.ECR)
    waiting = np.flatnonzero(pairable & (flows["DstPkts"] == 0) & (flows.cause != Cause.PAIRED))
    by_time = waiting[np.argsort(start[waiting], kind="stable")]
    # One sort of plain numbers, by connection and then by time, is several times as quick as `lexsort`.
    bits, mixed = size.bit_length(), low[by_time] * _ODD
    keys = (mixed ^ mixed >> 32 ^ high[by_time]) * _ODD >> bits << bits
    order = by_time[np.sort(keys | np.arange(len(keys), dtype=np.uint64)) & (1 << bits) - 1]
    closed = (state == State.FIN) | (state == State.RST)
    tail = (flows.handshake == Handshake.NONE) & (flows["SrcPkts"] <= TAIL_PACKETS)
    start = np.nan_to_num(start)
    side = (ends[0] > ends[1]).astype(np.int8)
    return _match(order, low, high, side, start, start + flows["Dur"] + SLACK_SECONDS, closed, tail)


@compiled
def _match(
    order: Any, low: Any, high: Any, side: Any, start: Any, deadline: Any, closed: Any, tail: Any
) -> tuple[Rows, Rows]:
    """Exporters end a record at FIN or RST, so a connection's last packets may come as a tail."""
    mate, owner, queue = np.arange(len(low)), np.arange(len(low)), np.empty(len(order), np.intp)
    last = np.full(2, -1)
    head = end = 0
    for place in range(len(order)):
        row, previous = order[place], order[place - 1]
        if low[row] != low[previous] or high[row] != high[previous]:
            head = end
            last[0] = last[1] = -1
        while head < end and deadline[queue[head]] < start[row]:
            head += 1
        earlier = last[side[row]]
        if head < end and side[queue[head]] != side[row]:
            mate[row], mate[queue[head]] = queue[head], row
            head += 1
        elif tail[row] and earlier >= 0 and closed[earlier] and start[row] <= deadline[earlier]:
            owner[row] = earlier
            continue
        else:
            queue[end] = row
            end += 1
        last[side[row]] = row
    return mate, owner


def _add_tails(flows: Flows, owner: Rows) -> None:
    tails = np.flatnonzero(owner != np.arange(len(owner)))
    owners, start = owner[tails], flows["StartTime"]
    for name in "SrcPkts", "SrcBytes":
        np.add.at(flows[name], owners, flows[name][tails])
    np.fmax.at(flows["Dur"], owners, start[tails] + flows["Dur"][tails] - start[owners])
    flows.state[owners[flows.state[tails] == State.RST]] = State.RST


def _began(flows: Flows, one: Rows, other: Rows) -> NDArray[np.bool_]:
    """Whether the first of each two rows is the source's. A sign counts where the earlier ones tie."""
    step, bare = flows.handshake, flows["SrcBytes"] <= BARE_BYTES * flows["SrcPkts"]
    refusal = (flows.state == State.RST) & bare & (step == Handshake.NONE)
    sport = np.nan_to_num(flows["Sport"]).astype(np.int64)
    to_service = (flows["Dport"] < WELL_KNOWN) & (sport >= WELL_KNOWN)
    signs = (
        step == Handshake.SYN,
        ~refusal & (flows.state != State.ECR),
        to_service & (flows.proto == Proto.TCP),  # the server may be first in a connection's later records
        step > Handshake.SYN,
        -flows["StartTime"],
        to_service,
        (flows.proto != Proto.TCP) | (flows["SrcBytes"] != RESET_BYTES * flows["SrcPkts"]),
        -np.bincount(sport[np.append(one, other)], minlength=1 << 16)[sport],  # a server's port recurs
        sport,
    )
    began = np.ones(len(one), np.bool_)
    for sign in reversed(signs):
        began = (sign[one] > sign[other]) | (began & ~(sign[one] < sign[other]))
    return began


def _add_answers(flows: Flows, source: Rows, answer: Rows) -> None:
    flows["DstPkts"][source], flows["DstBytes"][source] = flows["SrcPkts"][answer], flows["SrcBytes"][answer]
    starts, seconds = flows["StartTime"][[source, answer]], flows["Dur"][[source, answer]]
    flows["StartTime"][source] = start = np.fmin(*starts)
    flows["Dur"][source] = (np.nan_to_num(starts - start).round(6) + seconds).max(axis=0)
    asked, told = flows.handshake[source], flows.handshake[answer]
    accepted = told >= Handshake.SYNACK
    step = np.where(
        accepted, np.where(asked >= Handshake.SYNACK, Handshake.COMPLETE, Handshake.SYNACK), asked
    )
    flows.missing[source] |= flows.missing[answer]
    untold, states = flows.missing[source] & int(Missing.STATE) != 0, flows.state[[source, answer]]
    flows.handshake[source] = step * ~untold
    flows.state[source] = np.select(
        [
            untold,
            *((states == state).any(axis=0) for state in (State.ECO, State.RST, State.FIN)),
            step == Handshake.SYNACK,
            step == Handshake.SYN,
        ],
        [State.OTHER, State.ECO, State.RST, State.FIN, State.ACC, State.REQ],
        State.CON,
    )
    flows.label[source] = np.where(
        flows.label[source] == UNLABELLED, flows.label[answer], flows.label[source]
    )
