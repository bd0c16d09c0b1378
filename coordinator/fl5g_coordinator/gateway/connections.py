"""What the gateway has heard from each station. Times are monotonic seconds, and are arguments."""

import math
from dataclasses import dataclass

from fl5g_shared.federation import check_in
from fl5g_shared.federation.check_in import CheckIn

ONLINE_WITHIN = 3 * check_in.PERIOD
ASKS_WITHIN = 20.0  # an idle SuperNode asks for messages every 3 s


def poll_period(stations: int) -> float:
    """How often to ask the SuperLink about each station, so that it is never asked over 25 times a second."""
    return 0.15 + 0.04 * stations


@dataclass
class StationConnection:
    report: CheckIn | None = None
    checked_in: float = -math.inf
    asked: float = -math.inf  # when its SuperNode last asked for a message
    working: bool = False  # and was given one
    bytes_in: int = 0
    bytes_out: int = 0

    def online(self, now: float) -> bool:
        return now - self.checked_in < ONLINE_WITHIN

    def stalled(self, now: float, deadline: float) -> bool:
        """Flower's own heartbeat goes on while a SuperNode waits for ever, so judge it by its requests."""
        return now - self.asked > ASKS_WITHIN + (deadline if self.working else 0)

    def ready(self, now: float, deadline: float) -> bool:
        return self.online(now) and not self.stalled(now, deadline)

    def disconnect(self) -> None:
        self.asked, self.working = -math.inf, False
