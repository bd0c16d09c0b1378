"""Random columns, and flow records made of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Cause, Proto, State

Column = NDArray[Any]
Value = Column | float

STATUS_INTERVAL = 5.0
# Frame sizes on Ethernet: an empty datagram or ping, TCP without options, with MSS alone, and Linux's SYN.
EMPTY, BARE_TCP, MSS_SYN, LINUX_SYN = 42, 54, 58, 74
MIN_FRAME, FULL_FRAME = 60, 1514
MAX_PROBE_PAYLOAD = 100  # of nearly all Nmap's UDP probes


@dataclass(frozen=True)
class RandomColumns:
    """Each throw gives a value for each of `size` flows."""

    rng: np.random.Generator
    size: int

    def pick(self, *options: Value) -> Column:
        """One of the options. Name one twice to make it twice as likely."""
        columns = np.array([np.broadcast_to(option, self.size) for option in options])
        return np.asarray(columns[self.rng.integers(len(options), size=self.size), np.arange(self.size)])

    def chance(self, probability: float) -> Column:
        return self.rng.random(self.size) < probability

    def whole(self, low: int, high: int) -> Column:
        return self.rng.integers(low, high, self.size, endpoint=True)

    def even(self, low: float, high: float) -> Column:
        return self.rng.uniform(low, high, self.size)

    def spread(self, low: float, high: float) -> Column:
        """Every order of magnitude between the bounds is as likely as any other."""
        return np.exp(self.even(np.log(low), np.log(high)))

    def count(self, low: int, high: int) -> Column:
        return np.floor(self.spread(low, high + 1))

    def record(
        self,
        proto: Proto,
        state: State | Column,
        sent: tuple[Value, Value],
        received: tuple[Value, Value] = (0, 0),
        *,
        first: bool | Column = True,
        lasting: Value = 0,
        **measures: Value,
    ) -> Flows:
        """Flows as Argus would print them. `sent` and `received` are each (packets, mean frame size)."""
        several = np.add(sent[0], received[0]) > 1
        columns = {"sTtl": 64, "SynAck": 0, "AckDat": 0, **measures}
        for name, packets in (("SrcWin", sent[0]), ("DstWin", received[0])):
            columns[name] = np.where(packets, np.round(columns.get(name, np.nan)), np.nan)
        return Flows.of(
            self.size,
            Proto=proto,
            State=state,
            Cause=np.where(first, Cause.START, Cause.STATUS),
            Dur=np.round(np.minimum(lasting, STATUS_INTERVAL) * several, 6),
            SrcPkts=sent[0],
            SrcBytes=np.round(np.multiply(*sent)),
            DstPkts=received[0],
            DstBytes=np.round(np.multiply(*received)),
            **columns,
        )


Kinds = dict[Callable[[RandomColumns], Flows], float]  # ways to make a record, and how common each is
