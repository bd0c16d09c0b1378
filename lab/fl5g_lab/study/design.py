"""A study's options, and the names of its methods. Light enough for `--help`."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from fl5g_coordinator.settings import LearningSettings, is_own

if TYPE_CHECKING:
    from fl5g_shared.flows.memory import Input

Profile = Literal["live", "paper", "as-published"]
PAPER_STRATEGIES = ("fedavg", "fedprox", "fedadam", "fedadagrad", "fedyogi")
CENTRAL, TREES, ALONE = "central", "trees", "alone-"
MAX_STATIONS = 100

_TITLES = {
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "fedadam": "FedAdam",
    "fedadagrad": "FedAdagrad",
    "fedyogi": "FedYogi",
    "median": "Median",
    "trimmed-mean": "Trimmed mean",
    CENTRAL: "All rows in one place",
    TREES: "Boosted trees, one place",
}


class StudyConfig(Struct, frozen=True):
    files: tuple["Input", ...]
    profiles: tuple[Profile, ...] = ("live", "paper")  # the first is the primary one
    test: "Input | None" = None
    strategies: tuple[str, ...] = PAPER_STRATEGIES
    baselines: bool = True
    seeds: tuple[int, ...] = (0,)
    stations: int | None = None  # split one file among this many
    skew: float | None = None  # Dirichlet's alpha, for that split
    steps: int | None = None  # in each round; by default the settings', or one pass over the rows if more
    learning: LearningSettings = LearningSettings()
    label_map: Path | None = None
    given: dict[str, object] = {}


def title(method: str) -> str:
    if is_own(method):
        return method.removeprefix("__main__:")
    return _TITLES.get(method) or f"Station {method.removeprefix(ALONE)} alone"
