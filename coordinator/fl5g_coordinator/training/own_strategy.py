"""A user's own Flower strategy: finding it by `module:Class`, and asking it for a round's weights.

The stations have trained, and the safeguards have dropped bad updates, before the strategy is asked. So the
messages from its `configure_train` are not sent. They only select the updates that `aggregate_train` gets.
"""

import copy
import hashlib
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import msgspec
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training.strategies import arrays_of, reply
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.flower import allow_messages
from fl5g_shared.model.weights import Weights

MAX_CAUSE = 400
MAX_POLLS = 10  # in one round; Flower asks once a second while it waits for more nodes
MAX_MU = 1000


class StrategyError(ConfigError):
    """The user's strategy cannot be made, has raised, or has given weights that cannot be used."""


def instance(name: str, settings: LearningSettings, given: object = None) -> Strategy:
    """A new one. `given` is a class or an instance, which is then not imported."""
    with _blamed(name, "cannot be imported"):
        found = pkgutil.resolve_name(name) if given is None else given
    if not issubclass(found if isinstance(found, type) else type(found), Strategy):
        raise StrategyError(f"the strategy {name} must be a subclass of flwr.serverapp.strategy.Strategy")
    with _blamed(name, "cannot be made"):
        arguments = copy.deepcopy(settings.arguments.get(name, {}))
        return cast(Strategy, found(**arguments) if isinstance(found, type) else copy.deepcopy(found))


class OwnStrategy:
    """For one of the two models. An instance lasts while each round builds on the weights that it gave."""

    def __init__(self, name: str, make: Callable[[], Strategy], model: str) -> None:
        self._name, self._make, self._model = name, make, model
        self._strategy: Strategy | None = None
        self._gave: Weights | None = None
        self._round = 0

    def proximal_mu(self) -> float:
        """The stations' half of Flower's FedProx."""
        self._strategy = self._strategy or self._make()
        with _blamed(self._name, "has a bad proximal_mu"):
            mu = float(getattr(self._strategy, "proximal_mu", 0))
            if not 0 <= mu <= MAX_MU:
                raise ValueError(f"it must be from 0 to {MAX_MU}")
        return mu

    def aggregate(self, model: Weights, updates: Mapping[str, tuple[Weights, float]]) -> Weights:
        if self._strategy is None or (self._gave and not _equal(self._gave, model)):
            self._strategy, self._gave, self._round = self._make(), None, 0
        self._round += 1
        strategy, nodes = self._strategy, {_node_id(name): update for name, update in updates.items()}
        allow_messages()
        with _blamed(self._name, f"failed on the {self._model} model"):
            _ask_no_more_than(strategy, len(nodes))
            config, grid = ConfigRecord({"model": self._model}), cast(Grid, _Nodes(list(nodes)))
            messages = strategy.configure_train(self._round, arrays_of(model), config, grid)
            chosen = {message.metadata.dst_node_id for message in messages}
            replies = [reply(*update, node) for node, update in nodes.items() if node in chosen]
            arrays, _ = strategy.aggregate_train(self._round, replies)
            self._gave = _checked(arrays, model)
        return self._gave

    def require(self, reason: str) -> None:
        """Raise if the safeguards have a reason against its weights."""
        if reason:
            cause = reason.partition(". ")[0]  # the rest is advice to a station
            raise StrategyError(f"the strategy {self._name} failed on the {self._model} model: {cause}")


class _Nodes:
    """As much of a Grid as `configure_train` needs."""

    def __init__(self, nodes: list[int]) -> None:
        self._nodes, self._polls = nodes, 0

    def get_node_ids(self) -> list[int]:
        self._polls += 1
        if self._polls > MAX_POLLS:
            raise RuntimeError(f"it waits for more than the {len(self._nodes)} stations that sent an update")
        return list(self._nodes)


def _ask_no_more_than(strategy: object, stations: int) -> None:
    """Flower's strategies wait for two nodes by default. Here that is for the `quorum` setting to say."""
    while isinstance(strategy, Strategy):
        for name in {"min_train_nodes", "min_available_nodes"} & vars(strategy).keys():
            setattr(strategy, name, min(getattr(strategy, name), stations))
        strategy = vars(strategy).get("strategy")  # that of a wrapper, as for differential privacy


def _checked(arrays: Any, model: Weights) -> Weights:
    if not isinstance(arrays, ArrayRecord):
        raise TypeError(f"aggregate_train gave {type(arrays).__name__} in place of an ArrayRecord")
    if set(arrays) != set(model):
        raise ValueError(f"its arrays must be named {', '.join(model)}")
    weights = {name: arrays[name].numpy().astype(np.float32) for name in model}
    for name, array in weights.items():
        if array.shape != model[name].shape or not np.isfinite(array).all():
            raise ValueError(f"its array {name} must be finite, and of shape {model[name].shape}")
    return weights


def _equal(one: Weights, other: Weights) -> bool:
    return all(np.array_equal(one[name], other[name]) for name in one)


def _node_id(station: str) -> int:
    return int.from_bytes(hashlib.sha256(station.encode()).digest()[:7])


@contextmanager
def _blamed(name: str, what: str) -> Iterator[None]:
    """Whatever the user's code raises becomes one line, with the last place in that code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        module = name.partition(":")[0]
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module]
        cause = f"{type(error).__name__}: {error}"[:MAX_CAUSE] + (f" (line {lines[-1]})" if lines else "")
        raise StrategyError(printable(f"the strategy {name} {what}: {cause}")) from error


if __name__ == "__main__":  # see `settings.check_strategy`
    learning = msgspec.json.decode(sys.stdin.buffer.read(), type=LearningSettings)
    try:
        instance(learning.strategy, learning)
    except StrategyError as refusal:
        sys.exit(str(refusal))
