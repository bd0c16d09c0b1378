"""The open incidents: which one a rule's match belongs to, which flows it claims, and when it ends."""

import ipaddress
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection import table
from fl5g_agent.detection.addresses import Address
from fl5g_agent.detection.decisions import Match
from fl5g_agent.detection.flags import channel_keys
from fl5g_agent.detection.incident import LONGEST_UPDATE_GAP, SHARED, Incident, Origin, commonest
from fl5g_agent.detection.records import SCOPES, Records
from fl5g_agent.detection.tunnels import Tunnels
from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_shared.rules.attacks import Attack
from fl5g_shared.rules.counters import FLOWS
from fl5g_shared.rules.language import Branch

FADED = 0.1  # an attack is over at this share of the limit that it passed
REFLECTED_SHARE = 0.25  # the rest may be fragments, which have no ports
NEW_VICTIMS_GAP = 5  # seconds between the updates that name a storm's new victims
# A storm folds. A match joins one incident for its source or its victim's /24 once so many are open there,
FOLD_SOURCE, FOLD_SUBNET = {"scan": 3}, {"flood": 16}
# and one for its victim's subnet, with so many host bits, once so many of its signature are open anywhere.
FOLD_ANYWHERE = {8: 64, 16: 96, 24: 128, 128: 224}
OVER = "Over"

_SCOPE_ORDER = np.array(list(SCOPES.values()))
_BY_SOURCE, _BY_VICTIM, _BY_PORT = 1 << r.SOURCE, 1 << r.VICTIM, 1 << r.PORT


