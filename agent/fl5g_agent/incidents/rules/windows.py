"""Flows without addresses, which have no shape: a class must hold enough of a window of rows."""

import numpy as np

from fl5g_agent.incidents.alert import Attack
from fl5g_agent.incidents.case import Case, Finding, Scope
from fl5g_agent.incidents.rows import CHANNEL, TARGET, UNTIMED_ROW_MS, VERDICT
from fl5g_agent.incidents.traits import ANONYMOUS, PING, SPENT
from fl5g_shared.flows.schema import CLASSES

WINDOW_ROWS = 1000
WINDOW_SECONDS = WINDOW_ROWS * UNTIMED_ROW_MS / 1000
# These two floods leave few records: 3% and 11% of their captures in 5G-NIDD, where others hold 20% or more.
SPARSE = {"ICMPFlood": 20, "SYNFlood": 70}
NEEDED = np.array([SPARSE.get(name, 130) for name in CLASSES], np.int32)


def judge(case: Case) -> Finding | None:
    verdict = case.trigger[VERDICT]
    rows = case.sharing(TARGET)
    counting = rows.have(ANONYMOUS, SPENT) & case.like(rows, VERDICT) & (case.ages(rows) < WINDOW_SECONDS)
    if CLASSES[verdict] == "ICMPFlood":
        counting &= rows[CHANNEL] == PING
    evidence = rows.take(counting)
    if len(evidence) < NEEDED[verdict]:
        return None
    reason = (
        f"The model called {len(evidence)} of the last {WINDOW_ROWS:,} flows or fewer {CLASSES[verdict]}; "
        "the flows have no addresses."
    )
    identity, least_pace = (TARGET, VERDICT), float(NEEDED[verdict]) / WINDOW_SECONDS / 3
    attack = Attack.of_class(CLASSES[verdict])
    return Finding(attack, evidence, reason, identity, Scope(identity, ANONYMOUS), least_pace, False)
