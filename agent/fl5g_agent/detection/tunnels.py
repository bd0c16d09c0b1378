"""Which session sent each flow, and whether from its own address.

A tunnel is its outer destination and TEID, which a handover keeps. A session is one use of a tunnel, and its
own addresses are the first that it sends from: one for IPv4, and one /64. Another address starts a new
session, since TEIDs are reused. That is taken back, and the address is forged, if the old address returns,
a third follows at once, or the tunnel that had the address goes on sending.

Sessions have serial numbers, and are kept in two rings, so that no other tunnel pushes out an uplink one.
"""

from collections import Counter
from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.addresses import MAPPED, NOT_IP, from_words, to_words
from fl5g_agent.detection.networks import Networks
from fl5g_agent.detection.records import Records
from fl5g_agent.detection.table import spread
from fl5g_agent.incidents.alert import Tunnel
from fl5g_shared.compiled import AHEAD, in_place, prefetch, signed
from fl5g_shared.flows.batch import Flows

SESSIONS, INDEX, WAYS = 1 << 19, 1 << 20, 8
TUNNELS_NAMED = 5
# In seconds.
SHORTEST_SESSION = 1
ON_TRIAL = 30  # a new session can be taken back for so long, unless its tunnel had been silent as long
STILL_FORGING = 10  # after the last sign of it
SHARED_ADDRESS = 300  # an address that another tunnel used so recently may be forged

_SESSION = np.dtype(
    [
        *(("outer", "u8", 4), ("address", "u8", 2)),
        ("own", "u8", 2),  # IPv4's low word and IPv6's high word, or 0
        ("latest", "u8"),  # its last source, or without a direction its first destination
        ("forged", "u8", 2),  # the keys of its last forged flow's source, and of the subnet that it went to
        *((name, "f8") for name in ("first", "last", "forged_at")),
        *((name, "u4") for name in ("serial", "teid")),
        ("before", "u4"),  # the session that it replaced
        ("rival", "u4"),  # the session of another tunnel that had its address
        ("qfi", "i2"),
        *((name, "?") for name in ("taken_back", "sends", "scattered")),
    ],
    align=True,
)
_U, _HALF = np.uint64, np.uint64(32)


class Tunnels:
    """Memory is fixed, and is taken only as sessions come."""

    def __init__(self, cores: Networks) -> None:
        self._cores = cores
        self._sessions, self._index = np.zeros(SESSIONS, _SESSION), np.zeros(INDEX, np.uint64)
        self._serials = np.array([0, 1], np.uint32)  # even for uplink

    def compile(self) -> None:
        outer, none = np.zeros((0, 4), np.uint64), np.zeros(0, np.int64)
        records = np.zeros(0, r.RECORD)
        _follow(records, outer, none, none, none, 0, False, self._sessions, self._index, self._serials)

    def follow(self, records: Records, flows: Flows, salt: int, early: bool) -> None:
        """Set each record's `session` and flags, and make an uplink tunnel the source in its keys."""
        if (columns := flows.tunnels) is None:
            return
        outer = np.hstack([to_words(columns[name].fill_null("")) for name in ("TunnelSrc", "TunnelDst")])
        teids, qfis, said = (
            columns[name].cast("int64").fill_null(-1).to_numpy(False, writable=True)
            for name in ("TEID", "QFI", "Uplink")
        )
        if self._cores:
            to_core, from_core = self._cores.hold(outer[:, 2:]), self._cores.hold(outer[:, :2])
            said = np.where((said < 0) & (to_core != from_core), to_core, said)
        _follow(records, outer, teids, qfis, said, salt, early, self._sessions, self._index, self._serials)

    def senders(self, samples: Records) -> tuple[tuple[Tunnel, ...], bool]:
        """The tunnels that sent these flows, most active first, and whether an address may be forged."""
        found = [each for each in self._sessions_of(samples) if each["sends"]]
        forged = bool((samples["flags"] & r.FORGED).any()) or any(map(self._in_doubt, found))
        return tuple(map(_tunnel, found[:TUNNELS_NAMED])), forged

    def receiver(self, samples: Records) -> Tunnel | None:
        """The downlink tunnel that carried most of these flows."""
        found = self._sessions_of(samples[samples["flags"] & r.DOWNLINK != 0])
        return _tunnel(found[0]) if found else None

    def _sessions_of(self, samples: Records) -> list[np.void]:
        packets: Counter[int] = Counter()
        for serial, sent in samples[samples["session"] != 0][["session", "packets"]].tolist():
            session = self._sessions[serial % SESSIONS]
            if session["serial"] == serial:
                packets[int(session["before"]) if session["taken_back"] else serial] += sent
        kept = ((self._sessions[serial % SESSIONS], serial) for serial, _ in packets.most_common())
        return [session for session, serial in kept if session["serial"] == serial]

    def _in_doubt(self, session: np.void) -> bool:
        rival = self._sessions[session["rival"] % SESSIONS]
        shared = 0 < session["rival"] == rival["serial"] and rival["last"] > session["first"] - SHARED_ADDRESS
        return bool(shared or np.isfinite(session["forged_at"]))


