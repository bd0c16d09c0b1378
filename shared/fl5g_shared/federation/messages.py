"""What a coordinator and its stations say to each other.

A round is a TrainRequest, then a DeployRequest, so that its model reaches every station in that same round.
An EvaluateRequest comes between them only when an update is an outlier, and a StatusRequest between runs.
This file and the check-in are all that a station tells its coordinator: weights, counts and short reasons.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, Self, TypeAlias

import numpy as np
from msgspec import Meta, Struct, field

from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import packing
from fl5g_shared.federation.plan import Share, TrainingPlan
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.scores import Scores
from fl5g_shared.model.weights import Weights

FORMAT = 1
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_REASON = 500
MAX_EVALUATED = 8

_PER_CLASS = Meta(min_length=len(CLASSES), max_length=len(CLASSES))
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**40)]
Counts: TypeAlias = Annotated[tuple[Count, ...], _PER_CLASS]
Reason: TypeAlias = Annotated[str, Meta(max_length=MAX_REASON)]


class MessageError(Fl5gError):
    """A message is malformed, too large, or in a format that this release does not speak."""


class Message(Struct, frozen=True, tag=True):
    """A receiver ignores fields that it does not know, so adding one with a default needs no new FORMAT."""


class LabelCounts(Struct, frozen=True):
    counts: Counts
    revision: Annotated[str, Meta(max_length=200)]  # changes whenever the labels do
    windows: Count = 0  # labelled, for the host model


class Confusion(Struct, frozen=True):
    """How a model did on a station's hold-out."""

    confusion: Annotated[tuple[Counts, ...], _PER_CLASS]  # a row for each true class

    @classmethod
    def of(cls, scores: Scores) -> Self:
        return cls(tuple(map(tuple, scores.confusion.tolist())))

    @property
    def scores(self) -> Scores:
        return Scores(np.array(self.confusion))


class StatusRequest(Message, frozen=True, tag="Survey"):
    """Asks for the station's model version and label counts."""


class StatusReply(Message, frozen=True, tag="Standing"):
    federation: Reason
    version: Count
    pinned: bool
    labels: LabelCounts
    has_host: bool | None = None  # whether its model file holds a host model; None if its release has none


class TrainRequest(Message, frozen=True, tag="Train"):
    """Asks for the model's weights after training on the station's labels."""

    model: ModelParameters
    plan: TrainingPlan
    proximal_mu: Annotated[float, Meta(ge=0, le=1000)]
    seed: Count
    whiten: bool = False
    dropout: Share = 0
    shift: Weights | None = None  # SCAFFOLD's correction for this station, added to its weights


class TrainReply(Message, frozen=True, tag="Update"):
    weights: Weights | None  # None from a station that has no flows to train on
    examples: Count
    labels: LabelCounts
    corrections: bool = False  # the model misclassifies some of the station's flows
    host: Weights | None = None  # None from a station that has nothing to teach the host model
    host_gain: bool = False  # these are right on more of its windows than those that it was sent


class EvaluateRequest(Message, frozen=True, tag="Review"):
    """Asks how other stations' updates to a model score on the station's hold-out."""

    model: ModelParameters
    updates: Annotated[tuple[Weights, ...], Meta(max_length=MAX_EVALUATED)]


class EvaluateReply(Message, frozen=True, tag="Opinion"):
    model: Confusion
    updates: tuple[Confusion, ...]


class DeployRequest(Message, frozen=True, tag="Deliver"):
    """Offers a model. A forced one is an operator's choice, and is taken even if it scores worse."""

    model: ModelParameters
    forced: bool = False


class DeployReply(Message, frozen=True, tag="Receipt"):
    status: StatusReply = field(name="standing")  # after any swap
    candidate: Confusion
    previous: Confusion
    refusal: Reason = ""
    correcting: bool = False  # the candidate has a lower loss on flows that the previous model misclassified
    host_refused: bool = False  # the refusal is of the host model


class ErrorReply(Message, frozen=True, tag="Declined"):
    """The answer to any request that the station could not carry out."""

    reason: Reason


Request: TypeAlias = StatusRequest | TrainRequest | EvaluateRequest | DeployRequest
Reply: TypeAlias = StatusReply | TrainReply | EvaluateReply | DeployReply | ErrorReply


@dataclass(frozen=True)
class Failure:
    """Why the transport has no reply from a station."""

    reason: str


class Transport(Protocol):
    """Carries encoded messages: over Flower in a fleet, by function calls in a study."""

    def stations(self) -> Sequence[str]:
        """The names of the stations that can be reached now."""

    def ask(self, requests: Mapping[str, bytes]) -> Mapping[str, bytes | Failure]:
        """Send each station its request. Those that miss the deadline may be left out of the result."""


def encode(message: Message) -> bytes:
    return packing.pack(message, FORMAT)


def decode_request(data: bytes) -> Request:
    request: Request = _decode(data, Request)
    return request


def decode_reply(data: bytes) -> Reply:
    reply: Reply = _decode(data, Reply)
    return reply


def _decode(data: bytes, kind: object) -> Any:
    if len(data) > MAX_MESSAGE_BYTES:
        raise MessageError(f"a message of {len(data):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
    try:
        return packing.unpack(data, kind, FORMAT)
    except ValueError as error:
        raise MessageError(f"the message {error}") from error
