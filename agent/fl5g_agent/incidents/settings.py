"""The `[incidents]` table of the agent's configuration."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fl5g_shared.cli.config import Duration
from fl5g_shared.net import parse_subnet
from fl5g_shared.rules.language import Limits


class IncidentSettings(Limits, frozen=True):
    quiet: Duration = Duration(240)
    idle: Duration = Duration(30)
    update_every: Duration = Duration(300)
    lookback: Annotated[int, Meta(ge=10_000, le=10_000_000)] = 120_000
    rules_only: bool = False  # without the host model
    rules: Path | None = None  # a file that adds to the shipped rules, or changes them
    subscriber_nets: tuple[str, ...] = ()  # the pools of subscribers' addresses
    core_nets: tuple[str, ...] = ()  # where the core's ends of tunnels are

    def __post_init__(self) -> None:
        for subnet in (*self.subscriber_nets, *self.core_nets):
            parse_subnet(subnet)
        if min(self.quiet, self.idle, self.update_every) < 1:
            raise ValueError("quiet, idle and update_every must each be at least 1s")
