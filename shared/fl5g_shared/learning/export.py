"""Turning weights into a model file."""

import logging

from fl5g_shared.learning.features import FEATURES, Matrix
from fl5g_shared.learning.model import INPUT, SHIPPED, Model, ModelInfo, metadata
from fl5g_shared.learning.network import network_with
from fl5g_shared.learning.quantising import quantised
from fl5g_shared.learning.quiet_tensorflow import tf
from fl5g_shared.learning.scaling import Scaling
from fl5g_shared.learning.weights import Weights, initial_weights

OPSET = 17


def export(weights: Weights, scaling: Scaling, info: ModelInfo, real: Matrix | None = None) -> bytes:
    """An ONNX file that takes unscaled features and gives class probabilities.

    Given the features of real flows to check it on, the file may also hold an 8-bit twin.
    """
    import tf2onnx  # imports TensorFlow, so it must come after quiet_tensorflow

    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    signature = [tf.TensorSpec([None, len(info.features)], name=INPUT)]
    with network_with(weights, len(info.features)) as network:
        graph = tf.function(lambda x: tf.nn.softmax(network.logits(scaling.apply(x))), autograph=False)
        proto, _ = tf2onnx.convert.from_function(graph, signature, opset=OPSET)
    twin = None if real is None else quantised(weights, scaling, real)
    for key, value in metadata(weights, scaling, info, twin).items():
        proto.metadata_props.add(key=key, value=value)
    return bytes(proto.SerializeToString())


def untrained(seed: int = 0) -> bytes:
    """A `live` model that knows nothing but the shipped model's scaling."""
    shipped = Model.load(SHIPPED)
    return export(initial_weights(len(FEATURES), seed), shipped.scaling, shipped.info)
