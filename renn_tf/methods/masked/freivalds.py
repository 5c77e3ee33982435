"""Freivalds' check, with which the device verifies the servers' linear operations.

An error in a server's weights is multiplied by a 24-bit mask, so it corrupts the result completely. To detect
that, the device stores one random combination c of a layer's filters, v = W c. At every position, c times the
unmasked sums must equal v times the input patch, within float32 rounding error.

c ships in the app, so this detects accidental faults, and not a malicious server.

The check uses only elementwise products and sums. A convolution would be quantized at export, and a GPU would
compute it at lower precision.
"""

import math

import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.methods.masked import secret_sharing
from renn_tf.methods.masked.linear import LinearOp, QuantizedLinearOp
from renn_tf.modular import HALF_MODULUS

_BLOCK_SIZE = 256  # c is the outer product of two short vectors, so that it stays small for a very wide layer
_FLOAT32_ROUNDOFF = 2.0**-24  # the relative error of one operation
_SAFETY_FACTOR = 4
# The expected values are stored in the key. They are scaled down so as not to dominate a comparison of keys.
_KEY_SCALE = 2.0**-40


def count_stored_bytes(op: LinearOp) -> int:
    """Return the bytes that the check of `op` adds to the device files."""
    rows, columns, _, filter_count = op.kernel_shape
    combined_filter_size = rows * columns * op.input_grid[2]
    coefficient_count = min(filter_count, _BLOCK_SIZE) + math.ceil(filter_count / _BLOCK_SIZE)
    return 4 * (combined_filter_size + coefficient_count)


class FreivaldsCheck:
    """The check of one linear operation.

    Attributes:
        tolerance: The largest difference between the two sides that is attributed to rounding.
    """

    def __init__(self, quantized: QuantizedLinearOp) -> None:
        self._op = quantized.op
        filter_count = self._op.kernel_shape[-1]
        rng = np.random.default_rng(filter_count)  # not secret, and reproducible across exports
        self._inner_coefficients = _sample_coefficients(rng, min(filter_count, _BLOCK_SIZE))
        self._block_coefficients = _sample_coefficients(rng, math.ceil(filter_count / _BLOCK_SIZE))
        coefficients = np.outer(
            self._block_coefficients.astype(np.float64), self._inner_coefficients
        ).ravel()[:filter_count]

        # A group's filters read only that group's channels, so combine per group and concatenate.
        groups = self._op.groups
        pairs = zip(np.split(quantized.kernel, groups, axis=3), np.split(coefficients, groups), strict=True)
        combined = np.concatenate([np.einsum("rcif,f->rci", kernel, c) for kernel, c in pairs], axis=2)
        self._filter_rows = combined.reshape(len(combined), -1).astype(np.float32)
        self.tolerance = _compute_tolerance(combined, quantized.max_patch_norm, filter_count)

    def compute_expected(self, inputs: Tensor) -> Tensor:
        """Return v times each patch of the flat, quantized `inputs`, as `(batch, positions)` for the key."""
        op = self._op
        row_stride, column_stride = op.strides
        row_dilation, column_dilation = op.dilation
        rows, columns = op.output_grid
        x = op.reshape_and_pad(inputs)

        # Concatenate each window's columns along the channels. Each filter row is then one dot product.
        shifted = []
        for column in range(op.kernel_shape[1]):
            indices = _make_strided_slice(stride=column_stride, start=column * column_dilation, count=columns)
            shifted.append(x[:, :, indices])
        x = ops.concatenate(shifted, axis=3)
        row_sums = []
        for row, weights in enumerate(self._filter_rows):
            indices = _make_strided_slice(stride=row_stride, start=row * row_dilation, count=rows)
            row_sums.append(ops.sum(x[:, indices] * weights, axis=3, keepdims=True))
        total = sum(row_sums[1:], start=row_sums[0])
        return ops.reshape(total, (-1, rows * columns)) * _KEY_SCALE

    def verify_sums(self, sums: Tensor, expected: Tensor) -> Tensor:
        """Return a `(batch, 1)` flag: 1 if the flat, unmasked `sums` match `expected` at every position."""
        position_count = expected.shape[1]
        filter_count = self._op.kernel_shape[-1]
        block_count = len(self._block_coefficients)
        block_size = len(self._inner_coefficients)

        x = ops.reshape(sums, (-1, position_count, 1, filter_count))
        if block_count * block_size > filter_count:
            x = ops.pad(x, ((0, 0), (0, 0), (0, 0), (0, block_count * block_size - filter_count)))
        x = ops.reshape(x, (-1, position_count, block_count, block_size))
        block_sums = ops.sum(x * self._inner_coefficients, axis=3, keepdims=True)
        block_sums = ops.reshape(block_sums, (-1, position_count, 1, block_count))
        actual = ops.sum(block_sums * self._block_coefficients, axis=3, keepdims=True)

        difference = ops.abs(ops.reshape(actual, (-1, position_count)) - expected / _KEY_SCALE)
        return secret_sharing.to_flag(ops.max(difference, axis=1, keepdims=True) < self.tolerance)


def _sample_coefficients(rng: np.random.Generator, count: int) -> np.ndarray:
    """Sample signed coefficients. None is near zero, so every filter counts, and no two errors cancel."""
    signs = rng.choice([-1, 1], count)
    return (signs * rng.uniform(0.7, 1.0, count)).astype(np.float32)


def _make_strided_slice(stride: int, start: int, count: int) -> slice:
    return slice(start, start + (count - 1) * stride + 1, stride)


def _compute_tolerance(combined_filter: np.ndarray, max_patch_norm: float, filter_count: int) -> float:
    """Bound the float32 rounding error of the two sums, for any input that the device can send.

    Each of n additions has an error of at most `_FLOAT32_ROUNDOFF` times the running total. These errors
    usually accumulate like a random walk, with the square root of n. They have the same sign only if the
    terms are equal, which requires a constant input and a filter with a nonzero sum.
    """
    term_count = max(combined_filter.size, _BLOCK_SIZE)
    max_expected = np.linalg.norm(combined_filter) * max_patch_norm  # by Cauchy-Schwarz
    max_actual = math.sqrt(filter_count) * HALF_MODULUS  # the signs of c are random
    random_error = _SAFETY_FACTOR * math.sqrt(term_count) * max(max_expected, max_actual)

    constant_input_sum = abs(combined_filter.sum()) * max_patch_norm / math.sqrt(combined_filter.size)
    systematic_error = combined_filter.size / 2 * constant_input_sum
    return float(_FLOAT32_ROUNDOFF * (random_error + systematic_error))