def _tunnel(session: np.void) -> Tunnel:
    source, destination, address = (
        str(from_words(*words.tolist()) or "")
        for words in (*session["outer"].reshape(2, 2), session["address"])
    )
    qfi = int(session["qfi"]) if session["qfi"] >= 0 else None
    first, last = float(session["first"]), float(session["last"])
    return Tunnel(int(session["teid"]), source, destination, qfi, address, first, last)


@in_place
def _follow(
    records: Any,
    outer: Any,
    teids: Any,
    qfis: Any,
    said: Any,
    salt: int,
    early: bool,
    sessions: Any,
    index: Any,
    serials: Any,
) -> None:
    for row in range(len(records)):
        for steps in 1, 2:  # a flow's entry in the index, and then its session, if it is uplink
            ahead = min(row + steps * AHEAD, len(records) - 1)
            key = spread(
                spread(spread(spread(outer[ahead, 2]) + outer[ahead, 3]) + _U(teids[ahead]))
                + _U(4 * salt + 2)
            )
            if steps == 2:
                prefetch(index, signed(key & _U(INDEX - 1)))
            else:
                place = signed(index[signed(key & _U(INDEX - 1))] & _U(SESSIONS - 1))
                prefetch(sessions, place)
                prefetch(sessions, place + 1)
        flow = records[row]
        if teids[row] < 0 or not flow.flags & r.TUNNELLED or flow.turned:
            continue
        near, far = (
            spread(spread(outer[row, 0]) + outer[row, 1]),
            spread(spread(outer[row, 2]) + outer[row, 3]),
        )
        way = said[row]
        if way < 0:  # some stations do not say, though the core does
            opposite = _find(index, sessions, _address_key(spread(far) + near, salt))
            way = 1 - signed(sessions[opposite % SESSIONS].sends) if opposite else way
        uplink, downlink, tunnel = way == 1, way == 0, spread(far + _U(teids[row]))
        source = flow.keys[r.SOURCE]
        if uplink:
            flow.keys[r.SOURCE] = tunnel
        flow.flags |= r.UPLINK * uplink | r.DOWNLINK * downlink
        family, address = _address(flow, 2 * downlink)
        key = spread(tunnel + _U(4 * salt + way + 1))
        serial = _find(index, sessions, key)
        # An early report is ahead of the records, and a record without packets has an earlier one's tunnel.
        if (early and serial) or flow.packets == 0:
            flow.session = serial
            own = sessions[serial % SESSIONS].own[family]
            if early and uplink and serial and address and own and own != address:
                flow.flags |= r.FORGED
            continue
        if early:
            key = spread(key)
            serial = _find(index, sessions, key)
        known, before = serial, 0
        if serial and address and uplink:
            serial = _judge(flow, family, address, serial, salt, sessions, index)
            if not serial and flow.time - sessions[known % SESSIONS].last < ON_TRIAL:
                before = known
        elif serial and address:
            own = sessions[serial % SESSIONS].own[family]
            serial = 0 if own and own != address else serial
        if not serial:
            serial = _begin(sessions, serials, uplink, before, flow.time)
            if said[row] >= 0:
                _put(index, _address_key(spread(near) + far, salt), serial)
        if serial != known:
            _put(index, key, serial)
        session, flow.session = sessions[serial % SESSIONS], serial
        for word in range(4):
            session.outer[word] = outer[row, word]
        if flow.flags & r.FORGED:
            # With both addresses at random it is an attack on the tunnel's receiver, which the meter reports.
            scattered = source != session.forged[0] and flow.keys[r.SUBNET] != session.forged[1]
            if scattered and session.scattered:
                flow.flags, flow.keys[r.SOURCE] = flow.flags & ~r.FORGED, source
            session.scattered = scattered
            session.forged[0], session.forged[1] = source, flow.keys[r.SUBNET]
        session.teid, session.qfi, session.last = teids[row], qfis[row], max(session.last, flow.time)
        if address and not session.own[family]:
            if not session.own[1 - family]:
                session.address[0], session.address[1] = flow.ends[2 * downlink], flow.ends[2 * downlink + 1]
            session.own[family] = address
            if uplink and not early:
                holder = _find(index, sessions, _address_key(address, salt))
                if holder and sessions[holder % SESSIONS].teid != session.teid:
                    session.rival = holder
                _put(index, _address_key(address, salt), serial)
        if not uplink and not downlink and session.own[1 - family] == 0:
            # Downlink has one destination, so a tunnel with one source and several is its sender's.
            destination = _address(flow, 2)[1]
            session.latest = session.latest if session.latest else destination
            session.sends |= destination != 0 and destination != session.latest


