"""Choose the tensor that the OOD detector reads, capture it as the model runs, and reduce it to a vector."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from renn_tf._utils import internals
from renn_tf._utils.types import Tensor
from renn_tf.models import SplitModel
from renn_tf.ood_detector import INPUT_IMAGE, FeatureLocation, SubmodelName

EXTRACTOR_OUTPUT = FeatureLocation("extractor", (), "output")

# A feature of at most this size encodes only the class, and no longer distinguishes OOD images.
_MAX_CODE_SIZE = 32
_THUMBNAIL_SIZE = 32
_MAX_STRIP_SIZE = 512
_MAX_POOLED_MAP_SIZE = 1024
_MAX_VECTOR_SIZE = 2048
_EPSILON = 1e-4  # representable in float16, in which a phone's GPU computes


def find_deepest_features(model: SplitModel) -> FeatureLocation:
    """Return the device's last features before the output layer, or before a noisy or short code.

    The scores themselves are unsuitable: a network is often confident of a class for an OOD image.
    """
    located_layers = _list_layers(model, "extractor")
    shape = model.extractor.output_shape[1:]
    is_noisy = model.noise is not None
    if is_noisy and len(shape) > 1:  # the noise is added to a feature map, so all later features are noisy
        return EXTRACTOR_OUTPUT
    is_short = model.processor is not None and math.prod(shape) <= _MAX_CODE_SIZE
    if not is_noisy and not is_short:  # otherwise the code counts as the output
        located_layers += _list_layers(model, "processor") + _list_layers(model, "head")

    device_layer_ids = {
        id(layer) for submodel in model.device_parts() for layer in internals.list_sublayers(submodel)
    }
    last_on_device = EXTRACTOR_OUTPUT
    selected_location = last_on_device
    for location, layer in located_layers:
        if hasattr(layer, "kernel"):  # the last such layer is the output layer
            selected_location = (
                FeatureLocation(location.part, location.path, "input")
                if id(layer) in device_layer_ids
                else last_on_device
            )
        if id(layer) in device_layer_ids:
            last_on_device = location
    return selected_location


def _list_layers(model: SplitModel, submodel_name: SubmodelName) -> list[tuple[FeatureLocation, keras.Layer]]:
    """Return a submodel's layers in execution order, each with the location of its output."""

    def walk(parent: keras.Model, path: tuple[str, ...]) -> Iterator[tuple[FeatureLocation, keras.Layer]]:
        for layer in parent.layers:
            if isinstance(layer, keras.Model):
                yield from walk(layer, (*path, layer.name))
            elif not isinstance(layer, keras.layers.InputLayer):
                yield FeatureLocation(submodel_name, (*path, layer.name), "output"), layer

    submodel = getattr(model, submodel_name)
    return [] if submodel is None else list(walk(submodel, ()))


@contextmanager
def capture_tensors(model: SplitModel, location: FeatureLocation) -> Iterator[list[Tensor]]:
    """Yield a list to which the tensor at `location` is appended whenever its layer runs or is traced.

    Keras has no forward hook, so the layer's `call` is wrapped during the block. The detector thereby reuses
    the model's forward pass, whichever device step the layer belongs to.
    """
    layer = getattr(model, location.part)
    for name in location.path:
        layer = layer.get_layer(name)
    original_call = layer.call
    is_wrapped = "call" in vars(layer)  # by an enclosing block that reads the same layer
    captured: list[Tensor] = []

    @functools.wraps(original_call)
    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = original_call(*args, **kwargs)
        tensors = (args, kwargs) if location.side == "input" else outputs
        captured.append(keras.tree.flatten(tensors)[0])
        return outputs

    layer.call = call
    try:
        yield captured
    finally:
        if is_wrapped:
            layer.call = original_call
        else:
            del layer.call


