"""A station's side of a round: one encoded request in, one encoded reply out, and nothing kept in between."""

import logging
from typing import Protocol

from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import rounds
from fl5g_shared.federation.candidate_check import has_corrections, is_correcting, objection, score, try_out
from fl5g_shared.federation.examples import Examples, Rows
from fl5g_shared.federation.local_training import train
from fl5g_shared.federation.rehearsal import unteachable
from fl5g_shared.federation.rounds import Labels, Score
from fl5g_shared.federation.snapshot import Snapshot

log = logging.getLogger(__name__)


class StationState(Protocol):
    """What a station keeps: on disk in an agent, in memory in a study."""

    @property
    def pinned(self) -> bool:
        """Whether an operator has told the station to stay on its model."""

    def labels(self) -> Labels: ...

    def examples(self) -> Examples: ...

    def current(self) -> Snapshot: ...

    def install(self, model: Snapshot) -> None: ...


def answer(request: bytes, state: StationState) -> bytes:
    try:
        return rounds.encode(_reply(rounds.decode_request(request), state))
    except (Fl5gError, OSError) as error:
        log.warning("declined the coordinator's request: %s", error)
        return rounds.encode(rounds.Declined(str(error)[: rounds.MAX_REASON]))


def _reply(request: rounds.Request, state: StationState) -> rounds.Reply:
    if isinstance(request, rounds.Survey):
        return _standing(state)
    request.model.check(like=state.current().info)
    match request:
        case rounds.Train():
            return _train(request, state)
        case rounds.Review():
            return _review(request, state)
        case rounds.Deliver():
            return _receive(request, state)


def _standing(state: StationState) -> rounds.Standing:
    info = state.current().info
    return rounds.Standing(info.federation, info.version, state.pinned, state.labels())


def _train(request: rounds.Train, state: StationState) -> rounds.Update:
    labels = state.labels()  # before the rows, so that labels that arrive in between still count as new
    training = state.examples().training
    rows = _teachable(training, request.model)
    if left_out := len(training.y) - len(rows.y):
        log.info("not training on %d Benign flows that look just like attacks; use an allow rule", left_out)
    if not len(rows.y):
        return rounds.Update(None, 0, labels)
    if request.shift is not None:
        request.model.with_weights(request.shift).check(like=request.model.info)
    weights = train(request, rows)
    return rounds.Update(weights, len(rows.y), labels, has_corrections(request.model, rows), steerable=True)


def _teachable(rows: Rows, model: Snapshot) -> Rows:
    return rows.take(~unteachable(rows)) if model.is_live else rows


def _review(request: rounds.Review, state: StationState) -> rounds.Opinion:
    models = [request.model, *map(request.model.with_weights, request.updates)]
    for model in models:
        model.check(like=request.model.info)
    held_out = state.examples().held_out
    first, *others = (Score.of(score(model, held_out)) for model in models)
    return rounds.Opinion(first, tuple(others))


def _receive(request: rounds.Deliver, state: StationState) -> rounds.Receipt:
    candidate, current, examples = request.model, state.current(), state.examples()
    try_out(candidate)
    scores = [Score.of(score(model, examples.held_out)) for model in (candidate, current)]
    refusal = _refusal(request, current, examples, state.pinned)
    if refusal:
        log.warning("refused model %d: %s", candidate.info.version, refusal)
    elif candidate.info != current.info:
        state.install(candidate)
    correcting = is_correcting(candidate, current, _teachable(examples.training, current))
    return rounds.Receipt(_standing(state), scores[0], scores[1], refusal, correcting)


def _refusal(request: rounds.Deliver, current: Snapshot, examples: Examples, pinned: bool) -> str:
    offered, running = request.model.info, current.info
    if pinned:
        return f"the station is pinned to version {running.version}"
    if offered.federation == running.federation and offered.version < running.version:
        return f"the station already runs the later version {running.version}"
    return "" if request.forced else objection(request.model, current, examples.held_out)