@in_place
def _judge(flow: Any, family: int, address: Any, serial: int, salt: int, sessions: Any, index: Any) -> int:
    """The session of an uplink flow, or 0 for a new one. Sets the flag FORGED."""
    session, time = sessions[serial % SESSIONS], flow.time
    before, rival = sessions[session.before % SESSIONS], sessions[session.rival % SESSIONS]
    if session.before and before.serial == session.before and time - session.first < ON_TRIAL:
        if session.own[family] == address:
            wrong = session.rival != 0 and rival.serial == session.rival and rival.last > session.first
        else:
            brief = session.own[family] != 0 and time - session.first < SHORTEST_SESSION
            wrong = brief or (session.own[family] != 0 and before.own[family] == address)
        if wrong:
            for word in range(2):
                own = session.own[word]
                if own and session.rival:
                    _put(index, _address_key(own, salt), session.rival)
            session.taken_back, before.forged_at = True, time
            serial, session = signed(session.before), before
    if session.own[family] and session.own[family] != address:
        if time - session.forged_at >= STILL_FORGING:
            return 0
        flow.flags |= r.FORGED
        holder = _find(index, sessions, _address_key(address, salt)) if address == session.latest else 0
        if address != session.latest or (holder and sessions[holder % SESSIONS].last > session.forged_at):
            session.forged_at = time
    session.latest = address
    return serial


@in_place
def _address(flow: Any, first: int) -> tuple[int, Any]:
    """Its family, and the word that tells it from another subscriber's: 0 if any subscriber may use it."""
    high, low = flow.ends[first], flow.ends[first + 1]
    if high:
        return 1, _U(0) if high == NOT_IP or high >> _U(54) == _U(0xFE80 >> 6) else high
    free = low >> _HALF != MAPPED >> _HALF or low == MAPPED or low >> _U(16) & _U(0xFFFF) == _U(0xA9FE)
    return 0, _U(0) if free else low


@in_place
def _address_key(address: Any, salt: int) -> Any:
    return spread(spread(address) + _U(salt))


@in_place
def _begin(sessions: Any, serials: Any, uplink: bool, before: int, time: float) -> int:
    ring = 0 if uplink else 1
    serial = (signed(serials[ring]) + 2) % (1 << 32)
    serial = serial if serial else 2
    serials[ring] = serial
    session = sessions[serial % SESSIONS]
    session.serial, session.before, session.rival, session.latest = serial, before, 0, 0
    session.first, session.last, session.forged_at = time, time, -np.inf
    session.taken_back, session.sends = False, uplink
    for word in range(2):
        session.own[word] = session.address[word] = 0
    return serial


@in_place
def _find(index: Any, sessions: Any, key: Any) -> int:
    """An entry of the index is half a key, and a serial number."""
    for way in range(WAYS):
        entry = index[signed(key & _U(INDEX - 1)) ^ way]
        if entry >> _HALF == key >> _HALF:
            serial = signed(entry) & 0xFFFFFFFF
            return serial if sessions[serial % SESSIONS].serial == serial else 0
    return 0


@in_place
def _put(index: Any, key: Any, serial: int) -> None:
    """In place of the key's own entry, or else of the oldest, and of an uplink session's last of all."""
    place, least = 0, 1 << 62
    for way in range(WAYS):
        at = signed(key & _U(INDEX - 1)) ^ way
        held = signed(index[at]) & 0xFFFFFFFF
        worth = -1 if index[at] >> _HALF == key >> _HALF else held << 32 * (1 - held % 2) >> 2
        if worth < least:
            place, least = at, worth
    index[place] = key >> _HALF << _HALF | _U(serial)
