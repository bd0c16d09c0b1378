"""What the coordinator tells its ServerApp. A run's own configuration would be sent to every station."""

from collections.abc import Mapping
from typing import Self

import msgspec

from fl5g_coordinator.learning.settings import LearningSettings
from fl5g_coordinator.schedule import Errand

VARIABLE = "FL5G_ORDER"


class Order(msgspec.Struct, frozen=True):
    errand: Errand
    state_dir: str
    deadline: float
    learning: LearningSettings

    def environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        return msgspec.json.decode(environment[VARIABLE], type=cls)