class Tracker:
    def __init__(self, settings: IncidentSettings, tables: table.Tables, tunnels: Tunnels) -> None:
        self._settings, self._tables, self._tunnels = settings, tables, tunnels
        self.open: dict[Hashable, Incident] = {}
        self._free_lines = list(range(table.LINES - 2, table.SILENT, -2))
        self._groups: Counter[Hashable] = Counter()
        self._counts = dict.fromkeys(("opened", "closed", "overflowed"), 0)
        self._all_claims = np.zeros(table.MOST_CLAIMS, table.CLAIM)
        self._index(0)

    def status(self) -> dict[str, Any]:
        return {"open": len(self.open), **self._counts}

    def match(self, match: Match, early: bool, now: float) -> list[Alert]:
        """Open an incident for a rule's match, or add the match to one."""
        branch, flow, origin = match.branch, match.flow, match.origin
        if branch.by_model and self._is_told(flow[0], origin):
            return []
        attack, claim = self._attack_and_claim(match)
        other_channel = _other_channel(match, early)
        to_twin = other_channel - int(flow["keys"][0, r.CHANNEL])
        if flow["allowed"][0] & attack.value.bit:
            claim["line"], claim["signature"] = table.SILENT + early, 0
            self._add(claim, to_twin, origin)
            return []
        (victim,) = r.hosts(flow, victims=True)
        identity, groups = self._identify(branch, attack, flow[0], victim, origin, early, other_channel)
        if not groups and branch.counter.quantity.needs & r.FORGERY:  # a storm of tunnels: take all at once
            claim["scope"], claim["key"] = SCOPES["subnet"], table.key_of(flow[0], SCOPES["subnet"])
        if opening := identity not in self.open:
            if not self._free_lines:
                self._counts["overflowed"] += 1
                return []
            self._open(identity, groups, match, attack, victim, now)
        incident = self.open[identity]
        if not opening and not groups and victim:
            incident.untold.append(victim)
            incident.victim = victim
        claim["line"], claim["signature"] = incident.line + early, attack.value.bit
        self._hand_over(claim, flow, branch, opening)
        self._add(claim, to_twin, origin)
        return [incident.alert("open", self._tables, self._tunnels, now)] if opening else []

    def current(self, incident: Incident, now: float) -> Alert:
        return incident.alert("update", self._tables, self._tunnels, now)

    def updates(self, origin: Origin, now: float) -> list[Alert]:
        """The gap between an incident's updates doubles, up to an hour. A storm's new victims do not wait."""
        alerts, clock = [], origin.now
        for each in self.open.values():
            if each.origin is not origin:
                continue
            if clock >= each.update_at:
                each.update_gap = max(each.update_gap, min(2 * each.update_gap, LONGEST_UPDATE_GAP))
                each.update_at = clock + each.update_gap
            elif not each.untold or abs(now - each.told_at) < NEW_VICTIMS_GAP:
                continue
            alerts.append(self.current(each, now))
            each.untold, each.told_at = [], now
        return alerts

    def expire(self, origin: Origin, clock: float, now: float) -> list[Alert]:
        """Drop the claims that are quiet by the origin's clock, and close the incidents left with none."""
        claims = self.claimed[0]
        own = (claims["origin"] == origin.number) & (claims["line"] % 2 == 0)
        quiet = own & (claims["alive"] + self._settings.quiet <= clock)
        origin.deadline = claims["alive"][own & ~quiet].min(initial=math.inf) + self._settings.quiet
        left = set(claims["line"][own & ~quiet].tolist())
        self._keep(~quiet)
        ended = [each for each in self.open.values() if each.origin is origin and each.line not in left]
        return self.close(ended, OVER, now)

    def forget_allowed(self) -> None:
        self._keep(self.claimed[0]["line"] // 2 != table.SILENT)

    def note_activity(self, now: float) -> None:
        claims, alive = self.claimed[0], np.zeros(table.LINES)
        np.maximum.at(alive, claims["line"], claims["alive"])
        for each in self.open.values():
            if alive[each.line] > each.alive:
                each.alive, each.active = alive[each.line], now

    def close(self, incidents: Iterable[Incident], ending: str, now: float) -> list[Alert]:
        if not (ended := list(incidents)):
            return []
        for each in ended:
            del self.open[each.identity]
            self._groups -= Counter(each.groups)
            self._free_lines.append(each.line)
        self._counts["closed"] += len(ended)
        self._keep(~np.isin(self.claimed[0]["line"] // 2, [each.line // 2 for each in ended]))
        return [each.alert("close", self._tables, self._tunnels, now, ending) for each in ended]

    def _attack_and_claim(self, match: Match) -> tuple[Attack, np.void]:
        """What the flows that the rule counted show, and a claim on all the flows of that attack."""
        branch, flow, counter = match.branch, match.flow, match.branch.counter
        counted = _claim(flow[0], counter.scope, counter.quantity.needs, counter.lacks, branch)
        evidence = self._tables.recent[table.look_back(self._tables, counted, flow[0])]
        evidence = evidence if len(evidence) else flow
        attack = _attack(branch, evidence)
        claim = _widened(counted, branch, attack, flow[0], evidence)
        claim["origin"], claim["alive"] = match.origin.number, flow["clock"][0]
        return attack, claim

    def _open(
        self,
        identity: Hashable,
        groups: tuple[Hashable, ...],
        match: Match,
        attack: Attack,
        victim: Address | None,
        now: float,
    ) -> None:
        line, gap = self._free_lines.pop(), self._settings.update_every
        self._tables.lines[line : line + 2] = (0, math.inf, -math.inf, 0, 0)
        many = not groups or not match.branch.counter.scope & _BY_VICTIM
        about = identity, match.origin, match.branch, attack, line, victim, _reason(match), many
        incident = Incident(*about, gap, match.flow["clock"][0] + gap, now, groups=(attack, *groups))
        self.open[identity], incident.keys = incident, match.flow["keys"][0].tolist()
        self._groups.update(incident.groups)
        self._counts["opened"] += 1

    def _hand_over(self, claim: np.void, flow: Records, branch: Branch, opening: bool) -> None:
        """Give the claim's incident the recent flows that it covers."""
        tables = self._tables
        places = table.look_back(tables, claim, flow[0])
        if not len(places):  # every incident has the flow that opened it
            places = np.array([tables.counts[table.RECENT_COUNT] % len(tables.recent)])
            tables.recent[places] = flow
        if branch.by_model:  # its flows are still counted, since a rule may know better
            claim["adds"] = r.WINDOWED
        elif self._take_over(flow[0]) and not opening:
            places = places[:0]
        table.hand_over(tables, claim, places)

    def _is_told(self, flow: np.void, origin: Origin) -> bool:
        """Whether an open incident is about this flow's victim, or about its source and many victims."""
        keys = flow["keys"].tolist()
        return any(
            each.origin is origin
            and any(
                each.keys[part] == keys[part] for part in (r.VICTIM, *(r.SOURCE, r.SUBNET) * each.many_hosts)
            )
            for each in self.open.values()
        )

    def _take_over(self, flow: np.void) -> bool:
        """Drop the host model's claims on this flow, and say whether it had any."""
        claims = self.claimed[0]
        if not (models := claims["adds"] == r.WINDOWED).any():
            return False
        models &= np.isin(
            claims["key"], np.array([table.key_of(flow, scope) for scope in _SCOPE_ORDER], np.uint64)
        )
        self._keep(
            ~(models | np.isin(claims["line"] ^ 1, claims["line"][models]) & (claims["adds"] == r.WINDOWED))
        )
        return bool(models.any())

    def _identify(
        self,
        branch: Branch,
        attack: Attack,
        flow: np.void,
        victim: Address | None,
        origin: Origin,
        early: bool,
        other: int,
    ) -> tuple[Hashable, tuple[Hashable, ...]]:
        """What the incident is about, and the groups that it counts towards. A folded one has none."""
        keys, scope, kind = flow["keys"].tolist(), branch.counter.scope, attack.value.kind
        about = (origin.number, other if early else keys[r.CHANNEL], kind, attack is Attack.HTTP_FLOOD)
        host = r.VICTIM if scope & _BY_VICTIM else r.SOURCE if scope & _BY_SOURCE else r.SUBNET
        own, by_source, by_subnet = ((*about, keys[part]) for part in (host, r.SOURCE, r.SUBNET))
        if own in self.open or not victim:
            return own, (own,)
        if host == r.SUBNET:  # a flood may be spread over neighbouring subnets too
            return (*about, _network(victim, 16)), ()
        if host == r.VICTIM:
            if scope & _BY_SOURCE and self._groups[by_source] >= FOLD_SOURCE.get(kind, 8):
                return (attack, by_source), ()
            if by_subnet in self.open or self._groups[by_subnet] >= FOLD_SUBNET.get(kind, math.inf):
                return by_subnet, ()
        crowd = max(self._groups[attack], len(self.open) // 3)
        if host_bits := max((bits for bits, least in FOLD_ANYWHERE.items() if crowd >= least), default=0):
            return (attack, origin.number, _network(victim, host_bits)), ()
        return own, (by_source, by_subnet) if scope & _BY_SOURCE else (by_subnet,)

    def _add(self, claim: np.void, to_other_channel: int, origin: Origin) -> None:
        """Add a claim, and its twin for the other sort of record. A storm's quietest claims make room."""
        if len(claims := self.claimed[0]) + 2 > table.MOST_CLAIMS:
            keep = claims["alive"] > np.median(claims["alive"])
            keep[np.unique(claims["line"], return_index=True)[1]] = True
            self._keep(keep)
        end = len(self.claimed[0])
        self._all_claims[end : end + 2] = claim
        twin = self._all_claims[end + 1]
        twin["line"], twin["key"] = claim["line"] ^ 1, (int(claim["key"]) + to_other_channel) % (1 << 64)
        self._index(end + 2)
        origin.deadline = min(origin.deadline, claim["alive"] + self._settings.quiet)

    def _keep(self, wanted: Any) -> None:
        kept = self.claimed[0][wanted]
        self._all_claims[: len(kept)] = kept
        self._index(len(kept))

    def _index(self, count: int) -> None:
        claims = self._all_claims[:count]
        used = np.bincount(claims["scope"], minlength=1 << r.PARTS)
        self.claimed: tuple[Records, Any, Any] = (
            claims,
            table.index_of(claims),
            _SCOPE_ORDER[used[_SCOPE_ORDER] > 0],
        )


def _other_channel(match: Match, early: bool) -> int:
    """An early report's channel key among the real records, or the reverse."""
    keys, others = (channel_keys(match.salt + sort) for sort in (early, not early))
    return others[keys.index(int(match.flow["keys"][0, r.CHANNEL]))]


def _reason(match: Match) -> str:
    branch, rule, counter = match.branch, match.branch.rule, match.branch.counter
    if branch.by_model:
        return rule.about
    sender = "one tunnel" if match.flow["flags"][0] & r.UPLINK else r.hosts(match.flow, victims=False)[0]
    reached = f"{counter.name} reached {match.value:,.0f}"
    reached += f" for {sender}" if sender and counter.scope & _BY_SOURCE else ""
    return f"{rule.about or rule.name}: {reached}, with a limit of {branch.limit:,.0f}."


def _network(host: Address, host_bits: int) -> Hashable:
    """An IPv6 /64 counts as an IPv4 /24."""
    prefix = host.max_prefixlen - host_bits - 56 * (host.version == 6)
    return ipaddress.ip_network((host, max(prefix, 0)), strict=False)


def _claim(flow: np.void, scope: int, needs: int, lacks: int, branch: Branch) -> np.void:
    counter, claim = branch.counter, np.zeros(1, table.CLAIM)[0]
    claim["key"] = sum(key for part, key in enumerate(flow["keys"].tolist()) if scope >> part & 1) % (1 << 64)
    claim["scope"], claim["needs"], claim["lacks"] = scope, needs, lacks & ~r.COPY
    claim["measure"], claim["seconds"], claim["least"] = (
        counter.quantity.measure,
        counter.seconds,
        FADED * branch.limit,
    )
    claim["signature"] = (
        sum(each.value.bit for each in branch.attacks) & ~flow["allowed"] & flow["signatures"]
    )
    return claim  # type: ignore[no-any-return]


def _widened(trigger: np.void, branch: Branch, attack: Attack, flow: np.void, evidence: Records) -> np.void:
    """All the flows of the attack, of which the rule may have counted only some."""
    scope, needs = int(trigger["scope"]), int(trigger["needs"])
    if needs & r.PROBE:
        claim = _claim(flow, scope, r.PROBE, r.REPLY | r.PEER * (not scope & _BY_VICTIM), branch)
        claim["adds"], claim["least"] = r.SCANNED if scope & _BY_VICTIM else r.SWEPT, 0
    elif needs & (r.FAILED | r.REFLECTED | r.SYN_ACK | r.PING):
        # On one port, it leaves a scan of the victim's other ports to be found.
        port, share = commonest(evidence["keys"][:, r.PORT])
        one_port = share >= SHARED and port == flow["keys"][r.PORT]
        scope = scope & ~(_BY_SOURCE | _BY_PORT) | _BY_PORT * one_port if scope & _BY_VICTIM else scope
        lacks = 0 if flow["flags"] & r.RETRY else r.RETRY
        claim = _claim(flow, scope, r.FAILED, lacks | (r.STREAM | r.INVITED) & ~int(flow["flags"]), branch)
    else:
        kept = r.SERVED if attack is Attack.HTTP_FLOOD and scope & _BY_SOURCE and needs & r.SERVED else 0
        claim = _claim(flow, scope, kept or needs & ~r.ALIKE, 0, branch)
    if branch.counter.quantity.measure == FLOWS and not needs & r.PROBE:
        claim["least"] = max(claim["least"], FADED * 100 * (attack.value.kind == "flood"))
    return claim


def _attack(branch: Branch, evidence: Records) -> Attack:
    weights = evidence["packets"].astype(float) + 1
    shares = {
        each: np.average(evidence["signatures"] & each.value.bit != 0, weights=weights)
        for each in branch.attacks
    }
    reflected = np.average(evidence["flags"] & r.REFLECTED != 0, weights=weights)
    if shares.get(Attack.UDP_REFLECTION) and reflected >= REFLECTED_SHARE:
        return Attack.UDP_REFLECTION
    return max(shares, key=shares.__getitem__)
