"""Attacks that complete TCP's handshake: floods of requests, and connections held open to use up a server."""

import numpy as np

from fl5g_agent.incidents.alert import Attack
from fl5g_agent.incidents.case import Case, Finding, Scope, counted, lasting
from fl5g_agent.incidents.limits import Limit, first_breach, within_reach
from fl5g_agent.incidents.rows import CHANNEL, DPORT, SOURCE, SPORT, TARGET, Rows
from fl5g_agent.incidents.traits import CONVERSED, FLAGGED, HELD, LATER, SERVED, SPENT, TRICKLE

REQUEST_LIMITS = (
    Limit(10, 200, each=200),
    Limit(60, 450, each=450),
    Limit(10, 800, each=30, sources=3, relative=True),
    Limit(60, 3000, each=90, sources=3, relative=True),
    Limit(10, 500, each=10, sources=3, needs=FLAGGED, relative=True),
    Limit(60, 1000, each=30, sources=3, needs=FLAGGED, relative=True),
    Limit(180, 600, each=600, needs=FLAGGED),
)
HELD_SECONDS = 120
# In multiples of the `held_connections` setting.
HELD_LIMITS = (
    Limit(HELD_SECONDS, 1, each=1),
    Limit(HELD_SECONDS, 1.6, each=20, sources=2),
    Limit(HELD_SECONDS, 1.6, each=4, sources=2, needs=TRICKLE),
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
        f"{case.trigger[DPORT]} open {lasting(evidence)}, sending next to nothing and getting no data back."
    )
    return Finding(Attack.SLOW_RATE, evidence, reason, (TARGET,), _SCOPE, breach.least_pace)
