"""What a sensor tells the agent about itself, every second."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from fl5g_shared.reading.decoding import Reading
from fl5g_shared.vocabulary import State

IDLE_SECONDS = 15


@dataclass
class Health:
    """Counters since the sensor started. Only one thread at a time writes any one of them."""

    state: Literal["starting", "capturing", "down", "stopped"] = "starting"
    packets: int = 0
    gtpu_packets: int = 0
    flows: int = 0
    packets_dropped_by_kernel: int = 0
    records_dropped_by_argus: int = 0
    records_dropped_by_sensor: int = 0
    restarts: int = 0
    last_traffic: float | None = None
    last_error: str | None = None

    def report(self, now: float, backlog: int) -> dict[str, Any]:
        idle = self.state == "capturing" and now - (self.last_traffic or 0) > IDLE_SECONDS
        error = {"down": self.last_error, "stopped": "it was stopped"}.get(self.state)
        return asdict(self) | {"state": "idle" if idle else self.state, "error": error, "backlog": backlog}


class ArgusLedger:
    """Reads the management records of an Argus that does its own capturing, over one connection.

    Each gives the packets received (as SrcPkts) and dropped (Sport), and the records written (DstPkts), since
    the one before. The first reaches back to before we connected, so it only starts the count.
    """

    def __init__(self, health: Health) -> None:
        self._health = health
        self._started = False
        self._missing = 0

    def note(self, reading: Reading) -> None:
        reports = reading.management
        if reports is not None:
            reports = reports.take(reports.state == State.CON)  # not those of its start and stop
            if len(reports) and not self._started:
                self._started, reports = True, reports.take(slice(1, None))
            self._health.packets += int(reports["SrcPkts"].sum())
            self._health.packets_dropped_by_kernel += int(reports["Sport"].sum())
            self._missing += int(reports["DstPkts"].sum())
        if self._started:
            self._missing -= len(reading.flows) + reading.rejected
        if self._missing > 0:
            self._health.records_dropped_by_argus += self._missing
            self._missing = 0
