"""The coordinator's configuration file. `fl5g compare` runs on the same `[learning]` defaults."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from fl5g_shared.cli.config import Duration, Settings
from fl5g_shared.federation.plan import Share, TrainingPlan
from fl5g_shared.net import Address, metrics_address

Strategy = Literal["fedavg", "fedprox", "fedadam", "fedadagrad", "fedyogi", "median", "trimmed-mean"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
MIN_DEADLINE = 5

_Count = Annotated[int, Meta(ge=1)]
_Rate = Annotated[float, Meta(gt=0, le=10)]
_Momentum = Annotated[float, Meta(ge=0, lt=1)]


class FedProx(Settings, frozen=True):
    proximal_mu: Annotated[float, Meta(ge=0, le=1000)] = 0.0001


class FedAdam(Settings, frozen=True):
    eta: _Rate = 0.2
    beta_1: _Momentum = 0.1
    beta_2: _Momentum = 0.9
    tau: _Rate = 0.1


class FedAdagrad(Settings, frozen=True):
    eta: _Rate = 0.25
    tau: _Rate = 0.2


class FedYogi(FedAdam, frozen=True):
    eta: _Rate = 0.25
    tau: _Rate = 0.2


class LearningSettings(Settings, frozen=True):
    strategy: Strategy = "fedavg"
    rounds: _Count = 10  # in one run, at most
    min_rounds: _Count = 3
    patience: _Count = 2  # rounds without gain that end a run
    quorum: _Count = 1
    safeguards: bool = True  # drop oversized and harmful updates, bound shares, let stations refuse
    decay: Annotated[float, Meta(gt=0, le=1)] = 0.75  # of the stations' learning rate, from round to round
    whiten: bool = True  # the stations descend in whitened coordinates
    dropout: Share = 0.0  # of the features' values, in a run's first round: these are set to their mean
    steering: Annotated[float, Meta(ge=0, le=1)] = 0.0  # the strength of SCAFFOLD's shifts
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    local: TrainingPlan = TrainingPlan()
    fedprox: FedProx = FedProx()
    fedadam: FedAdam = FedAdam()
    fedadagrad: FedAdagrad = FedAdagrad()
    fedyogi: FedYogi = FedYogi()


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
