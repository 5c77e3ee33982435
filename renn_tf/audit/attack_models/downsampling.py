"""Downsample or crop large features, so that attack models train quickly."""

import numpy as np

from renn_tf.audit.attack_models.linear import fit_projection
from renn_tf.audit.batching import ArrayFunction, identity
from renn_tf.audit.simulation.pooling import MAX_VECTOR_SIZE, downsample_maps

_CROP_SIZE = 21
_MAX_IMAGE_SIZE = 64
_MAX_FEATURE_MAP_SIZE = 16


def fit_downsampler(inputs: np.ndarray, pca_size: int) -> ArrayFunction:
    """Return a function that average-pools large feature maps like `inputs`, or projects long vectors."""
    if inputs.ndim == 4:
        max_size = _MAX_IMAGE_SIZE if inputs.shape[3] <= 4 else _MAX_FEATURE_MAP_SIZE
        if max(inputs.shape[1:3]) <= max_size:
            return identity
        return lambda values: downsample_maps(values, max_size)
    if inputs[0].size <= MAX_VECTOR_SIZE:
        return identity
    return fit_projection(inputs, pca_size).apply


def crop_center(features: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a view of `features` `(..., n)` in `shape`, with a large feature map cropped to its center.

    A few thousand elements determine the d values of a phase as well as a hundred thousand do.
    """
    if len(shape) != 3:
        return features
    maps = features.reshape(*features.shape[:-1], *shape)
    return maps[..., _get_center_slice(shape[0]), _get_center_slice(shape[1]), :]


def _get_center_slice(size: int) -> slice:
    return slice(max(0, (size - _CROP_SIZE) // 2), (size + _CROP_SIZE) // 2)
