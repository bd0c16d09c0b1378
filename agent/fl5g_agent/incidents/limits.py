"""Limits on what some sources may send to one host, and the search for one that has been passed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fl5g_agent.incidents.case import Case
from fl5g_agent.incidents.rows import PACE, SOURCE, Mask, Rows
from fl5g_agent.incidents.traits import FLAGGED

HISTORY = 600  # seconds over which a host's usual level is taken
LEAST_HISTORY = 30
ONSET = 20  # seconds before a window that may already be the attack, and so are not "usual"
ABOVE_USUAL = 3
FADED = 0.1  # an attack is over at this share of the limit that it passed


class Limit(NamedTuple):
    """Passed when, within `seconds`, at least `sources` sources that each reach `each` add up to `total`.

    A crowd is a sum of innocent sources, so the less that is asked of each, the more is asked of the total.
    """

    seconds: float
    total: float
    each: float = 1
    sources: int = 1
    one_source: bool = False  # a single source must reach the total
    needs: int = 0  # traits of the rows that count
    lacks: int = 0
    packets: bool = False  # counts packets a second, not flows
    strangers: bool = False  # counts only sources that have no other traffic
    relative: bool = False  # must also be well above what is usual for the host


class Breach(NamedTuple):
    limit: Limit
    evidence: Rows
    amount: float
    sources: int
    usual: float  # in the limit's own measure

    @property
    def least_pace(self) -> float:
        per_second = 1 if self.limit.packets else self.limit.seconds
        return (FADED * self.limit.total + 2 * self.usual) / per_second

    @property
    def remarks(self) -> str:
        usual = f", {self.amount / self.usual:,.0f} times what is usual" if self.usual >= 1 else ""
        return usual + ("; these sources have no other traffic" if self.limit.strangers else "")


def within_reach(case: Case, rows: Rows, limits: Sequence[Limit], scale: float) -> list[Limit]:
    """The limits, scaled, whose totals the rows reach when all sources are counted. A quick first test."""
    ages = case.ages(rows)
    order = ages.argsort(kind="stable")
    # What a window holds, whatever the traits, rules out most limits at once.
    flows = ages[order].searchsorted([limit.seconds for limit in limits])
    paces = np.append(0, rows[PACE][order].cumsum())[flows]
    reached = []
    for limit, most_flows, most_pace in zip(limits, flows.tolist(), paces.tolist(), strict=True):
        total = limit.total * scale
        if (most_pace if limit.packets else most_flows) >= total:
            counting = rows.have(limit.needs, limit.lacks) & (ages < limit.seconds)
            if _amount(rows, counting, limit) >= total:
                reached.append(limit._replace(total=total))
    return reached


def first_breach(
    case: Case, rows: Rows, limits: Sequence[Limit], sift: Callable[[Rows, Limit], Rows]
) -> Breach | None:
    """`sift` drops the rows that have an excuse. It is slow, so it is asked only when a limit is passed."""
    for limit in limits:
        eligible, current = rows.have(limit.needs, limit.lacks), case.ages(rows) < limit.seconds
        if not (breach := _breach(rows.take(eligible & current), limit)):
            continue
        culprits = np.isin(rows[SOURCE], breach.evidence[SOURCE])
        usual = _usual(case, rows.take(eligible if limit.relative else eligible & ~culprits), limit)
        if limit.relative and breach.amount < ABOVE_USUAL * usual:
            continue
        if limit.needs & FLAGGED:
            theirs = current & culprits & rows.have(0, limit.lacks)
            if 2 * len(breach.evidence) < np.count_nonzero(theirs):
                continue
        evidence = sift(breach.evidence, limit)
        if limit.strangers and len(evidence):
            evidence = evidence.take(case.strangers(evidence[SOURCE]))
        if breach := _breach(evidence, limit):
            return breach._replace(usual=usual)
    return None


def _breach(rows: Rows, limit: Limit) -> Breach | None:
    _, source = np.unique(rows[SOURCE], return_inverse=True)
    amounts = np.bincount(source, rows[PACE] if limit.packets else None)
    culprits = amounts >= (limit.total if limit.one_source else limit.each)
    amount, sources = float(amounts[culprits].sum()), int(np.count_nonzero(culprits))
    if amount < limit.total or sources < limit.sources:
        return None
    return Breach(limit, rows.take(culprits[source]), amount, sources, 0)


def _usual(case: Case, rows: Rows, limit: Limit) -> float:
    """What a window held on average in the minutes before this one; 0 on a cold start."""
    ages = case.ages(rows) - limit.seconds - ONSET
    earlier = (ages > 0) & (ages < HISTORY)
    known = float(ages.max(where=earlier, initial=0))
    if known < LEAST_HISTORY:
        return 0
    return _amount(rows, earlier, limit) * limit.seconds / known


def _amount(rows: Rows, counting: Mask, limit: Limit) -> int:
    return int(rows[PACE].compress(counting).sum() if limit.packets else np.count_nonzero(counting))
