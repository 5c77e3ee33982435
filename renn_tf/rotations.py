"""Rotation keys: orthogonal d x d matrices, sampled uniformly with reflections included.

The paper uses only determinant +1. At d = 2 that sign tells an attacker which of two separated candidates is
the input, so keys here cover both signs. The paper's complex and quaternion forms remain as utilities.
"""

import math

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from renn_tf._utils.types import Tensor
from renn_tf.entropy import draw_entropy
from renn_tf.errors import RennError
from renn_tf.options import MAX_D


def check_d(d: object, min_d: int = 2) -> None:
    """Raise `RennError` unless `d` is an integer from `min_d` to 16."""
    if isinstance(d, bool) or not isinstance(d, int | np.integer) or not min_d <= d <= MAX_D:
        raise RennError(f"`d` must be an integer from {min_d} to {MAX_D}. Received: d={d!r}")


def get_normals_entropy_size(count: int) -> int:
    """Return the number of uniform values that `count` standard normal values require.

    The result is even, and at least 4, so that valid entropy is practically never constant.
    """
    return max(4, count + count % 2)


def key_entropy_size(d: int) -> int:
    """Return the number of uniform values that one key requires."""
    return get_normals_entropy_size(d * d)


def slice_columns(rows: Tensor, start: int, stop: int) -> Tensor:
    """Return `rows[:, start:stop]`, computed through a tensor of rank 3.

    A GPU delegate cannot slice a tensor of rank 2, and can take minutes to compile a split of a long row.
    """
    return ops.reshape(ops.expand_dims(rows, 1)[:, :, start:stop], (-1, stop - start))


