"""Reject a model that would exhaust memory, before its weights are allocated."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from renn_tf._utils.internals import VariableCallback, watch_jax_variables
from renn_tf._utils.types import Shape
from renn_tf.errors import RennError

MAX_WEIGHTS = 2**29
MAX_TENSOR_SIZE = 2**28  # elements for one image


@contextmanager
def limit_weight_count(limit: int, reason: str) -> Iterator[None]:
    """Raise `RennError` at the layer with which this thread's new weights exceed `limit` elements.

    Only a layer's `build` knows its weight shapes, and it allocates the weights immediately. Each variable is
    therefore counted just before the backend creates it.
    """
    weight_count = 0
    limit_error = None

    def count_variable(layer_name: str, shape: Shape) -> None:
        nonlocal weight_count, limit_error
        weight_count += math.prod(shape)
        if weight_count > limit:
            limit_error = RennError(
                f"With layer {layer_name!r}, the model exceeds {limit:,} weights. {reason}"
            )
            raise limit_error

    watch_variables = (
        _watch_tensorflow_variables if keras.backend.backend() == "tensorflow" else watch_jax_variables
    )
    try:
        with watch_variables(count_variable):
            yield
    except Exception:
        if limit_error is None:
            raise
        raise limit_error from None  # without the errors that Keras wraps around it


def enforce_build_limits() -> AbstractContextManager[None]:
    """Limit the total weights of a zoo network and its split copy to `MAX_WEIGHTS`."""
    return limit_weight_count(MAX_WEIGHTS, "Lower the width, the image size or the method's sizes.")


def check_tensor_sizes(model: keras.Model) -> None:
    """Reject a model with a tensor of more than `MAX_TENSOR_SIZE` elements for one image."""
    for layer in getattr(model, "operations", model.layers):
        if isinstance(layer, keras.Model):
            check_tensor_sizes(layer)
        outputs = keras.tree.flatten(getattr(layer, "output", ()))
        for tensor in filter(keras.backend.is_keras_tensor, outputs):
            known_sizes = [size for size in tensor.shape[1:] if size is not None]
            if math.prod(known_sizes) > MAX_TENSOR_SIZE:
                raise RennError(
                    f"Layer {layer.name!r} outputs {tensor.shape[1:]} for one image. The limit is "
                    f"{MAX_TENSOR_SIZE:,} elements."
                )


def _watch_tensorflow_variables(callback: VariableCallback) -> AbstractContextManager[None]:
    """Call `callback` for each variable that this thread creates, through a variable creator scope."""
    import tensorflow as tf

    def create_variable(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        layer_name = tf.get_current_name_scope().rpartition("/")[2]
        callback(layer_name or kwargs["name"], tuple(kwargs["shape"] or ()))
        return next_creator(**kwargs)

    return tf.variable_creator_scope(create_variable)
