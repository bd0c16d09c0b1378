"""Named stretches of generated traffic, each with the incidents that it should raise."""

from pathlib import Path

import msgspec
import numpy as np

from fl5g_replay.generated.traffic import Traffic, generate, in_time_order
from fl5g_shared.flows import Flows
from fl5g_shared.process.config import Settings

FILES = ("floods.toml", "scans.toml", "connections.toml", "innocent.toml")


class Expected(Settings, frozen=True):
    signature: str
    victim: str  # an address, or the subnet that it must be in


class Scenario(Settings, frozen=True):
    traffic: tuple[Traffic, ...]
    expect: tuple[Expected, ...] = ()

    def flows(self, rng: np.random.Generator) -> Flows:
        return in_time_order([generate(traffic, rng) for traffic in self.traffic])


def load_scenarios() -> dict[str, Scenario]:
    text = "\n".join((Path(__file__).parent / name).read_text() for name in FILES)
    return msgspec.toml.decode(text, type=dict[str, Scenario])
