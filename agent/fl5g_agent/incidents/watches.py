"""What the tripwires count, and which rule each one calls on."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.case import Case, Finding
from fl5g_agent.incidents.rows import CHANNEL, DPORT, PACE, SOURCE, SPORT, TARGET, TRAITS, VERDICT, Ints, Rows
from fl5g_agent.incidents.rules import connections, floods, scans, windows
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.traits import (
    ANONYMOUS,
    ANSWERED,
    CONVERSED,
    DATAGRAM,
    FLAGGED,
    FUTILE,
    HELD,
    LATER,
    LONE_SYN_ACK,
    MIDSTREAM,
    PING,
    PROBE,
    REFLECTED,
    REPLY,
    RETRIED,
    SCANNED,
    SERVED,
)

# A flood's watch trips at FLOOD_POINTS. Counts are judged often only up to four times that, so a flow that is
# not FAST counts for a few points at most: a few dozen such flows then get a look when they have all arrived.
FLOOD_POINTS = 32
BRISK, FAST = 15, 300  # packets a second
BRISK_POINTS, REFLECTED_POINTS, MOST_POINTS = 2, 4, 10_000
PACE_PER_POINT, MIDSTREAM_PACE_PER_POINT = np.int32(25), np.int32(150)

Points = Callable[[Rows, NDArray[np.intp]], Ints]


class Watch(NamedTuple):
    """Counts the rows with some traits, by key and by window, and calls `judge` as a count passes `first`.

    A watch only saves work: it must trip on anything that its rule would find, and seldom otherwise.
    """

    judge: Callable[[Case], Finding | None]
    key: tuple[int, ...]
    seconds: float
    first: float
    needs: int
    lacks: int = 0
    changing: int | None = None  # a row counts only if this field differs from the last row's
    points: Points | None = None  # what each row counts for, if not 1


def watches(settings: IncidentSettings) -> tuple[Watch, ...]:
    scale, innocent = settings.flood_scale, REPLY | SCANNED
    pair, service = (SOURCE, TARGET), (SOURCE, TARGET, DPORT)
    probes = partial(Watch, needs=PROBE, lacks=innocent)
    flood = partial(Watch, floods.judge, seconds=10)
    return (
        probes(
            scans.judge_ports,
            key=(*pair, CHANNEL),
            seconds=scans.SCAN_SECONDS,
            first=settings.scan_ports,
            changing=DPORT,
        ),
        probes(
            scans.judge_hosts,
            key=(SOURCE, CHANNEL, DPORT),
            seconds=scans.SWEEP_SECONDS,
            first=settings.sweep_hosts * scans.ANSWERED_FACTOR,
            changing=TARGET,
            points=_misses,
        ),
        # Any flood; a scanner's flood on one port; one source's retried SYNs; a thin SYN-ACK reflection.
        flood(key=(TARGET, CHANNEL), first=FLOOD_POINTS * scale, needs=FUTILE, lacks=SCANNED, points=_force),
        flood(key=service, first=100 * scale, needs=FUTILE | SCANNED, points=_force),
        flood(key=service, first=100 * scale, needs=FUTILE | RETRIED, lacks=SCANNED),
        flood(key=(TARGET,), seconds=300, first=24 * scale, needs=LONE_SYN_ACK, changing=SOURCE),
        Watch(
            _judge_flagged, key=pair, seconds=180, first=100 * scale, needs=FLAGGED, lacks=LATER | innocent
        ),
        Watch(
            connections.judge_requests,
            key=service,
            seconds=20,
            first=30 * scale,
            needs=SERVED,
            lacks=SCANNED,
            changing=SPORT,
        ),
        Watch(
            connections.judge_held,
            key=service,
            seconds=connections.HELD_SECONDS,
            first=16,
            needs=HELD | LATER,
            changing=SPORT,
        ),
        Watch(
            windows.judge,
            key=(TARGET, VERDICT),
            seconds=windows.WINDOW_SECONDS,
            first=0.7 * windows.NEEDED.max(),
            needs=ANONYMOUS,
            points=_rarity,
        ),
    )


def _judge_flagged(case: Case) -> Finding | None:
    return floods.judge(case) if case.has(FUTILE) else connections.judge_requests(case)


def _force(rows: Rows, chosen: NDArray[np.intp]) -> Ints:
    """A point a flow, more for a reflected or a fast one, and none for a client's second try."""
    traits, pace = rows[TRAITS][chosen], rows[PACE][chosen]
    points: Ints = np.maximum(traits & RETRIED == 0, (traits & REFLECTED > 0) * np.int32(REFLECTED_POINTS))
    if len(brisk := (pace >= BRISK).nonzero()[0]):
        pace = pace[brisk]
        speed = pace // np.where(traits[brisk] & MIDSTREAM, MIDSTREAM_PACE_PER_POINT, PACE_PER_POINT)
        points[brisk] = np.maximum(points[brisk], np.clip(speed * (pace >= FAST), BRISK_POINTS, MOST_POINTS))
    return points


def _misses(rows: Rows, chosen: NDArray[np.intp]) -> Ints:
    """What `scans` gives for a host: more if it was not reached, and nothing for a name server that was."""
    channel = rows[CHANNEL][chosen]
    reached = rows[TRAITS][chosen] & np.where(channel == PING, np.int32(ANSWERED), np.int32(CONVERSED))
    for_answer = (channel != DATAGRAM) | (rows[DPORT][chosen] != scans.DNS)
    return np.where(reached, for_answer, np.int32(scans.ANSWERED_FACTOR))


def _rarity(rows: Rows, chosen: NDArray[np.intp]) -> Ints:
    return (-(-windows.NEEDED.max() // windows.NEEDED))[rows[VERDICT][chosen]]  # type: ignore[no-any-return]
