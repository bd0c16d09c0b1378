"""A crowd of subscribers made from captures of one subscriber each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_replay.generated.station import SUBSCRIBERS
from fl5g_replay.generated.traffic import START, hosts, in_time_order
from fl5g_shared.flows import Flows


def crowd(captures: Sequence[Flows], rng: np.random.Generator, subscribers: int, seconds: float) -> Flows:
    """Each subscriber plays one capture from a random moment within `seconds`, under an address of its own.

    Only the capture's busiest address is replaced, so all who play it share its servers, its resolver and its
    dead addresses. What would come after `seconds` wraps round to the start, so no flow is left out.
    """
    chosen = rng.integers(len(captures), size=subscribers)
    parts = []
    for number, capture in enumerate(captures):
        players = np.flatnonzero(chosen == number)
        flows = capture.take(np.tile(np.arange(len(capture)), len(players)))
        begins = rng.uniform(0, seconds, len(players)).repeat(len(capture))
        elapsed = flows["StartTime"] - capture["StartTime"].min()
        flows["StartTime"][:] = np.round(START + (begins + elapsed) % seconds, 6)
        own, _ = Counter(capture.src.to_pylist() + capture.dst.to_pylist()).most_common(1)[0]
        theirs = hosts(SUBSCRIBERS, players.repeat(len(capture)))
        src, dst = (pc.if_else(pc.equal(end, pa.scalar(own)), theirs, end) for end in (flows.src, flows.dst))
        parts.append(replace(flows, src=src, dst=dst))
    return in_time_order(parts)
