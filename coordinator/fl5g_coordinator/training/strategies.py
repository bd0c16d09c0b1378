"""Aggregation by Flower's stock strategies, as a function from updates and optimiser state to new ones."""

from collections.abc import Sequence

import numpy as np
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as stock
from msgspec.structs import asdict

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training.model_store import Optimiser
from fl5g_shared.model.weights import Weights

TRIMMED_SHARE = 0.2

_Adaptive = stock.FedAdam | stock.FedAdagrad | stock.FedYogi


def aggregate(
    settings: LearningSettings, model: Weights, updates: Sequence[tuple[Weights, float]], state: Optimiser
) -> tuple[Weights, Optimiser]:
    """Combine validated updates, each with its weight. State left by another strategy is ignored."""
    if state.strategy != settings.strategy:
        state = Optimiser(settings.strategy)
    strategy = _strategy(settings, len(updates))
    if isinstance(strategy, _Adaptive):
        strategy.current_arrays, strategy.m_t, strategy.v_t = model, state.momentum, state.variance
    arrays, _ = strategy.aggregate_train(state.steps + 1, [reply(*update) for update in updates])
    assert arrays is not None, "there is at least one update"
    weights = {name: arrays[name].numpy().astype(np.float32) for name in model}  # FedAdam gives float64
    moments = (strategy.m_t, strategy.v_t) if isinstance(strategy, _Adaptive) else (None, None)
    return weights, Optimiser(settings.strategy, state.steps + 1, *moments)


def _strategy(settings: LearningSettings, updates: int) -> stock.FedAvg:
    match settings.strategy:
        case "fedavg" | "fedprox":  # FedProx differs only in the stations' loss
            return stock.FedAvg()
        case "fedadam":
            return stock.FedAdam(**asdict(settings.fedadam))
        case "fedadagrad":
            return stock.FedAdagrad(**asdict(settings.fedadagrad))
        case "fedyogi":
            return stock.FedYogi(**asdict(settings.fedyogi))
        case "median":
            return stock.FedMedian()
        case "trimmed-mean":  # a fifth of three or four updates is none, so those lose one at each end
            return stock.FedTrimmedAvg(beta=0.4 if updates in (3, 4) else TRIMMED_SHARE)
    raise ValueError(f"{settings.strategy} is not a stock strategy")


def arrays_of(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in weights.items()})


def reply(weights: Weights, share: float, node: int = 0) -> Message:
    """Flower's strategies take messages. Given its metadata, one can be made outside a Flower run."""
    content = RecordDict({"arrays": arrays_of(weights), "metrics": MetricRecord({"num-examples": share})})
    metadata = Metadata(0, "", node, 0, "", "", 0, 0, "train")
    message: Message = Message(content=content, metadata=metadata)  # type: ignore[call-overload]
    return message
