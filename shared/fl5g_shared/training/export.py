"""Turning weights into a model file, with a quicker 8-bit graph if that gives the same verdicts.

The 8-bit scales are fixed, not taken from each batch, so a verdict depends on its own flow alone. Only the
three large layers are quantised: the first must see the features exactly, and the last two cost little.
"""

import logging
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from fl5g_shared.flows.batch import Flows
from fl5g_shared.model.features import FEATURES, Matrix, features
from fl5g_shared.model.graph import INPUT, Graph
from fl5g_shared.model.host import SCALING, HostParameters
from fl5g_shared.model.model import DEFAULT_MODEL, Model, ModelInfo, metadata, verdicts_of
from fl5g_shared.model.weights import UNITS, Scaling, Weights, initial_weights, layers, predict
from fl5g_shared.training.augment import augment
from fl5g_shared.training.network import network_with, tf
from fl5g_shared.training.synthetic import synthetic_flows

OPSET = 17
MIN_AGREEMENT = 0.999
MIN_REAL_ROWS, MAX_REAL_ROWS = 1000, 200_000
CALIBRATION_PER_CLASS = 1000
LEVELS = 255
WEIGHT_LEVELS = 63  # 7 bits: with 8, processors without VNNI overflow
WIDTH_STEP = 4  # other widths get a slower kernel
MIN_RANGE = 0.1  # of a layer's mean range, for a unit that calibration hardly activates

LAYERS = layers(len(UNITS))

Layer = tuple[Matrix, Matrix]


def export(
    weights: Weights,
    scaling: Scaling,
    info: ModelInfo,
    real: Matrix | None = None,
    host: HostParameters | None = None,
) -> bytes:
    """An ONNX file that takes unscaled features and gives class probabilities.

    Given the features of real flows to check it on, the file may also hold an 8-bit graph.
    """
    int8 = None if real is None else quantised(weights, scaling, real)
    return _traced(
        weights, scaling, metadata(weights, scaling, info, int8, export_host(host) if host else None)
    )


def export_host(host: HostParameters) -> bytes:
    return _traced(host.weights, SCALING, host.metadata())


def _traced(weights: Weights, scaling: Scaling, properties: dict[str, str]) -> bytes:
    import tf2onnx  # imports TensorFlow, which `network` must import first

    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    signature = [tf.TensorSpec([None, len(scaling.mean)], name=INPUT)]
    with network_with(weights, len(scaling.mean)) as network:
        graph = tf.function(lambda x: tf.nn.softmax(network.logits(scaling.apply(x))), autograph=False)
        proto, _ = tf2onnx.convert.from_function(graph, signature, opset=OPSET)
    for key, value in properties.items():
        proto.metadata_props.add(key=key, value=value)
    return bytes(proto.SerializeToString())


def untrained(seed: int = 0) -> bytes:
    """A `live` model that has random weights and the default model's scaling."""
    default = Model.load(DEFAULT_MODEL)
    info = structs.replace(default.info, takes_partial=False)
    return export(initial_weights(len(FEATURES), seed), default.scaling, info)


def quantised(weights: Weights, scaling: Scaling, real: Matrix) -> bytes | None:
    """The 8-bit ONNX graph, or None if there are too few real rows to check it on, or it fails the check."""
    if len(real) < MIN_REAL_ROWS:
        return None
    real = np.ascontiguousarray(real[:: 1 + len(real) // MAX_REAL_ROWS])
    graph = _graph(_padded(_in_unit_range(weights, scaling)), real.shape[1])
    agrees = verdicts_of(Graph(graph), real).classes == predict(weights, scaling, real).argmax(axis=1)
    return graph if agrees.mean() >= MIN_AGREEMENT else None


def _in_unit_range(weights: Weights, scaling: Scaling) -> list[Layer]:
    """The same function of unscaled features, with each hidden unit's output on generated flows at most 1."""
    rng = np.random.default_rng(0)
    generated = synthetic_flows(rng, CALIBRATION_PER_CLASS)
    x = scaling.apply(features(Flows.concat([generated, augment(generated, rng)])))
    layers = []
    ranges_in = np.reciprocal(np.array(scaling.scale, np.float32))
    for name in LAYERS:
        kernel, bias = weights[f"{name}.kernel"], weights[f"{name}.bias"]
        x = np.maximum(x @ kernel + bias, 0)
        ranges = x.max(axis=0) if name != LAYERS[-1] else np.ones_like(bias)
        ranges = np.maximum(ranges, MIN_RANGE * ranges.mean() + 1e-6)
        kernel = kernel * ranges_in[:, None]
        if name == LAYERS[0]:
            bias = bias - np.array(scaling.mean, np.float32) @ kernel
        layers.append((kernel / ranges, bias / ranges))
        ranges_in = ranges
    return layers


def _padded(layers: list[Layer]) -> list[Layer]:
    """The same function, with idle units that make each hidden layer's width a multiple of WIDTH_STEP."""
    idle = [0, *(-len(bias) % WIDTH_STEP for _, bias in layers[:-1]), 0]
    return [
        (np.pad(kernel, [(0, inputs), (0, outputs)]), np.pad(bias, (0, outputs)))
        for (kernel, bias), (inputs, outputs) in zip(layers, pairwise(idle), strict=True)
    ]


def _graph(layers: list[Layer], n_features: int) -> bytes:
    """The flows are a row of pixels, and a layer a 1x1 convolution: ONNX Runtime's quickest 8-bit kernel."""
    nodes: list[Any] = []
    constants: list[Any] = []

    def node(operator: str, first: str, *arrays: NDArray[Any] | np.generic, **options: Any) -> str:
        names = [f"constant{len(constants) + place}" for place in range(len(arrays))]
        constants.extend(map(numpy_helper.from_array, map(np.asarray, arrays), names))
        nodes.append(helper.make_node(operator, [first, *names], [f"value{len(nodes)}"], **options))
        return f"value{len(nodes) - 1}"

    first, *middle, narrow, last = layers
    unit_range = np.float32(1 / LEVELS), np.uint8(0)  # rounding into this range does ReLU's work too
    value = node("QuantizeLinear", node("Gemm", INPUT, *first), *unit_range)
    value = node("Reshape", value, np.array([1, 1, -1, len(first[1])]))
    for kernel, bias in middle:
        steps = np.maximum(np.abs(kernel).max(axis=0), np.abs(bias) / 1000 + 1e-9) / WEIGHT_LEVELS
        filters = np.rint(kernel / steps).astype(np.int8).T[:, :, None, None]
        whole = *unit_range, filters, steps, np.zeros(len(steps), np.int8), *unit_range
        whole_bias = np.rint(bias / steps * LEVELS).astype(np.int32)
        value = node("QLinearConv", value, *whole, whole_bias, domain="com.microsoft", channels_last=1)
    value = node("Reshape", value, np.array([-1, len(narrow[0])]))
    value = node("Gemm", node("DequantizeLinear", value, *unit_range), *narrow)
    value = node("Gemm", node("Relu", value), *last)
    ends = (INPUT, [None, n_features]), (node("Softmax", value), None)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in ends
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "quantised", inputs, outputs, constants)
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())
