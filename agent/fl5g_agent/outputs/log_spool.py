"""The agent's own log as one more output, so that a stuck reader of stderr cannot stall detection."""

import io
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fl5g_agent.outputs.courier import Courier
from fl5g_agent.outputs.sink import STDERR, Descriptor
from fl5g_agent.outputs.spool import Spool

SPOOL_BYTES = 1 << 20
DRAIN_SECONDS = 1


@contextmanager
def spooled_log() -> Iterator[None]:
    spool = Spool("log", SPOOL_BYTES)
    courier = Courier("log", spool, Descriptor(STDERR), lambda: None)
    with ExitStack() as leaving:
        leaving.callback(courier.stop, 0)
        leaving.callback(lambda: courier.drain(time.monotonic() + DRAIN_SECONDS))
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                leaving.callback(handler.setStream, handler.setStream(_Lines(spool)))
        yield


class _Lines(io.TextIOBase):
    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def write(self, text: str) -> int:
        self._spool.put(text.removesuffix("\n").encode(errors="backslashreplace"))
        return len(text)
