"""The `[federation]` table of the agent's configuration."""

from ipaddress import IPv4Address
from typing import Annotated

from msgspec import Meta

from fl5g_shared.process.config import Settings


class FederationSettings(Settings, frozen=True):
    runtime_host: str = "127.0.0.1"
    runtime_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    nice: Annotated[int, Meta(ge=0, le=19)] = 5

    def __post_init__(self) -> None:
        if not IPv4Address(self.runtime_host).is_loopback:
            raise ValueError(
                "`runtime_host` must be a loopback address: Flower's Runtime API is not for the network"
            )