def to_standard_normal(uniform: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Convert `(batch, 2h)` uniform values to standard normal values, with the Box-Muller transform.

    The first half gives radii r and the second angles t; the result is `concat(r cos t, r sin t)`. With
    `shape`, the leading values are returned as `(batch, *shape)`.
    """
    uniform = ops.convert_to_tensor(uniform, "float32")
    half_size = uniform.shape[1] // 2
    # Strictly between 0 and 1, so that the radius is finite and above zero.
    clipped = ops.clip(slice_columns(uniform, 0, half_size), 2.0**-25, 1 - 2.0**-24)
    radius = ops.sqrt(ops.log(clipped) * -2.0)
    angle = slice_columns(uniform, half_size, 2 * half_size) * (2 * math.pi)
    samples = ops.concatenate([radius * ops.cos(angle), radius * ops.sin(angle)], axis=1)
    if shape is None:
        return samples
    return ops.reshape(slice_columns(samples, 0, math.prod(shape)), (-1, *shape))


def key_from_entropy(entropy: Tensor, d: int) -> Tensor:
    """Convert `(batch, key_entropy_size(d))` uniform values to `(batch, d, d)` Haar-distributed keys.

    A key is the Q of a Gaussian matrix's QR decomposition, built directly as d Householder reflections and
    a sign for each column (Stewart, 1980). That takes few ops, all of them TFLite builtins, and the result is
    orthogonal for any entropy.

    Example:
        >>> tuple(rotations.key_from_entropy(draw_entropy(1, rotations.key_entropy_size(3)), 3).shape)
        (1, 3, 3)
    """
    identity = np.eye(d, dtype="float32")[None]  # the GPU delegate cannot multiply rank 3 by rank 2
    # Row i is a Gaussian vector in the last d - i axes, which its reflection maps onto axis i.
    vectors = to_standard_normal(entropy, (d, d)) * np.triu(np.ones_like(identity))
    diagonal = ops.sum(vectors * identity, axis=2, keepdims=True)
    signs = ops.cast(diagonal >= 0.0, "float32") * 2.0 - 1.0  # 1 or -1, and never 0
    norms = ops.sqrt(ops.sum(vectors * vectors, axis=2, keepdims=True)) + 1e-6
    householder_vectors = vectors + signs * norms * identity
    # The reflection for a Householder vector v is I - 2 v v' / |v|^2.
    scaled_vectors = householder_vectors / (
        ops.sum(householder_vectors * householder_vectors, axis=2, keepdims=True) * 0.5
    )
    reflections = identity[None] - ops.matmul(
        ops.expand_dims(householder_vectors, 3), ops.expand_dims(scaled_vectors, 2)
    )
    key = signs * -identity
    for index in reversed(range(d)):
        key = ops.matmul(ops.reshape(reflections[:, index : index + 1], (-1, d, d)), key)
    return key


def random_keys(count: int, d: int) -> np.ndarray:
    """Return `(count, d, d)` fresh keys from the operating system's secure generator.

    Example:
        >>> tuple(rotations.random_keys(4, d=3).shape)
        (4, 3, 3)
    """
    check_d(d)
    return ops.convert_to_numpy(key_from_entropy(draw_entropy(count, key_entropy_size(d)), d))


def rotate(features: Tensor, key: Tensor) -> Tensor:
    """Return `key @ features` for features `(batch, d, ...)` and keys `(batch, d, d)`.

    Example:
        >>> np.array(rotations.rotate(np.float32([[[1], [0]]]), np.float32([[[0, -1], [1, 0]]]))).tolist()
        [[[0.0], [1.0]]]
    """
    flat = ops.reshape(features, (-1, features.shape[1], math.prod(features.shape[2:])))
    return ops.reshape(ops.matmul(key, flat), (-1, *features.shape[1:]))


def unrotate(features: Tensor, key: Tensor) -> Tensor:
    """Undo `rotate`.

    Example:
        >>> features, key = np.ones((1, 3, 5), "float32"), rotations.random_keys(1, d=3)
        >>> np.allclose(rotations.unrotate(rotations.rotate(features, key), key), features, atol=1e-5)
        True
    """
    return rotate(features, ops.transpose(key, (0, 2, 1)))


def from_angle(angle: ArrayLike) -> np.ndarray:
    """Return the `(..., 2, 2)` matrix of multiplication by the complex number `exp(i * angle)`.

    Example:
        >>> np.allclose(rotations.from_angle(np.pi / 2), [[0, -1], [1, 0]], atol=1e-6)
        True
    """
    cos = np.cos(angle)
    sin = np.sin(angle)
    top = np.stack([cos, -sin], axis=-1)
    bottom = np.stack([sin, cos], axis=-1)
    return np.stack([top, bottom], axis=-2).astype("float32")


def from_axis_angle(axis: ArrayLike, angle: ArrayLike) -> np.ndarray:
    """Return the `(..., 3, 3)` matrix of `x -> q x q*`, for the unit quaternion q of that axis and angle.

    A uniform axis with a uniform angle is not a uniform rotation: sample keys with `random_keys`.

    Example:
        >>> np.allclose(rotations.from_axis_angle([0, 0, 1], np.pi), np.diag([-1, -1, 1]), atol=1e-6)
        True
    """
    axis = np.asarray(axis, "float64")
    if axis.shape[-1:] != (3,) or not np.all(np.linalg.norm(axis, axis=-1) > 0):
        raise RennError(f"`axis` must be a nonzero vector of 3 elements. Received: axis={axis.tolist()}")
    unit = axis / np.linalg.norm(axis, axis=-1, keepdims=True)
    cross = np.cross(np.eye(3), unit[..., None, :])  # the matrix of the cross product, for Rodrigues' formula
    angle = np.asarray(angle)[..., None, None]
    return (np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross).astype("float32")


def embed(key: ArrayLike, d: int) -> np.ndarray:
    """Return the `(..., d, d)` key that is `key` on the first components and the identity on the others.

    With zeros in the added components, a processor then computes exactly what it did before (the paper's
    Appendix D.4). That is an equivalence and no protection: to deploy at a larger d, use `model.with_d`.

    Example:
        >>> tuple(rotations.embed(rotations.from_angle(1.0), d=5).shape)
        (5, 5)
    """
    key = np.asarray(key, "float32")
    check_d(d, min_d=key.shape[-1])
    embedded = np.tile(np.eye(d, dtype="float32"), (*key.shape[:-2], 1, 1))
    embedded[..., : key.shape[-1], : key.shape[-1]] = key
    return embedded
