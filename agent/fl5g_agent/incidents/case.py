"""What a rule is given to judge, and what it hands back."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.alert import Attack
from fl5g_agent.incidents.recent import Recent
from fl5g_agent.incidents.rows import (
    DPORT,
    INSTANT,
    SOURCE,
    SPORT,
    TARGET,
    TIME,
    TRAITS,
    Ints,
    Mask,
    Rows,
)
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.traits import CONVERSED, REPLY

MOST_ROWS = 8192  # of one host, at one look
ACQUAINTANCE_ROWS = 32_768
_FILTER_BITS = 18


class Scope(NamedTuple):
    """The flows with some traits and without others that agree in some fields with a flow in the evidence."""

    fields: tuple[int, ...]
    needs: int = 0
    lacks: int = 0


@dataclass(frozen=True)
class Finding:
    attack: Attack
    evidence: Rows  # oldest first
    reason: str
    identity: tuple[int, ...]  # findings that share the kind and these fields are one incident
    scope: Scope  # which later flows belong to it
    least_pace: float  # it is over when fewer flows (or, in a flood, packets) than this come in a second
    shape_suffices: bool = True

    @property
    def key(self) -> tuple[object, ...]:
        return self.attack.value.kind, self.identity, int(self.evidence.key(self.identity)[-1])

    @property
    def source(self) -> int:
        return int(self.evidence[SOURCE][-1])


class Case:
    """The view back from the flow that set off a tripwire."""

    def __init__(self, recent: Recent, number: int, settings: IncidentSettings) -> None:
        self.recent = recent
        self.settings = settings
        self.trigger = recent.row(number)
        self._number = number

    def has(self, trait: int) -> bool:
        return bool(self.trigger[TRAITS] & trait)

    def sharing(self, field: int) -> Rows:
        """The recent rows that agree with the trigger in one field."""
        return self.recent.matching(field, self.trigger[field], self._number, MOST_ROWS)

    def like(self, rows: Rows, *fields: int) -> Mask:
        mask = rows[fields[0]] == self.trigger[fields[0]]
        for field in fields[1:]:
            mask &= rows[field] == self.trigger[field]
        return mask  # type: ignore[no-any-return]

    def sent_by_target(self) -> Rows:
        return self.recent.matching(SOURCE, self.trigger[TARGET], self._number, MOST_ROWS)

    def ages(self, rows: Rows) -> NDArray[np.float64]:
        """Seconds from the trigger by the flows' own times, either way, so that order does not matter."""
        return np.abs((rows[TIME] - self.trigger[TIME]) / 1000)

    def strangers(self, sources: Ints, within: int = ACQUAINTANCE_ROWS) -> Mask:
        """Marks the sources that, within so many rows, have neither conversed nor tried another host."""
        known = np.zeros(1 << _FILTER_BITS, np.bool_)
        for rows in self.recent.latest(self._number, within):
            elsewhere = (rows[TARGET] != self.trigger[TARGET]) & rows.have(0, REPLY)
            known[rows[SOURCE].compress(rows.have(CONVERSED) | elsewhere) & len(known) - 1] = True
        return ~known.take(sources & len(known) - 1)


def without_copies(rows: Rows) -> Rows:
    """A looped file or a doubled mirror port repeats records, which is not more traffic."""
    return rows.distinct((SOURCE, TARGET, SPORT, DPORT, INSTANT))


def span(rows: Rows, durations: NDArray[np.float64] | float = 0) -> float:
    """Seconds from the earliest start to the latest start or, given durations, the latest end."""
    starts = (rows[TIME] - rows[TIME][0]) / 1000
    return float((starts + durations).max() - starts.min())


def lasting(rows: Rows, durations: NDArray[np.float64] | float = 0) -> str:
    seconds = span(rows, durations)
    return "within a second" if seconds < 1 else f"in {seconds:.0f} s"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"