def to_feature_vectors(tensor: Tensor, location: FeatureLocation) -> Tensor:
    """Reduce a captured tensor to `(batch, n)`, with values of magnitude about 1.

    An image's brightness is uninformative, so its row is scaled to a mean square of 1. The norm of a
    network's features is slightly informative, so they retain its fourth root.
    """
    x = ops.cast(tensor, "float32")
    if location == INPUT_IMAGE:
        # The square root brightens shadows, so that both halves of a side-lit face contribute.
        thumbnail = ops.relu(flatten_rows(compute_thumbnail(x)))
        return ops.sqrt(thumbnail / ops.maximum(ops.mean(thumbnail, axis=1, keepdims=True), _EPSILON))
    x = _pool_features(x)
    # Scaled to at most 1 first, so that the squares cannot overflow in float16.
    peak = ops.maximum(ops.max(ops.abs(x), axis=1, keepdims=True), _EPSILON)
    x = x / peak
    rms = ops.sqrt(ops.maximum(ops.mean(x * x, axis=1, keepdims=True), _EPSILON))
    return x * (ops.sqrt(ops.sqrt(peak * rms)) / rms)


def compute_thumbnail(pixels: Tensor) -> Tensor:
    """Average the channels and windows of pixels to `(batch, rows, columns)`, at most 32 x 32."""
    height, width, channels = pixels.shape[1:]
    window_height = math.ceil(height / _THUMBNAIL_SIZE)
    window_width = math.ceil(width / _THUMBNAIL_SIZE)
    strip_size = window_height * width * channels
    if strip_size > _MAX_STRIP_SIZE or height % window_height or width % window_width:
        pooled = ops.average_pool(
            pixels, (window_height, window_width), (window_height, window_width), data_format="channels_last"
        )
        return ops.mean(pooled, axis=3)

    # LiteRT pools few channels slowly, which matters for a small network. So each strip of rows is
    # multiplied by a matrix that gives the same averages.
    columns = width // window_width
    row_kernel = np.repeat(np.eye(columns, dtype=np.float32), window_width * channels, axis=0)
    averaging_kernel = np.tile(row_kernel, (window_height, 1)) / (window_height * window_width * channels)
    pooled = ops.matmul(ops.reshape(pixels, (-1, strip_size)), averaging_kernel)
    return ops.reshape(pooled, (-1, height // window_height, columns))


def _pool_features(x: Tensor) -> Tensor:
    if len(x.shape) == 4:
        return _pool_feature_map(x)
    if len(x.shape) == 3 and x.shape[1] > 1:  # a sequence of tokens
        x = ops.mean(x, axis=1)
    return _shorten_vectors(flatten_rows(x))


def _pool_feature_map(x: Tensor) -> Tensor:
    """Average a feature map over the finest grid whose size is within `_MAX_POOLED_MAP_SIZE`."""
    height, width, channels = x.shape[1:]
    grid_size = max(1, math.isqrt(_MAX_POOLED_MAP_SIZE // channels))
    if grid_size == 1:
        return _shorten_vectors(ops.mean(x, axis=(1, 2)))
    window = (math.ceil(height / grid_size), math.ceil(width / grid_size))
    return flatten_rows(ops.average_pool(x, window, strides=window, data_format="channels_last"))


def _shorten_vectors(vectors: Tensor) -> Tensor:
    """Shorten long vectors, which are usually flattened feature maps, by averaging equal chunks."""
    size = vectors.shape[1]
    if size <= _MAX_VECTOR_SIZE:
        return vectors
    for length in range(_MAX_VECTOR_SIZE, _MAX_VECTOR_SIZE // 8, -1):
        if size % length == 0:
            return ops.mean(ops.reshape(vectors, (-1, size // length, length)), axis=1)
    return vectors[:, :_MAX_VECTOR_SIZE]


def flatten_rows(x: Tensor) -> Tensor:
    """Flatten every axis but the batch axis."""
    return ops.reshape(x, (-1, math.prod(x.shape[1:])))
