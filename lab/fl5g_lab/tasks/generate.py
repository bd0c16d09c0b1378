"""Generated flows. Light enough for `--help`."""

from typing import TYPE_CHECKING

from fl5g_shared.errors import ConfigError

if TYPE_CHECKING:
    from fl5g_shared.flows.batch import Flows

DEFAULT_FLOWS = 20_000
MAX_FLOWS = 5_000_000  # they are made in memory


def generate(flows: int, scenario: str | None, seed: int) -> "Flows":
    if not 1 <= flows <= MAX_FLOWS or seed < 0:
        raise ConfigError(f"--flows must be from 1 to {MAX_FLOWS:,}, and --seed must not be negative")

    import numpy as np

    from fl5g_replay.scenarios.station import station_stream
    from fl5g_replay.scenarios.traffic import load_scenarios

    rng, scenarios = np.random.default_rng(seed), load_scenarios()
    if scenario and scenario not in scenarios:
        raise ConfigError(f"there is no scenario {scenario!r}; there are {', '.join(scenarios)}")
    return scenarios[scenario].flows(rng) if scenario else station_stream(rng, flows)
