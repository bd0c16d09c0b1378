"""A file's flows in batches for `detect`: large ones from the disk, and prompt ones from a pipe."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from fl5g_shared.errors import Fl5gError
from fl5g_shared.flows import Flows
from fl5g_shared.reading.files import read_flows

BATCH_ROWS = 24_000  # enough that the incident stage's fixed cost hardly counts
BATCH_PARTS = 64
PARTS_AHEAD = 6
LULL_SECONDS = 1


class Batch(NamedTuple):
    flows: Flows  # with corrected labels
    relabelled: int
    rejected: int

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        flows, relabelled, rejected = zip(*parts, strict=True)
        return cls(Flows.concat(flows), sum(relabelled), sum(rejected))


def batches(name: str, in_a_lull: Callable[[], None]) -> Iterator[Batch]:
    """Parse on a second thread, which uses a second core and lets incidents close while a pipe is silent."""
    parts = (Batch(*reading.flows.corrected(), reading.rejected) for reading in read_flows(name))
    if name == "-" or not Path(name).is_file():
        return _read_ahead(parts, in_a_lull)
    if len(os.sched_getaffinity(0)) == 1:
        return _gathered(parts)  # two threads would only spoil each other's caches
    return _gathered(_read_ahead(parts, in_a_lull))


def _gathered(parts: Iterable[Batch]) -> Iterator[Batch]:
    """What was read before a fault in the file still comes through."""
    waiting: list[Batch] = []
    try:
        for part in parts:
            waiting.append(part)
            if len(waiting) >= BATCH_PARTS or sum(len(one.flows) for one in waiting) >= BATCH_ROWS:
                batch, waiting = Batch.concat(waiting), []
                yield batch
    except (Fl5gError, OSError):
        if waiting:
            yield Batch.concat(waiting)
        raise
    if waiting:
        yield Batch.concat(waiting)


def _read_ahead(source: Iterable[Batch], in_a_lull: Callable[[], None]) -> Iterator[Batch]:
    ahead: queue.Queue[Batch | Exception | None] = queue.Queue(PARTS_AHEAD)

    def read() -> None:
        try:
            for batch in source:
                ahead.put(batch)
            ahead.put(None)
        except Exception as error:  # noqa: BLE001  (raised again below)
            ahead.put(error)

    threading.Thread(target=read, name="reader", daemon=True).start()
    while True:
        try:
            item = ahead.get(timeout=LULL_SECONDS)
        except queue.Empty:
            in_a_lull()
            continue
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        yield item
