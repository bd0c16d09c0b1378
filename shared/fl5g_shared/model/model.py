"""A model: one ONNX file that holds the flow MLP, its scaling and named weights, and any host model."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from fl5g_shared.errors import FormatError, ModelError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES, NO_VERDICT, Missing
from fl5g_shared.formats import Format
from fl5g_shared.model.drift import Baseline
from fl5g_shared.model.features import FEATURES, Matrix, features
from fl5g_shared.model.graph import Graph
from fl5g_shared.model.host import HostModel
from fl5g_shared.model.weights import Scaling, Weights, check_weights, shapes

DEFAULT_MODEL = Path(__file__).with_name("shipped.onnx")
FORMAT: Format[dict[str, str]] = Format()  # of the metadata
MAX_MODEL_BYTES = 16 << 20
FALLBACK_THRESHOLD = 0.75  # in confidence
TOO_LITTLE = Missing.TIMING | Missing.STATE | Missing.CAUSE  # a verdict needs one of these

_CLASS_CODES = np.arange(len(CLASSES), dtype=np.float32)
_RUNTIME_ERRORS = (
    *(runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.InvalidProtobuf),
    *(runtime.NoModel, runtime.NotImplemented, runtime.RuntimeException, RuntimeError),
)


class ModelInfo(msgspec.Struct, frozen=True):
    federation: str = ""
    version: int = 0
    profile: str = "live"
    classes: tuple[str, ...] = CLASSES
    features: tuple[str, ...] = FEATURES
    baseline: Baseline | None = None
    format: int = FORMAT.version
    best_recall: tuple[float, ...] = ()  # in its federation so far, on each class of the built-in test flows
    takes_partial: bool = False  # it was trained with groups of columns hidden

    def can_judge(self, flows: Flows) -> NDArray[np.bool_]:
        """Marks the flows that have enough columns for a verdict of this model."""
        timed = flows.missing & Missing.DURATION.value == 0  # counts over an unknown time say nothing
        enough = timed & (~flows.missing & TOO_LITTLE.value != 0)
        judged: NDArray[np.bool_] = enough if self.takes_partial else flows.missing == 0
        return judged


class Verdicts(NamedTuple):
    classes: NDArray[np.int8]  # indices into CLASSES, or NO_VERDICT
    confidence: NDArray[np.float32]  # the probability of that class, or NaN

    @classmethod
    def of(cls, classes: NDArray[Any], probabilities: Matrix) -> Self:
        chosen = classes.astype(np.int8)
        return cls(chosen, probabilities.take(chosen + np.arange(0, probabilities.size, len(CLASSES))))


class _Format(msgspec.Struct):
    format: int


def metadata(
    weights: Weights, scaling: Scaling, info: ModelInfo, int8: bytes | None = None, host: bytes | None = None
) -> dict[str, str]:
    """A model file's metadata. The weights are here too, since a graph omits all-zero arrays."""
    arrays = {name: array.astype("<f4").tobytes() for name, array in weights.items()}
    info = msgspec.structs.replace(info, format=FORMAT.version)
    parts = {"fl5g.info": info, "fl5g.scaling": scaling, "fl5g.weights": arrays}
    if int8:
        parts["fl5g.twin"] = zlib.compress(int8)  # for its checksum as much as its size
    if host:
        parts["fl5g.host-graph"] = zlib.compress(host)
    return {key: msgspec.json.encode(part).decode() for key, part in parts.items()}


def verdicts_of(graph: Graph, x: Matrix) -> Verdicts:
    probabilities = graph.probabilities(x)
    return Verdicts.of(probabilities.argmax(axis=1), probabilities)


