"""Telling the user which format an input was read as, and what that lacks."""

import numpy as np

from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.layouts.argus import WHOLE
from fl5g_shared.flows.schema import Missing

_LACKS = {
    Missing.TTL: "TTLs",
    Missing.WINDOW: "TCP windows",
    Missing.TIMING: "handshake times",
    Missing.STATE: "states",
    Missing.CAUSE: "record causes",
    Missing.SPLIT: "counts by direction (estimated from the totals)",
    Missing.DURATION: "durations",
}


class FormatNotice:
    """For one input. Whole Argus records need no notice."""

    def __init__(self) -> None:
        self._told = {WHOLE.name: 0}

    def news(self, parsed: ParsedBatch) -> str | None:
        """What to say of this batch, unless it has been said."""
        name, groups = parsed.layout.name, int(np.bitwise_or.reduce(parsed.flows.missing))
        told = self._told.get(name)
        if not len(parsed.flows) or (told is not None and not groups & ~told):
            return None
        self._told[name] = groups | (told or 0)
        if told is not None:
            return f"some flows lack {_spelt(groups & ~told)}"
        of_all = int(np.bitwise_and.reduce(parsed.flows.missing)) & ~int(parsed.layout.some_lack)
        parts = {"it lacks": of_all, "some flows lack": groups & ~of_all}
        return "; ".join(
            [f"read as {name}", *(f"{who} {_spelt(some)}" for who, some in parts.items() if some)]
        )


def _spelt(groups: int) -> str:
    return ", ".join(words for group, words in _LACKS.items() if group & groups)
