"""Attacks that complete TCP's handshake: floods of requests, and connections held open to use up a server."""

import numpy as np

from fl5g_agent.incidents.alert import Attack
from fl5g_agent.incidents.case import Case, Finding, Scope, counted, lasting
from fl5g_agent.incidents.limits import Limit, first_breach, within_reach
from fl5g_agent.incidents.rows import CHANNEL, DPORT, SOURCE, SPORT, TARGET, Rows
from fl5g_agent.incidents.traits import CONVERSED, FLAGGED, HELD, LATER, SERVED, SPENT, TRICKLE

REQUEST_LIMITS = (
    Limit(seconds=10, total=200, one_source=True),
    Limit(seconds=60, total=450, one_source=True),
    Limit(seconds=10, total=800, sources=3, each=30, relative=True),
    Limit(seconds=60, total=3000, sources=3, each=90, relative=True),
    # Less is needed where the model agrees.
    Limit(seconds=10, total=500, sources=3, each=10, needs=FLAGGED, relative=True),
    Limit(seconds=60, total=1000, sources=3, each=30, needs=FLAGGED, relative=True),
    Limit(seconds=180, total=600, one_source=True, needs=FLAGGED),
)
HELD_SECONDS = 120
# The totals are multiples of the `held_connections` setting.
HELD_LIMITS = (
    Limit(seconds=HELD_SECONDS, total=1, one_source=True),
    Limit(seconds=HELD_SECONDS, total=1.6, sources=2, each=20),
    Limit(seconds=HELD_SECONDS, total=1.6, sources=2, each=4, needs=TRICKLE),
)
_CONNECTION = (SOURCE, SPORT)
_SERVICE = (TARGET, CHANNEL, DPORT)
_SCOPE = Scope((SOURCE, *_SERVICE))


def judge_requests(case: Case) -> Finding | None:
    received = case.sharing(TARGET)
    rows = received.take(received.have(SERVED, SPENT) & case.like(received, DPORT))
    limits = within_reach(case, rows, REQUEST_LIMITS, case.settings.flood_scale)
    breach = first_breach(case, rows, limits, lambda rows, _: rows.distinct(_CONNECTION))
    if not breach:
        return None
    reason = (
        f"{counted(breach.sources, 'source')} opened {counted(breach.amount, 'connection')} to port "
        f"{case.trigger[DPORT]} {lasting(breach.evidence)}{breach.remarks}."
    )
    shape_suffices = not breach.limit.needs & FLAGGED
    return Finding(
        Attack.HTTP_FLOOD, breach.evidence, reason, (TARGET, DPORT), _SCOPE, breach.least_pace, shape_suffices
    )


def judge_held(case: Case) -> Finding | None:
    """Counts connections, not records: a later record shows that one is still held, whatever its Dur."""
    received = case.sharing(TARGET)
    current = case.like(received, CHANNEL, DPORT) & (case.ages(received) < HELD_SECONDS)
    held = current & received.have(HELD | LATER, SPENT)
    if np.count_nonzero(held) < case.settings.held_connections:
        return None
    records = received.take(held)

    def never_served(rows: Rows, limit: Limit) -> Rows:
        if limit.one_source:
            return rows
        busy = (current & received.have(CONVERSED, HELD)).nonzero()[0]
        return rows.take(~np.isin(rows.key(_CONNECTION), received.key(_CONNECTION, busy)))

    connections = records.distinct(_CONNECTION)
    limits = within_reach(case, connections, HELD_LIMITS, case.settings.held_connections)
    breach = first_breach(case, connections, limits, never_served)
    if not breach:
        return None
    theirs = np.isin(received[SOURCE], breach.evidence[SOURCE])
    evidence = received.take(current & theirs & received.have(HELD, SPENT))
    reason = (
        f"{counted(breach.sources, 'source')} held {counted(breach.amount, 'connection')} to port "
        f"{case.trigger[DPORT]} open, with next to no data going either way."
    )
    return Finding(Attack.SLOW_RATE, evidence, reason, (TARGET,), _SCOPE, breach.least_pace)
