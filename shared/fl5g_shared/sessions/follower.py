"""From PFCP datagrams to session events: a request counts once the UPF has accepted it."""

from collections import OrderedDict
from ipaddress import IPv6Address

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.sessions import pfcp
from fl5g_shared.sessions.events import MAX_ADDRESSES, MAX_RULES, Event

# Parsing is paid for in bytes, by the capture's clock. Pairs of hosts that have set up a session have a
# budget of their own, which a flood from strangers does not touch.
PEERS_BYTES_A_SECOND, STRANGERS_BYTES_A_SECOND = 1 << 20, 1 << 17
BURST_SECONDS = 4
BYTES_A_DATAGRAM = 100  # beyond its own
MAX_PEERS, MAX_REQUESTS = 1024, 8192
ANSWER_SECONDS = 30

Numbers = NDArray[np.int64]


class _Budget:
    def __init__(self, rate: int) -> None:
        self._rate, self._left, self._time = rate, float(BURST_SECONDS * rate), 0.0

    def affords(self, costs: Numbers, first: float, last: float) -> NDArray[np.bool_]:
        """For datagrams that came between these times."""
        saved = min(self._left + max(first - self._time, 0) * self._rate, BURST_SECONDS * self._rate)
        available = saved + max(last - first, 0) * self._rate
        afforded = np.cumsum(costs) <= available
        self._left, self._time = available - int(costs[afforded].sum()), last
        return afforded


class Follower:
    def __init__(self) -> None:
        self.skipped = 0
        self._budgets = {True: _Budget(PEERS_BYTES_A_SECOND), False: _Budget(STRANGERS_BYTES_A_SECOND)}
        self._peers: OrderedDict[int, None] = OrderedDict()
        # By whether they are peers, and then by sender, receiver and sequence number.
        self._requests: dict[bool, OrderedDict[tuple[int, int, int], tuple[float, pfcp.Message]]] = {
            True: OrderedDict(),
            False: OrderedDict(),
        }

    def feed(self, data: NDArray[np.uint8], packets: NDArray[np.void], spans: Numbers) -> list[Event]:
        """`packets` are of the meter's PACKET, and `spans` has where each one's payload begins and ends."""
        times = packets["time"] / 1e6
        pairs = packets["src_high"] + packets["dst_high"] + packets["src_low"] * packets["dst_low"]
        known = np.isin(pairs, np.fromiter(self._peers, np.uint64))
        costs, afforded = np.maximum(spans[:, 1] - spans[:, 0], 0) + BYTES_A_DATAGRAM, np.zeros_like(known)
        for of_peers, budget in self._budgets.items():
            afforded[known == of_peers] = budget.affords(costs[known == of_peers], times[0], times[-1])
        events = []
        ends = packets[["src_high", "src_low", "dst_high", "dst_low"]]
        for (start, end), halves, pair, time in zip(
            *(column[afforded].tolist() for column in (spans, ends, pairs, times)), strict=True
        ):
            source, target = halves[0] << 64 | halves[1], halves[2] << 64 | halves[3]
            for message in pfcp.parse(data[start:end].tobytes()):
                if message.kind % 2 == 0:
                    self._remember((source, target, message.sequence), pair, time, message)
                elif event := self._answered((target, source, message.sequence), pair, time, message):
                    events.append(event)
        self.skipped += int(np.count_nonzero(~afforded))
        if not afforded.all() and np.isin(pairs[~afforded], np.fromiter(self._peers, np.uint64)).any():
            events.append(Event("gap", float(times[~afforded][0])))
        return events

    def _remember(self, key: tuple[int, int, int], pair: int, time: float, request: pfcp.Message) -> None:
        request.addresses = list(dict.fromkeys(request.addresses))[:MAX_ADDRESSES]
        if len(request.rules) > MAX_RULES:
            request.rules, request.whole = dict(list(request.rules.items())[:MAX_RULES]), False
        requests = self._requests[pair in self._peers]
        requests[key] = time, request
        if len(requests) > MAX_REQUESTS:
            requests.popitem(last=False)

    def _answered(
        self, key: tuple[int, int, int], pair: int, time: float, response: pfcp.Message
    ) -> Event | None:
        waiting = [requests.pop(key) for requests in self._requests.values() if key in requests]
        if not waiting or response.cause != pfcp.ACCEPTED:
            return None
        asked, request = waiting[0]
        if response.kind != request.kind + 1 or abs(time - asked) > ANSWER_SECONDS:
            return None
        address = IPv6Address(key[1])
        upf, starts = str(address.ipv4_mapped or address), request.kind == pfcp.ESTABLISHMENT
        rules = [(number, *end) for number, end in (request.rules | response.rules).items()]
        whole = request.whole and response.whole and len(rules) <= MAX_RULES
        if request.kind == pfcp.DELETION or not (starts or whole):  # what was not read may have been a move
            return Event("end", time, upf, request.seid)
        seid = response.own_seid if starts else request.seid
        if seid is None or (starts and response.seid != request.own_seid):
            return None
        if starts:
            self._peers[pair] = None
            self._peers.move_to_end(pair)
            if len(self._peers) > MAX_PEERS:
                self._peers.popitem(last=False)
        addresses = tuple(dict.fromkeys(request.addresses + response.addresses))[:MAX_ADDRESSES]
        if not (starts or rules or addresses):
            return None
        told = request.subscriber, request.dnn, addresses, tuple(rules[:MAX_RULES])
        return Event("start" if starts else "change", asked, upf, seid, *told)
