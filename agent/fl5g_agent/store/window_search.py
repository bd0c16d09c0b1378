"""Which windows of the history a label covers, and the output that each of them teaches."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fl5g_agent.store import window_samples
from fl5g_agent.store.history import HISTORY
from fl5g_agent.store.labels import Selection
from fl5g_agent.store.sampling import fair_share
from fl5g_agent.store.window_samples import Windows, concat, downsample
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.teaching import teachable

WINDOWS_PER_LABEL = 1000
MAY_MATCH = "(?1 IS NULL OR origin = ?1) AND latest >= ?2"


class Lesson(NamedTuple):
    """What a label teaches the host model."""

    windows: int
    ordinary: int  # of those, the ones left out: just like ordinary traffic, or of an attack's first flows


def search_windows(
    state_dir: Path, selection: Selection, output: int, excepted: Iterable[Selection] = ()
) -> dict[str, Windows]:
    """A bounded sample by origin, labelled with one of the host model's outputs."""
    found: dict[str, list[Windows]] = {}
    excepted = list(excepted)
    with HISTORY.reading(state_dir) as db:
        for (_, origin, _), chunk in window_samples.read(
            db, MAY_MATCH, selection.origin, selection.start - 1
        ):
            chunk = chunk[selection.covers(chunk, origin)]
            for other in excepted if len(chunk) else ():
                chunk = chunk[~other.covers(chunk, origin)]
            if len(chunk):
                chunk["label"] = output
                (parts := found.setdefault(origin, [])).append(chunk)
                if sum(map(len, parts)) > 10 * WINDOWS_PER_LABEL:
                    parts[:] = [downsample(concat(parts), WINDOWS_PER_LABEL)]
    share = fair_share([sum(map(len, parts)) for parts in found.values()], WINDOWS_PER_LABEL)
    return {origin: downsample(concat(parts), max(share, 1)) for origin, parts in found.items()}


def lesson_of(windows: Iterable[Windows]) -> Lesson:
    whole = concat(windows)
    return Lesson(len(whole), int(np.count_nonzero(~teachable(Examples(whole["x"], whole["label"])))))
