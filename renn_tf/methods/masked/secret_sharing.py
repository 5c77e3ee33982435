"""Additive secret sharing modulo 2^24 in float32, which represents every integer up to 2^24 exactly.

Values are centered in [-2^23, 2^23), so that the sum or the difference of two is also exact.
"""

from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.layers.entropy_validation import is_valid_entropy
from renn_tf.modular import HALF_MODULUS, MODULUS
from renn_tf.rotations import slice_columns


def split_into_shares(values: Tensor, entropy: Tensor) -> Tensor:
    """Split integers `(batch, n)` into two shares `(batch, 2, n)`, each uniform regardless of `values`."""
    size = values.shape[1]
    mask = _to_masks(slice_columns(entropy, 0, size))
    shares = ops.concatenate([mask, _center(mask + values)], axis=1)
    return ops.reshape(shares, (-1, 2, size))


def combine_shares(shares: Tensor) -> Tensor:
    """Return the values `(batch, m)` that the two shares `(batch, 2, m)` encode."""
    return ops.reshape(_center(shares[:, 1:2] - shares[:, :1]), (-1, shares.shape[2]))


def is_valid_mask_entropy(entropy: Tensor) -> Tensor:
    """Return `(batch, 1)`: 1 for entropy that passes `is_valid_entropy` and has 24 bits, and otherwise 0.

    A mask's lowest bit is constant with 23-bit entropy, and after 16-bit arithmetic. By Hoeffding's
    inequality, testing it adds 2 exp(-n / 8) to the false alarm rate: 2.6e-14 at the minimum n of 256.
    """
    halves = _to_masks(entropy) * 0.5
    odd_fraction = ops.mean(halves - ops.floor(halves), axis=1, keepdims=True) * 2.0
    lowest_bit_varies = to_flag(ops.abs(odd_fraction - 0.5) < 0.25)
    all_below_one = to_flag(ops.max(entropy, axis=1, keepdims=True) < 1.0)
    return is_valid_entropy(entropy) * lowest_bit_varies * all_below_one


def is_finite(x: Tensor) -> Tensor:
    """Return `(batch, 1)`: whether each row of the flat `x` is finite and far from float32 overflow."""
    return ops.abs(ops.sum(ops.abs(x), axis=1, keepdims=True)) < 1e30


def to_flag(condition: Tensor) -> Tensor:
    """Cast to 1.0 or 0.0. A comparison with NaN is false on every runtime, even if other ops clamp NaN."""
    return ops.cast(condition, "float32")


def set_nan_unless_valid(flag: Tensor, x: Tensor) -> Tensor:
    """Return `x` where `flag` is 1, and NaN where it is 0. `x` is zeroed first, in case NaN is clamped."""
    broadcast_axes = [1 for _ in x.shape[1:]]
    flag = ops.reshape(flag, (-1, *broadcast_axes))
    return (x * flag) / flag


def _to_masks(entropy: Tensor) -> Tensor:
    return ops.floor((entropy - 0.5) * float(MODULUS))


def _center(x: Tensor) -> Tensor:
    """Reduce integers between -2^24 and 2^24 to [-2^23, 2^23), modulo 2^24."""
    # `wraps` is floor((x + 2^23) / 2^24), without that sum, which would exceed float32's exact range.
    halves = ops.floor(x * (1 / HALF_MODULUS))
    wraps = ops.floor((halves + 1.0) * 0.5)
    return x - wraps * float(MODULUS)
