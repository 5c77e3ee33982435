"""Fingerprint a processor's weights, with ops that read the same constants that the processor uses.

A value that the export stored in the graph would stay valid if the weights were corrupted. These ops depend
only on the weights, so TensorFlow runs them once, when it optimizes the graph, and not per request.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

FINGERPRINT_BYTES = 8


class Weight(NamedTuple):
    """A constant of the graph that is being traced, and its current value."""

    tensor: tf.Tensor
    value: np.ndarray


def get_graph_weights(graph: tf.Graph) -> list[Weight]:
    """Return the weights that a function's graph contains so far.

    They are read from the graph, since a layer may derive them from its variables or store them elsewhere.
    Integer scalars and vectors are axes and shapes, and are excluded.
    """
    constants = [op.outputs[0] for op in graph.get_operations() if op.type == "Const"]
    pairs = [(constant, constant) for constant in constants]
    pairs += [(inner, outer) for outer, inner in graph.captures if not tf.is_symbolic_tensor(outer)]
    return [
        Weight(tensor, tf.get_static_value(source))
        for tensor, source in pairs
        if tensor.dtype.is_floating or (tensor.dtype.is_integer and tensor.shape.rank >= 2)
    ]


def compute_fingerprint(weights: Sequence[tf.Tensor]) -> tf.Tensor:
    """Return 8 bytes that change with any bit of any weight. It is FarmHash, which no release may change."""

    def get_rank_and_dtype(tensor: tf.Tensor) -> tuple[int, str]:
        return tensor.shape.rank, tensor.dtype.name

    # Scalars and vectors are many and small, so they are concatenated first. Kernels are not copied.
    matrices = [tf.zeros((1, 1))]  # for a processor with no weights
    for (rank, _), group in itertools.groupby(
        sorted(weights, key=get_rank_and_dtype), key=get_rank_and_dtype
    ):
        if rank == 0:
            matrices.append(tf.stack(list(group))[None])
        elif rank == 1:
            matrices.append(tf.concat(list(group), axis=0)[None])
        else:
            matrices.extend(group)
    row_fingerprints = tf.concat([tf.fingerprint(matrix) for matrix in matrices], axis=0)
    return tf.reshape(tf.fingerprint(row_fingerprints[None]), (FINGERPRINT_BYTES,))
