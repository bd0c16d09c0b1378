"""Running an MLP's ONNX graph."""

import numpy as np
import onnxruntime

from fl5g_shared.errors import ModelError
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.weights import Scaling, Weights, predict

INPUT = "features"
WARM_UP_ROWS = 16
SLICE_ROWS = 1024  # the layers' outputs for this many rows stay in the processor's cache


class Graph:
    """An ONNX graph from features to probabilities, which runs on the calling thread alone."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # failures are raised, and need not be printed as well
        self._session = onnxruntime.InferenceSession(
            content, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._width = self._session.get_outputs()[0].shape[1]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def probabilities(self, x: Matrix) -> Matrix:
        if not len(x):
            return np.zeros((0, self._width), np.float32)
        starts = range(0, len(x), SLICE_ROWS)
        parts = [self._session.run(self._outputs, {INPUT: x[at : at + SLICE_ROWS]})[0] for at in starts]
        probabilities: Matrix = np.concatenate(parts) if parts[1:] else parts[0]
        return probabilities

    def check(self, weights: Weights, scaling: Scaling) -> None:
        """Run the graph once, and compare it with the named weights, which shows damage to either."""
        spread = np.sin(np.arange(WARM_UP_ROWS * len(scaling.mean)) ** 2).reshape(WARM_UP_ROWS, -1)
        x = (spread * scaling.scale + scaling.mean).astype(np.float32)
        with np.errstate(all="ignore"):
            expected = predict(weights, scaling, x)
        if not np.allclose(self.probabilities(x), expected, atol=1e-2):
            raise ModelError("it is damaged: its graph and its weights give different answers")
