"""What a study is asked to do, and the names of its parts. Light enough for `--help`."""

from typing import Literal

from msgspec import Struct

from fl5g_coordinator.settings import LearningSettings, Strategy

Profile = Literal["live", "paper", "as-published"]
PAPER_STRATEGIES: tuple[Strategy, ...] = ("fedavg", "fedprox", "fedadam", "fedadagrad", "fedyogi")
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
    files: tuple[str, ...]
    tracks: tuple[Profile, ...] = ("live", "paper")  # the first gives the headline figures
    test: str | None = None
    strategies: tuple[Strategy, ...] = PAPER_STRATEGIES
    baselines: bool = True
    seeds: tuple[int, ...] = (0,)
    stations: int | None = None  # deal one file out to this many
    skew: float | None = None  # Dirichlet's alpha, for dealing
    steps: int | None = None  # in each round; by default the settings', or one pass over the rows if more
    learning: LearningSettings = LearningSettings()


def title(contender: str) -> str:
    return _TITLES.get(contender) or f"Station {contender.removeprefix(ALONE)} alone"
