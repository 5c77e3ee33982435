"""Measure the brightness, contrast and sharpness of images, in ops that a GPU delegate runs in float16."""

import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.familiarity import feature_extraction

_LAGS = (1, 3)  # of the second differences, in thumbnail pixels
_MAX_PIXEL = 255
_EPSILON = 1 / _MAX_PIXEL  # smaller statistics are quantization noise


def compute_image_statistics(images: Tensor) -> Tensor:
    """Return `(batch, 8)` logarithmic statistics of each image's grayscale thumbnail.

    They are the mean and the maximum magnitude of the pixels, of their deviations from the mean, and of
    their second differences at each lag. The maximum separates a small sharp object from a blank image.
    """
    thumbnail = feature_extraction.compute_thumbnail(ops.cast(images, "float32")) / _MAX_PIXEL
    transposed = ops.transpose(thumbnail, (0, 2, 1))
    pixels = feature_extraction.flatten_rows(thumbnail)
    signals = [pixels, pixels - ops.mean(pixels, axis=1, keepdims=True)]
    for lag in _LAGS:
        differences = [_compute_second_differences(maps, lag) for maps in (thumbnail, transposed)]
        signals.append(ops.concatenate(differences, axis=1))

    statistics = []
    for signal in signals:
        magnitudes = ops.abs(signal)
        statistics.append(ops.mean(magnitudes, axis=1, keepdims=True))
        statistics.append(ops.max(magnitudes, axis=1, keepdims=True))
    return ops.log(ops.concatenate(statistics, axis=1) + _EPSILON)


def _compute_second_differences(maps: Tensor, lag: int) -> Tensor:
    """Return the flattened second differences along the last axis, with the edge pixels repeated.

    This is a matrix product, because int8 export would quantize a convolution.
    """
    _, height, width = maps.shape
    identity = np.eye(width, dtype=np.float32)
    left_indices = np.maximum(np.arange(width) - lag, 0)
    right_indices = np.minimum(np.arange(width) + lag, width - 1)
    kernel = identity[:, left_indices] + identity[:, right_indices] - 2 * identity
    differences = ops.matmul(ops.reshape(maps, (-1, width)), kernel)
    return ops.reshape(differences, (-1, height * width))
