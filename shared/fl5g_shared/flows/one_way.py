"""Passing an input's batches through pairing, if they hold one-way records."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from dataclasses import replace
from itertools import chain

from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.sampled import SamplingRate, with_likely_answers
from fl5g_shared.service.children import in_background

PIPE_WAIT_SECONDS = 10  # for the other direction
POLL_SECONDS = 0.5
LEAST_COUNTS = 3  # different counts of packets with one divisor, before a file is taken as sampled


def paired(batches: Iterable[ParsedBatch], piped: bool = False) -> Iterator[ParsedBatch]:
    rest = iter(batches)
    for parsed in rest:
        if parsed.layout.one_way:
            yield from _paired(chain([parsed], _with_pauses(rest) if piped else rest), piped)
        else:
            yield parsed


def _paired(batches: Iterator[ParsedBatch | None], piped: bool) -> Iterator[ParsedBatch]:
    from fl5g_shared.flows.pairing import Pairer

    pairer, sampling, rate = Pairer(), SamplingRate(LEAST_COUNTS), 1

    def answered(released: list[ParsedBatch]) -> Iterator[ParsedBatch]:
        return (replace(one, flows=with_likely_answers(one.flows, rate)) for one in released)

    try:
        for parsed in batches:
            if parsed and len(parsed.flows) and not parsed.layout.one_way:
                yield from (*answered(pairer.finish()), parsed)
            elif parsed:
                rate = sampling.after(parsed.flows)
                yield from answered(pairer.add(parsed, time.monotonic()))
            if piped:  # in steps, as each release is a pass over all that waits
                yield from answered(pairer.added_by((time.monotonic() - PIPE_WAIT_SECONDS) // 1))
    except Exception:
        yield from answered(pairer.finish())  # the flows before the damage
        raise
    yield from answered(pairer.finish())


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