class Model:
    """A loaded model file. If it has an 8-bit graph, the float graph gets only flows of low confidence.

    A flow's verdict does not depend on the flows around it.
    """

    def __init__(self, content: bytes) -> None:
        if len(content) > MAX_MODEL_BYTES:
            raise ModelError(f"it is over {MAX_MODEL_BYTES >> 20} MB, which no fl5g model is")
        self._float = Graph(content)
        values = _upgraded(self._float.metadata)
        self.info = msgspec.json.decode(values["fl5g.info"], type=ModelInfo)
        if self.info.classes != CLASSES:
            raise ModelError("its classes are not this release's")
        self.scaling = msgspec.json.decode(values["fl5g.scaling"], type=Scaling)
        arrays = msgspec.json.decode(values["fl5g.weights"], type=dict[str, bytes])
        self.weights: Weights = {
            name: np.frombuffer(arrays[name], "<f4").reshape(shape).astype(np.float32)
            for name, shape in shapes(len(self.info.features)).items()
        }
        check_weights(self.weights, len(self.info.features))
        int8, host = (_inner_graph(values, key) for key in ("fl5g.twin", "fl5g.host-graph"))
        self.int8 = None if int8 is None else Graph(int8)
        self._float.check(self.weights, self.scaling)
        self.host = HostModel.shipped() if host is None else HostModel(host)
        if self.int8:
            self.int8.probabilities(np.zeros((1, len(self.info.features)), np.float32))

    @classmethod
    def load(cls, source: Path | bytes) -> Self:
        """A model that has been checked and has already run once."""
        content = source if isinstance(source, bytes) else _read(source)
        try:
            return cls(content)
        except (ModelError, FormatError) as error:
            raise ModelError(f"{_name(source)}: {error}") from error
        except (*_RUNTIME_ERRORS, ValueError, KeyError, zlib.error, RecursionError) as error:
            raise ModelError(f"{_name(source)} is damaged or is not an ONNX file: {error}") from error

    def probabilities(self, x: Matrix) -> Matrix:
        return self._float.probabilities(x)

    def classify(self, flows: Flows) -> Verdicts:
        if not np.count_nonzero(flows.missing) or (judged := self.info.can_judge(flows)).all():
            return self._verdicts(features(flows))
        verdicts = Verdicts(np.full(len(flows), NO_VERDICT, np.int8), np.full(len(flows), np.nan, np.float32))
        if judged.any():
            verdicts.classes[judged], verdicts.confidence[judged] = self._verdicts(features(flows)[judged])
        return verdicts

    def _verdicts(self, x: Matrix) -> Verdicts:
        if self.int8 is None:
            return verdicts_of(self._float, x)
        probabilities = self.int8.probabilities(x)
        # The one class above the threshold, if any: argmax is slow along so short an axis.
        verdicts = Verdicts.of((probabilities >= FALLBACK_THRESHOLD) @ _CLASS_CODES, probabilities)
        if len(unsure := (verdicts.confidence < FALLBACK_THRESHOLD).nonzero()[0]):
            verdicts.classes[unsure], verdicts.confidence[unsure] = verdicts_of(self._float, x[unsure])
        return verdicts


def load_live(source: Path | bytes) -> Model:
    """A model that can classify a live stream."""
    model = Model.load(source)
    if model.info.profile != "live":
        raise ModelError(
            f"{_name(source)} has the {model.info.profile!r} profile, which relies on columns like Seq and "
            "Offset: positions in a file, which mean nothing on a live stream. Train with --profile live"
        )
    if model.info.features != FEATURES:
        raise ModelError(f"{_name(source)} was trained on other features than this release's; train it again")
    return model


def _inner_graph(values: dict[str, str], key: str) -> bytes | None:
    packed = msgspec.json.decode(values.get(key, '""'), type=bytes)
    return zlib.decompressobj().decompress(packed, MAX_MODEL_BYTES) if packed else None


def _name(source: Path | bytes) -> str:
    return "the model" if isinstance(source, bytes) else str(source)


def _read(path: Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(MAX_MODEL_BYTES + 1)
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from error


def _upgraded(values: dict[str, str]) -> dict[str, str]:
    if "fl5g.info" not in values:
        raise ModelError("it was not made by fl5g; make one with `fl5g train`")
    return FORMAT.upgrade(values, msgspec.json.decode(values["fl5g.info"], type=_Format).format, "it")
