"""Passing an input's batches through pairing, if they hold one-way records."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from itertools import chain

from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.service.children import in_background

PIPE_WAIT_SECONDS = 10  # for the other direction
POLL_SECONDS = 0.5


def paired(batches: Iterable[ParsedBatch], piped: bool = False) -> Iterator[ParsedBatch]:
    rest = iter(batches)
    for parsed in rest:
        if parsed.layout.one_way:
            yield from _paired(chain([parsed], _with_pauses(rest) if piped else rest), piped)
        else:
            yield parsed


def _paired(batches: Iterator[ParsedBatch | None], piped: bool) -> Iterator[ParsedBatch]:
    from fl5g_shared.flows.pairing import Pairer

    pairer = Pairer()
    try:
        for parsed in batches:
            if parsed and len(parsed.flows) and not parsed.layout.one_way:
                yield from (*pairer.finish(), parsed)
            elif parsed:
                yield from pairer.add(parsed, time.monotonic())
            if piped:  # in steps, as each release is a pass over all that waits
                yield from pairer.added_by((time.monotonic() - PIPE_WAIT_SECONDS) // 1)
    except Exception:
        yield from pairer.finish()  # the flows before the damage
        raise
    yield from pairer.finish()


def _with_pauses(batches: Iterator[ParsedBatch]) -> Iterator[ParsedBatch | None]:
    """Gives None now and then while the pipe is silent."""
    read: list[ParsedBatch | None] = []
    while True:
        reading = in_background(lambda: read.append(next(batches, None)))
        while not wait([reading], POLL_SECONDS).done:
            yield None
        reading.result()
        if not (parsed := read.pop()):
            return
        yield parsed
