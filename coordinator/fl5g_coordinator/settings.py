"""The coordinator's configuration file."""

from fl5g_coordinator.learning.settings import LearningSettings
from fl5g_shared.federation.kit import Address
from fl5g_shared.process.config import Duration, Settings
from fl5g_shared.process.ports import metrics_address

MIN_DEADLINE = 5


class CoordinatorSettings(Settings, frozen=True):
    interval: Duration = Duration(15 * 60)
    deadline: Duration = Duration(120)
    listen: str = ""
    metrics: str = "127.0.0.1:9466"
    learning: LearningSettings = LearningSettings()

    def __post_init__(self) -> None:
        metrics_address(self.metrics)
        if self.deadline < MIN_DEADLINE:
            raise ValueError(
                f"`deadline` must be at least {MIN_DEADLINE}s: stations ask for messages every 3 s"
            )
        if self.listen:
            Address.parse(self.listen)
