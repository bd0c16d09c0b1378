"""What a sensor tells the agent about itself."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

IDLE_SECONDS = 15


@dataclass
class Health:
    """Counters since the sensor started. Only one thread at a time writes any one of them."""

    state: Literal["starting", "capturing", "down", "stopped"] = "starting"
    packets: int = 0
    gtpu_packets: int = 0
    duplicate_packets: int = 0
    unparsed_packets: int = 0
    mostly_unparsed: bool = False
    flows: int = 0
    flows_evicted: int = 0
    packets_dropped_by_kernel: int = 0
    packets_dropped_by_sensor: int = 0
    packets_refused: int = 0
    sequence_errors: int = 0
    records_dropped_by_argus: int = 0
    records_dropped_by_sensor: int = 0
    restarts: int = 0
    last_traffic: float | None = None
    last_error: str | None = None

    def report(self, now: float, backlog: int) -> dict[str, Any]:
        idle = self.state == "capturing" and now - (self.last_traffic or 0) > IDLE_SECONDS
        error = {"down": self.last_error, "stopped": "it was stopped"}.get(self.state)
        return asdict(self) | {"state": "idle" if idle else self.state, "error": error, "backlog": backlog}
