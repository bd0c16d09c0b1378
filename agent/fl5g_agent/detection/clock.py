"""An origin's clock, which the times of its flows move on."""

from typing import Any

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_shared.compiled import in_place
from fl5g_shared.flows.schema import Missing

UNTIMED_SECONDS = 0.02  # flows without times or addresses are spaced evenly, whatever the replay rate
LONGEST_STEP, WILD_STEP, LATEST_TIME = 15, 3000, 1e12
SET_BACK_FLOWS = 1000  # so many whole connections in a row that are all long past mean that time was set back

CLOCK = np.dtype([(name, np.float64) for name in ("now", "elapsed", "time", "given", "rows", "past")])
_UNCUT = int(Missing.CAUSE)


@in_place
def advance(flow: Any, clock: Any, addressed: bool) -> None:
    """Counters go by a flow's own time, and a time far from the last is believed once the next agrees.

    Incidents end by the clock, which moves by short steps, so other traffic ends one and a jump cannot.
    """
    given = flow.numbers[r.START]
    if not addressed or not abs(given) < LATEST_TIME:
        given = clock.time + UNTIMED_SECONDS if clock.rows else 0.0
    believed = not clock.rows or min(abs(given - clock.time), abs(given - clock.given)) < WILD_STEP
    time = given if believed else clock.time
    if flow.codes[r.MISSING] & _UNCUT and clock.rows and given < clock.time:
        # A whole connection is written when it ends, however long ago it began.
        clock.past = clock.past + 1 if clock.time - given >= WILD_STEP else 0
        if clock.past < SET_BACK_FLOWS:
            flow.time, flow.clock = given, clock.now
            return
        time = given
    clock.past = 0
    clock.elapsed += min(max(time - clock.time, -LONGEST_STEP), LONGEST_STEP) if clock.rows else 0.0
    clock.now, clock.time, clock.given, clock.rows = (
        max(clock.now, clock.elapsed),
        time,
        given,
        clock.rows + 1,
    )
    clock.elapsed = max(clock.elapsed, clock.now - 4 * LONGEST_STEP)
    flow.time, flow.clock = time, clock.now
