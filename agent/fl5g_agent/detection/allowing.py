"""The allow rules in force, applied to flows before they are counted."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.addresses import MAPPED
from fl5g_agent.detection.records import Records
from fl5g_shared.compiled import compiled
from fl5g_shared.net import parse_subnet
from fl5g_shared.rules.allow import Rule
from fl5g_shared.rules.attacks import PORT_SCANS, Attack

# Each end as in a record's `ends`. Entries with the same mask are together, sorted by `digest`.
_ENTRY = np.dtype(
    [("mask", "u8", 4), ("ends", "u8", 4), ("digest", "u8"), ("port", "i8"), ("signatures", "i8")]
)
_WORD = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15
_ANY_PORT, _IPV6_ONLY = -1, 1 << 32
_ABUSE = Attack.ABUSE.value.bit


class AllowList:
    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._review_at = math.inf
        self._entries, self._digests, self._groups = np.zeros(0, _ENTRY), np.zeros(0, "u8"), np.zeros(1, "i8")

    def __len__(self) -> int:
        return len(self._rules)

    def replace(self, rules: Sequence[Rule]) -> None:
        self._rules, self._review_at = list(rules), -math.inf

    def changed(self, now: float) -> bool:
        """Whether rules have been replaced, or have expired, since this was last asked."""
        if now < self._review_at:
            return False
        self._rules = [rule for rule in self._rules if not rule.expired(now)]
        self._review_at = min(
            (rule.expires.timestamp() for rule in self._rules if rule.expires), default=math.inf
        )
        entries = sorted(
            (entry for rule in self._rules for entry in _entries(rule)), key=lambda e: (e[0], e[2])
        )
        starts = [at for at, entry in enumerate(entries) if not at or entry[0] != entries[at - 1][0]]
        self._entries, self._groups = np.array(entries, _ENTRY), np.array([*starts, len(entries)])
        self._digests = self._entries["digest"].copy()
        return True

    def apply(self, flows: Records) -> None:
        """Set each flow's `allowed`."""
        _apply(flows, self._entries, self._digests, self._groups)


def _entries(rule: Rule) -> list[tuple[list[int], list[int], int, int, int]]:
    attacks = [each.value for each in Attack if rule.port is None or each not in PORT_SCANS]
    signatures = sum(each.bit for each in attacks if rule.names(each.class_name, each.id))
    signatures |= _IPV6_ONLY * (parse_subnet(rule.address).version == 6)  # ::/0 also holds mapped IPv4
    own, peer = _network(rule.address), _network(rule.peer) if rule.peer else (0, 0)
    roles = {"source": [(own, peer)], "victim": [(peer, own)], "either": [(own, peer), (peer, own)]}
    entries = []
    for ends in roles[rule.direction]:
        mask, words = ([end[part] >> shift & _WORD for end in ends for shift in (64, 0)] for part in (0, 1))
        digest = sum(word * _ODD ** (4 - at) for at, word in enumerate(words)) & _WORD
        entries.append((mask, words, digest, _ANY_PORT if rule.port is None else rule.port, signatures))
    return entries


def _network(text: str) -> tuple[int, int]:
    network = parse_subnet(text)
    return ~int(network.hostmask), int(network.network_address) | int(MAPPED) * (network.version == 4)


@compiled
def _apply(flows: Any, entries: Any, digests: Any, groups: Any) -> None:
    for flow in flows:
        flow.allowed = 0
        ipv4 = flow.ends[2] == 0 and flow.ends[3] >> np.uint64(32) == MAPPED >> np.uint64(32)
        for group in range(len(groups) - 1 if flow.ends[2] | flow.ends[3] else 0):
            first, end, digest = groups[group], groups[group + 1], np.uint64(0)
            for word in range(4):
                digest = (digest + (flow.ends[word] & entries[first].mask[word])) * np.uint64(_ODD)
            at = first + np.searchsorted(digests[first:end], digest)
            while at < end and digests[at] == digest:
                entry, at = entries[at], at + 1
                covers = entry.port < 0 or entry.port == flow.numbers[r.DPORT]
                for word in range(4):
                    covers &= flow.ends[word] & entry.mask[word] == entry.ends[word]
                if flow.flags & r.FORGED and entry.mask[0] | entry.mask[1]:  # it names a source
                    covers &= entry.signatures & (_IPV6_ONLY - 1) == _ABUSE
                if covers and not (ipv4 and entry.signatures & _IPV6_ONLY):
                    flow.allowed |= entry.signatures & (_IPV6_ONLY - 1)
