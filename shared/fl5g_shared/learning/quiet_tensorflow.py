"""TensorFlow and Keras, imported without their start-up chatter and held to one thread.

The MLP's matrices are too small to gain from more threads, and on one a seed always gives the same weights.
"""

import logging
import os

os.environ.update(KERAS_BACKEND="tensorflow", TF_ENABLE_ONEDNN_OPTS="0", CUDA_VISIBLE_DEVICES="")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf

__all__ = ["keras", "tf"]

tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
logging.getLogger("tensorflow").setLevel(logging.ERROR)
