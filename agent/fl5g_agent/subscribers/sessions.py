"""Which session held a tunnel or an address, and when, in flow time."""

import math
import sys
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from socket import AF_INET6, inet_pton

from fl5g_shared.sessions.events import MAX_ADDRESSES, Event

MAX_SESSIONS = 250_000
MAX_LEASES = 1_000_000  # current ones, of all sessions
MAX_ENDED = 250_000  # leases, kept for alerts that come after a session's end
MAX_HOLDERS = 16  # leases remembered for one tunnel or address
MAX_SESSION_RULES = 64
NO_TEID = -1

Key = tuple[str, int]  # a tunnel's receiving address and TEID, or a handset's address and NO_TEID


@dataclass(slots=True, eq=False)
class Session:
    upf: str
    subscriber: str
    dnn: str
    addresses: tuple[str, ...] = ()
    leases: list["Lease"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Lease:
    """A session's hold on a tunnel or an address, which several of its rules may share."""

    key: Key
    session: Session
    rules: tuple[int, ...]
    start: float
    end: float = math.inf


def address_key(address: str) -> Key:
    """A handset has a whole /64 of IPv6."""
    if ":" in address:
        with suppress(OSError, ValueError):
            return inet_pton(AF_INET6, address)[:8].hex(), NO_TEID
    return address, NO_TEID


class SessionTable:
    """When it is full, the sessions that were heard of longest ago are forgotten."""

    def __init__(self, max_sessions: int = MAX_SESSIONS) -> None:
        self._max_sessions, self._current = max_sessions, 0
        self._sessions: OrderedDict[tuple[str, int], Session] = OrderedDict()
        self._leases: dict[Key, tuple[Lease, ...]] = {}
        self._ended: deque[Lease] = deque()

    def __len__(self) -> int:
        return len(self._sessions)

    def apply(self, event: Event) -> None:
        upf = sys.intern(event.upf)
        name = upf, event.seid
        if event.kind == "gap":
            while self._sessions:
                self._end(self._sessions.popitem()[1], event.time)
        elif event.kind != "change" and name in self._sessions:
            self._end(self._sessions.pop(name), event.time)
        if event.kind in ("start", "change"):
            # One that began before the capture has no name, but still takes tunnels from others.
            session = self._sessions.setdefault(name, Session(upf, event.subscriber, sys.intern(event.dnn)))
            self._sessions.move_to_end(name)
            self._change(session, event)
            while len(self._sessions) > self._max_sessions or self._current > MAX_LEASES:
                self._end(self._sessions.popitem(last=False)[1], event.time)

    def holders(self, key: Key, first: float, last: float) -> list[Session] | None:
        """The sessions that held it between these times: None if none is known ever to have.

        The list is empty unless one of them held it from the first, and all are of one subscriber.
        """
        if key not in self._leases:
            return None
        leases = [lease for lease in self._leases[key] if lease.start <= last and first < lease.end]
        sessions = list(dict.fromkeys(lease.session for lease in leases))
        agree = len({session.subscriber or session for session in sessions}) == 1
        return sessions if agree and any(lease.start <= first for lease in leases) else []

    def _change(self, session: Session, event: Event) -> None:
        session.addresses = tuple(dict.fromkeys(event.addresses + session.addresses))[:MAX_ADDRESSES]
        changed = {number for number, _, _ in event.rules}
        wanted: dict[Key, list[int]] = {address_key(address): [] for address in session.addresses}
        for lease in session.leases:
            if kept := [number for number in lease.rules if number not in changed]:
                wanted[lease.key] = kept
        room = MAX_SESSION_RULES - sum(map(len, wanted.values()))
        for number, teid, addresses in event.rules[: max(room, 0)]:
            for address in addresses:
                wanted.setdefault((sys.intern(address), teid), []).append(number)
        for lease in list(session.leases):
            if lease.key in wanted:
                lease.rules = tuple(wanted.pop(lease.key))
            else:
                self._release(lease, event.time)
        for key, rules in wanted.items():
            self._take(Lease(key, session, tuple(rules), event.time))

    def _take(self, lease: Lease) -> None:
        """A UPF gives a TEID to one session at a time, so an earlier one has ended unseen."""
        for other in self._leases.get(lease.key, ()):
            same_side = lease.rules and other.rules and lease.rules[0] % 2 == other.rules[0] % 2
            if other.end == math.inf and same_side and other.session.upf == lease.session.upf:
                self._release(other, lease.start)
        self._leases[lease.key] = (*self._leases.get(lease.key, ())[1 - MAX_HOLDERS :], lease)
        lease.session.leases.append(lease)
        self._current += 1

    def _end(self, session: Session, time: float) -> None:
        for lease in list(session.leases):
            self._release(lease, time)

    def _release(self, lease: Lease, time: float) -> None:
        lease.end = time
        lease.session.leases.remove(lease)
        self._current -= 1
        self._ended.append(lease)
        if len(self._ended) > MAX_ENDED:
            oldest = self._ended.popleft()
            if others := tuple(one for one in self._leases.pop(oldest.key, ()) if one is not oldest):
                self._leases[oldest.key] = others
