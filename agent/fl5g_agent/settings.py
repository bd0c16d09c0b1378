"""The agent's configuration file."""

import socket
from pathlib import Path

from msgspec import field

from fl5g_agent.federation.settings import FederationSettings
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.outputs.settings import OutputSettings
from fl5g_agent.store.settings import BufferSettings, HistorySettings
from fl5g_shared.process.config import Settings
from fl5g_shared.process.ports import metrics_address


class AgentSettings(Settings, frozen=True):
    host: str = field(default_factory=socket.gethostname)
    listen: str | None = None  # both default to sockets in the state directory
    publish: str | None = None
    metrics: str = "127.0.0.1:9465"
    model: Path | None = None  # used until a federation has delivered one
    incidents: IncidentSettings = field(default_factory=IncidentSettings)
    outputs: OutputSettings = field(default_factory=OutputSettings)
    buffer: BufferSettings = field(default_factory=BufferSettings)
    history: HistorySettings = field(default_factory=HistorySettings)
    federation: FederationSettings = field(default_factory=FederationSettings)

    def __post_init__(self) -> None:
        metrics_address(self.metrics)
