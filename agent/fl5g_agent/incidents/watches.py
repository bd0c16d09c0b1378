"""What the tripwires count, and which rule each one calls on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.case import Case, Finding
from fl5g_agent.incidents.rows import CHANNEL, DPORT, PACE, SOURCE, SPORT, TARGET, TRAITS, VERDICT, Ints, Rows
from fl5g_agent.incidents.rules import connections, floods, scans, windows
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.traits import (
    ANONYMOUS,
    CONVERSED,
    DATAGRAM,
    FLAGGED,
    FUTILE,
    HELD,
    LATER,
    LONE_SYN_ACK,
    MIDSTREAM,
    PROBE,
    REFLECTED,
    REPLY,
    RETRIED,
    SCANNED,
    SERVED,
)

MOST_FORCE = 10_000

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
    ports = Watch(
        scans.judge_ports, (*pair, CHANNEL), scans.SCAN_SECONDS, settings.scan_ports, PROBE, innocent
    )
    sweep_points = settings.sweep_hosts * scans.ANSWERED_FACTOR
    hosts = Watch(
        scans.judge_hosts, (SOURCE, CHANNEL, DPORT), scans.SWEEP_SECONDS, sweep_points, PROBE, innocent
    )
    window_points = 0.7 * windows.NEEDED.max()
    classes = Watch(windows.judge, (TARGET, VERDICT), windows.WINDOW_SECONDS, window_points, ANONYMOUS)
    return (
        ports._replace(changing=DPORT),
        hosts._replace(changing=TARGET, points=_misses),
        Watch(floods.judge, (TARGET, CHANNEL), 10, 32 * scale, FUTILE, SCANNED, points=_force),
        Watch(floods.judge, service, 10, 100 * scale, FUTILE | SCANNED, points=_force),
        Watch(floods.judge, service, 10, 100 * scale, FUTILE | RETRIED, SCANNED),
        Watch(floods.judge, (TARGET,), 300, 24 * scale, LONE_SYN_ACK, changing=SOURCE),
        Watch(_judge_flagged, pair, 180, 100 * scale, FLAGGED, LATER | innocent),
        Watch(connections.judge_requests, service, 20, 30 * scale, SERVED, SCANNED, changing=SPORT),
        Watch(connections.judge_held, service, connections.HELD_SECONDS, 16, HELD | LATER, changing=SPORT),
        classes._replace(points=_rarity),
    )


def _judge_flagged(case: Case) -> Finding | None:
    return floods.judge(case) if case.has(FUTILE) else connections.judge_requests(case)


def _force(rows: Rows, chosen: NDArray[np.intp]) -> Ints:
    """A point a flow, more for a reflected or a fast one, and none for a client's second try."""
    traits = rows[TRAITS][chosen]
    speed = rows[PACE][chosen] // np.where(traits & MIDSTREAM, np.int32(1000), np.int32(25))
    points: Ints = np.minimum(speed, MOST_FORCE) + (traits & RETRIED == 0)
    return points + (traits & REFLECTED > 0) * np.int32(3)


def _misses(rows: Rows, chosen: NDArray[np.intp]) -> Ints:
    for_answer = rows[CHANNEL][chosen] != DATAGRAM
    return np.where(rows[TRAITS][chosen] & CONVERSED, for_answer, np.int32(scans.ANSWERED_FACTOR))


def _rarity(rows: Rows, chosen: NDArray[np.intp]) -> Ints:
    return (-(-windows.NEEDED.max() // windows.NEEDED))[rows[VERDICT][chosen]]  # type: ignore[no-any-return]
