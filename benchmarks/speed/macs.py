"""Count multiply-adds in a traced graph, which includes training-only submodels such as the critic."""

import math
from collections.abc import Callable

import tensorflow as tf

from renn_tf.models import SplitModel

type Graph = tf.types.experimental.ConcreteFunction


def trace_function(function: Callable[..., object], *shapes: tuple[int, ...]) -> Graph:
    """Return `function` as a graph that takes float32 tensors of these shapes."""
    return tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))


def count_graph_macs(function: Graph) -> int:
    """Return the multiply-adds of the convolutions and matrix products in a traced function."""
    return sum(map(_count_op_macs, function.graph.get_operations()))


def count_training_macs(model: SplitModel, batch_size: int) -> int:
    """Return the multiply-adds of a training step's forward pass. The backward pass has twice as many."""
    return count_graph_macs(
        trace_function(lambda images: model(images, training=True), (batch_size, *model.image_shape))
    )


def _count_op_macs(op: tf.Operation) -> int:
    if op.type == "Conv2D":
        return math.prod(op.outputs[0].shape[:-1]) * math.prod(op.inputs[1].shape)
    if op.type == "Conv2DBackpropInput":  # a transposed convolution
        return math.prod(op.inputs[2].shape[:-1]) * math.prod(op.inputs[1].shape)
    if op.type in ("MatMul", "BatchMatMulV2"):
        transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return math.prod(op.outputs[0].shape) * op.inputs[0].shape[-2 if transposed else -1]
    return 0
