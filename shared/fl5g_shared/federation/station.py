"""A station's side of a round: one encoded request in, one encoded reply out, and nothing kept in between."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import messages
from fl5g_shared.federation.messages import Confusion, LabelCounts
from fl5g_shared.model.host import HostParameters, OwnClass
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.weights import Weights
from fl5g_shared.training import teaching
from fl5g_shared.training.dataset import Dataset, Examples
from fl5g_shared.training.local import ambiguous, train
from fl5g_shared.training.validation import (
    check_finite,
    has_corrections,
    is_correcting,
    rejection_reason,
    score,
)

log = logging.getLogger(__name__)


class StationState(Protocol):
    """What a station keeps: on disk in an agent, in memory in a study."""

    @property
    def pinned(self) -> bool:
        """Whether an operator has told the station to stay on its model."""

    def labels(self) -> LabelCounts: ...

    def examples(self) -> Dataset: ...

    def windows(self, classes: Sequence[OwnClass]) -> Examples:
        """Its labelled host windows."""

    def current(self) -> ModelParameters: ...

    def install(self, model: ModelParameters) -> None: ...


def answer(request: bytes, state: StationState) -> bytes:
    try:
        return messages.encode(_reply(messages.decode_request(request), state))
    except (Fl5gError, OSError) as error:
        log.warning("declined the coordinator's request: %s", error)
        return messages.encode(messages.ErrorReply(str(error)[: messages.MAX_REASON]))


def _reply(request: messages.Request, state: StationState) -> messages.Reply:
    if isinstance(request, messages.StatusRequest):
        return _status(state)
    request.model.check(like=state.current().info)
    match request:
        case messages.TrainRequest():
            return _train(request, state)
        case messages.EvaluateRequest():
            return _evaluate(request, state)
        case messages.DeployRequest():
            return _deploy(request, state)


def _status(state: StationState) -> messages.StatusReply:
    model = state.current()
    info, has_host = model.info, model.host is not None
    return messages.StatusReply(info.federation, info.version, state.pinned, state.labels(), has_host)


def _train(request: messages.TrainRequest, state: StationState) -> messages.TrainReply:
    labels = state.labels()  # before the rows, so that labels that arrive in between still count as new
    training = state.examples().training
    rows = _unambiguous(training, request.model)
    if left_out := len(training.y) - len(rows.y):
        log.info("not training on %d Benign flows that look just like attacks; use an allow rule", left_out)
    host, gain = _teach(request.model.host_in_use, state, request.seed)
    if not len(rows.y):
        return messages.TrainReply(None, 0, labels, host=host, host_gain=gain)
    if request.shift is not None:
        request.model.with_weights(request.shift).check(like=request.model.info)
    weights = train(request, rows)
    return messages.TrainReply(weights, len(rows.y), labels, has_corrections(request.model, rows), host, gain)


def _teach(model: HostParameters, state: StationState, seed: int) -> tuple[Weights | None, bool]:
    """Host weights, if they put some labelled window right, and whether they are right on more in all."""
    windows = state.windows(model.classes)
    taught = windows.take(teaching.teachable(windows))
    before = teaching.is_right(model, taught)
    if before.all():
        return None, False
    weights = teaching.teach(model, taught, seed)
    after = teaching.is_right(HostParameters(weights, model.classes), taught)
    return weights if (after & ~before).any() else None, bool(after.sum() > before.sum())


def _unambiguous(rows: Examples, model: ModelParameters) -> Examples:
    return rows.take(~ambiguous(rows)) if model.is_live else rows


def _evaluate(request: messages.EvaluateRequest, state: StationState) -> messages.EvaluateReply:
    models = [request.model, *map(request.model.with_weights, request.updates)]
    for model in models:
        model.check(like=request.model.info)
    held_out = state.examples().held_out
    first, *others = (Confusion.of(score(model, held_out)) for model in models)
    return messages.EvaluateReply(first, tuple(others))


def _deploy(request: messages.DeployRequest, state: StationState) -> messages.DeployReply:
    candidate, current, examples = request.model, state.current(), state.examples()
    check_finite(candidate)
    scores = [Confusion.of(score(model, examples.held_out)) for model in (candidate, current)]
    host_refusal = "" if request.forced else _host_refusal(candidate.host_in_use, current.host_in_use)
    refusal = host_refusal or _refusal(request, current, examples, state.pinned)
    if refusal:
        log.warning("refused model %d: %s", candidate.info.version, refusal)
    elif candidate.info != current.info or (candidate.host and not current.host):
        state.install(candidate)
    correcting = is_correcting(candidate, current, _unambiguous(examples.training, current))
    return messages.DeployReply(_status(state), scores[0], scores[1], refusal, correcting, bool(host_refusal))


def _host_refusal(candidate: HostParameters, current: HostParameters) -> str:
    unchanged = all(np.array_equal(candidate.weights[name], array) for name, array in current.weights.items())
    return "" if unchanged else teaching.rejection_reason(candidate)


def _refusal(
    request: messages.DeployRequest, current: ModelParameters, examples: Dataset, pinned: bool
) -> str:
    offered, running = request.model.info, current.info
    if pinned:
        return f"the station is pinned to version {running.version}"
    if offered.federation == running.federation and offered.version < running.version:
        return f"the station already runs the later version {running.version}"
    return "" if request.forced else rejection_reason(request.model, current, examples.held_out)
