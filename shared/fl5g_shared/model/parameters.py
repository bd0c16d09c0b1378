"""A model as plain numbers: what rounds carry and the coordinator stores, never a graph or code."""

from typing import Any, Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from fl5g_shared.errors import ModelError
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.host import HostModel, HostParameters
from fl5g_shared.model.model import Model, ModelInfo
from fl5g_shared.model.weights import MAX_WEIGHT, Scaling, Weights, check_weights, predict


class ModelParameters(Struct, frozen=True, eq=False):
    weights: Weights
    scaling: Scaling
    info: ModelInfo
    host: HostParameters | None = None  # None is the shipped one

    @classmethod
    def of(cls, model: Model) -> Self:
        host = None if model.host is HostModel.shipped() else model.host.parameters
        return cls(model.weights, model.scaling, model.info, host)

    @property
    def host_in_use(self) -> HostParameters:
        return self.host or HostModel.shipped().parameters

    @property
    def is_live(self) -> bool:
        """Whether its features are those of a stream, for which flows can be generated."""
        return self.info.profile == "live"

    def to_onnx(self, real: Matrix | None = None) -> bytes:
        """The model file. This alone imports TensorFlow."""
        from fl5g_shared.training.export import export

        return export(self.weights, self.scaling, self.info, real, self.host)

    def with_weights(self, weights: Weights) -> Self:
        return structs.replace(self, weights=weights)

    def with_host(self, **changes: Any) -> Self:
        return structs.replace(self, host=structs.replace(self.host_in_use, **changes))

    def issued(self, federation: str, version: int) -> Self:
        return structs.replace(self, info=structs.replace(self.info, federation=federation, version=version))

    def probabilities(self, x: Matrix) -> Matrix:
        with np.errstate(over="ignore", invalid="ignore"):
            probabilities = predict(self.weights, self.scaling, x)
        if not np.isfinite(probabilities).all():
            raise ModelError("the model's outputs are not finite")
        return probabilities

    def classes(self, x: Matrix) -> NDArray[np.intp]:
        classes: NDArray[np.intp] = self.probabilities(x).argmax(axis=1)
        return classes

    def check(self, like: ModelInfo) -> None:
        """Refuse anything but finite, bounded weights for the same features and classes as `like`."""
        for part in ("profile", "features", "classes"):
            if getattr(self.info, part) != getattr(like, part):
                raise ModelError(f"the model differs in its {part} from those that this release runs")
        if len(self.scaling.mean) != len(like.features):
            raise ModelError("the model's scaling does not match its features")
        check_weights(self.weights, len(like.features))
        if max(np.abs(array).max() for array in self.weights.values()) > MAX_WEIGHT:
            raise ModelError(f"the weights are too large: some are beyond {MAX_WEIGHT}")
        if self.host:
            self.host.check()
