"""The `[buffer]` and `[history]` tables of the agent's configuration."""

from typing import Annotated

from msgspec import Meta

from fl5g_shared.process.config import Duration, Settings

Room = Annotated[int, Meta(ge=100, le=1_000_000)]


class BufferSettings(Settings, frozen=True):
    per_class: Room = 10_000


class HistorySettings(Settings, frozen=True):
    flows_per_hour: Room = 20_000
    keep_flows: Duration = Duration.parse("7d")
    keep_incidents: Duration = Duration.parse("90d")
    max_incidents: Annotated[int, Meta(ge=1)] = 5000
