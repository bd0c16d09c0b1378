"""The host model: a small MLP that judges a window of one host's flows. No address is among its inputs."""

import functools
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
import numpy as np

from fl5g_shared.errors import ModelError
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.graph import Graph
from fl5g_shared.model.weights import MAX_WEIGHT, Scaling, Weights, check_weights, predict, shapes

DEFAULT_HOST_MODEL = Path(__file__).with_name("shipped-host.onnx")

# The inputs. A share is of the window's flows; a count or a size is log2(1 + value) / LOG_UNIT.
FLAG_SHARES = (
    *(
        "failed",
        "conversed",
        "probe",
        "reply",
        "served",
        "held",
        "trickle",
        "later",
        "client",
        "tiny",
    ),
    *("alike", "regular", "known", "peer", "loopback", "web", "dns", "high_port", "ping"),
)
VERDICT_SHARES = ("flood_verdicts", "slow_verdicts", "scan_verdicts")
SHARES = (*FLAG_SHARES, "tcp", "revisits", *VERDICT_SHARES)
MEANS = ("packets_sent", "packets_returned", "size_sent", "size_returned", "duration")  # of each flow
SPREADS = ("spread_sent", "spread_returned", "spread_gaps")
DISTINCT = ("sources", "victims", "subnets", "ports", "source_ports")
HOST_FEATURES = (*SHARES, *MEANS, *SPREADS, *DISTINCT, "flows", "rate")
LOG_UNIT = 4

# The outputs: CLASSES, then HARMLESS, then the operator's own classes. Benign means no opinion, and leaves
# the rules to decide. HARMLESS suppresses a learnable rule's match.
HARMLESS = len(CLASSES)
FIRST_OWN, MOST_OWN = HARMLESS + 1, 8
OUTPUTS = FIRST_OWN + MOST_OWN
UNITS = (64, 48, OUTPUTS)
THRESHOLD = 0.95  # the probability of attack at which it opens an incident
HARMLESS_THRESHOLD = 0.5
SCALING = Scaling((0.0,) * len(HOST_FEATURES), (1.0,) * len(HOST_FEATURES))

# A window as it is stored and labelled. `ends` are the source's and the victim's address of its last flow, as
# two words each with IPv4 mapped into IPv6, and 0 for an end that has many hosts.
WINDOW = np.dtype(
    [
        ("start", "<f8"),
        ("end", "<f8"),
        ("ends", "<u8", 4),
        ("x", "<f4", len(HOST_FEATURES)),
        ("label", "i1"),  # that of nearly all its flows, or UNLABELLED
    ]
)


class OwnClass(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z][\w-]{0,39}\Z")]
    kind: Literal["flood", "scan", "slow", "abuse"]


class HostParameters(msgspec.Struct, frozen=True, eq=False):
    weights: Weights
    classes: Annotated[tuple[OwnClass, ...], msgspec.Meta(max_length=MOST_OWN)] = ()

    def probabilities(self, x: Matrix) -> Matrix:
        return predict(self.weights, SCALING, x)

    def check(self) -> None:
        check_weights(self.weights, len(HOST_FEATURES), UNITS)
        if max(np.abs(array).max() for array in self.weights.values()) > MAX_WEIGHT:
            raise ModelError(f"the host model's weights are too large: some are beyond {MAX_WEIGHT}")

    def metadata(self) -> dict[str, str]:
        arrays = {name: array.astype("<f4").tobytes() for name, array in self.weights.items()}
        return {"fl5g.host": msgspec.json.encode((HOST_FEATURES, arrays, self.classes)).decode()}


class HostModel:
    """Loaded from its ONNX graph, which a model file may hold beside the flow model's."""

    def __init__(self, content: bytes) -> None:
        self.graph = Graph(content)
        kind = tuple[tuple[str, ...], dict[str, bytes], tuple[OwnClass, ...]]
        names, arrays, classes = msgspec.json.decode(self.graph.metadata["fl5g.host"], type=kind)
        if names != HOST_FEATURES:
            raise ModelError("its host model has other inputs than this release's")
        weights = {
            name: np.frombuffer(arrays[name], "<f4").reshape(shape).astype(np.float32)
            for name, shape in shapes(len(HOST_FEATURES), UNITS).items()
        }
        self.parameters = HostParameters(weights, classes)
        self.parameters.check()
        self.graph.check(weights, SCALING)

    @classmethod
    @functools.cache
    def shipped(cls) -> Self:
        return cls(DEFAULT_HOST_MODEL.read_bytes())


def attack_probability(probabilities: Matrix) -> Matrix:
    attack: Matrix = 1 - probabilities[:, 0] - probabilities[:, HARMLESS]
    return attack
