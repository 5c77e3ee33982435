"""A convolution or dense layer as the servers run it: without its bias, on integers modulo 2^24."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from renn_tf._utils.types import Tensor
from renn_tf.conversion.graph import Value
from renn_tf.errors import RennError
from renn_tf.modular import HALF_MODULUS

type Pair = tuple[int, int]
# The product of the L2 norms of a filter and of an input patch must stay below 2^23, so each is scaled to the
# square root of that.
FILTER_NORM = math.sqrt(HALF_MODULUS)


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearOp:
    """The linear map of `layer`, from `source` to `output`, expressed as a 2-D convolution.

    Attributes:
        kernel_name: The attribute of `layer` that holds the kernel.
        kernel_shape: `(height, width, channels per group, filters)`.
        input_grid: The shape of `source`, as `(height, width, channels)`.
        padding: The zero padding before and after each spatial axis.
    """

    layer: keras.Layer
    kernel_name: str
    source: Value
    output: Value
    kernel_shape: tuple[int, ...]
    input_grid: tuple[int, ...]
    strides: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))

    @classmethod
    def from_pointwise(cls, layer: keras.Layer, kernel_name: str, source: Value, output: Value) -> Self:
        """Create the op for a matrix that acts on the last axis."""
        channels = source.shape[-1]
        return cls(
            layer=layer,
            kernel_name=kernel_name,
            source=source,
            output=output,
            kernel_shape=(1, 1, channels, output.shape[-1]),
            input_grid=(math.prod(source.shape[1:-1]), 1, channels),
        )

    @classmethod
    def from_convolution(
        cls, layer: keras.Layer, source: Value, output: Value, processor_input: Value
    ) -> Self:
        """Create the op for a `Conv1D` or `Conv2D`.

        A directly preceding `ZeroPadding2D` is folded into the op so that its zeros are not sent, unless
        `source` is `processor_input`.
        """
        kernel_size = _to_pair(layer.kernel_size)
        strides = _to_pair(layer.strides)
        dilation = _to_pair(layer.dilation_rate)
        output_size = np.array(_to_pair(output.shape[1:-1]))
        dilated_kernel_size = (np.array(kernel_size) - 1) * dilation + 1
        padded_size = (output_size - 1) * strides + dilated_kernel_size
        total_padding = np.maximum(padded_size - _to_pair(source.shape[1:-1]), 0)
        padding_before = total_padding if layer.padding == "causal" else total_padding // 2
        padding = np.stack([padding_before, total_padding - padding_before], axis=1)

        producer = None if source is processor_input else source.node
        if producer is not None and type(producer.layer) is keras.layers.ZeroPadding2D:
            source = producer.inputs[0]
            padding = padding + producer.layer.padding
        return cls(
            layer=layer,
            kernel_name="kernel",
            source=source,
            output=output,
            kernel_shape=(*kernel_size, *layer.kernel.shape[-2:]),
            input_grid=(*_to_pair(source.shape[1:-1]), source.shape[-1]),
            strides=strides,
            dilation=dilation,
            padding=(_to_pair(padding[0]), _to_pair(padding[1])),
        )

    @property
    def inputs(self) -> list[Value]:
        """The input values, as for a `Node`."""
        return [self.source]

    @property
    def groups(self) -> int:
        """The number of groups of a grouped convolution, and otherwise 1."""
        return self.input_grid[2] // self.kernel_shape[2]

    @property
    def dilated_kernel_size(self) -> Pair:
        """The height and width of the input region that one filter spans."""
        rows = (self.kernel_shape[0] - 1) * self.dilation[0] + 1
        columns = (self.kernel_shape[1] - 1) * self.dilation[1] + 1
        return rows, columns

    @property
    def output_grid(self) -> Pair:
        """The height and width of the output."""
        rows = (self.input_grid[0] + sum(self.padding[0]) - self.dilated_kernel_size[0]) // self.strides[
            0
        ] + 1
        columns = (self.input_grid[1] + sum(self.padding[1]) - self.dilated_kernel_size[1]) // self.strides[
            1
        ] + 1
        return rows, columns

    def reshape_and_pad(self, inputs: Tensor) -> Tensor:
        """Reshape flat `inputs` to `(batch, height, width, channels)`, and apply `padding`."""
        x = ops.reshape(inputs, (-1, *self.input_grid))
        if np.any(self.padding):
            x = ops.pad(x, ((0, 0), *self.padding, (0, 0)))
        return x


class QuantizedLinearOp:
    """A `LinearOp` with a snapshot of its layer's kernel, quantized to integers.

    Attributes:
        kernel: The int32 kernel. Each filter's L2 norm is about `FILTER_NORM`.
        max_patch_norm: The maximum L2 norm of an input patch before rounding. By Cauchy-Schwarz, every sum
            then stays within +-2^23.
    """

    def __init__(self, op: LinearOp) -> None:
        self.op = op
        name = op.layer.name
        kernel = ops.convert_to_numpy(getattr(op.layer, op.kernel_name))
        filters = kernel.reshape(-1, op.kernel_shape[-1])  # one filter per column
        if not np.isfinite(filters).all():
            raise RennError(f"Layer {name!r} has NaN or infinite weights. Train the model again.")
        self._scales = np.maximum(_compute_column_norms(filters) / FILTER_NORM, 1e-37).astype(np.float32)
        quantized_filters = np.rint(filters / self._scales).astype(np.int32)
        self.kernel = quantized_filters.reshape(op.kernel_shape)

        max_filter_norm = max(_compute_column_norms(quantized_filters).max(), FILTER_NORM)
        patch_size = len(filters)
        # Rounding adds up to 0.5 to each element of a patch. The factor 0.999 allows for float32 error.
        self.max_patch_norm = float(0.999 * HALF_MODULUS / max_filter_norm - math.sqrt(patch_size) / 2)
        if self.max_patch_norm < FILTER_NORM / 2:
            raise RennError(f"Layer {name!r} has too many inputs for 24-bit sums: {patch_size:,}.")

    def compute_patch_norm_bound(self, x: Tensor) -> Tensor:
        """Return a `(batch, 1)` upper bound on the L2 norm of every patch of the flat inputs `x`."""
        grid = self.op.input_grid
        squares = ops.sum(ops.reshape(ops.square(x), (-1, *grid)), axis=3, keepdims=True)
        rows, columns = self.op.dilated_kernel_size
        window = (min(rows, grid[0]), min(columns, grid[1]))
        if window != (1, 1):
            squares = ops.average_pool(squares, window, strides=1) * math.prod(window)
        squares = ops.reshape(squares, (-1, math.prod(squares.shape[1:])))
        return ops.sqrt(ops.max(squares, axis=1, keepdims=True))

    def apply(self, shares: Tensor) -> Tensor:
        """Map flat int32 shares to flat int32 results. Sums wrap modulo 2^32, of which 2^24 is a factor."""
        op = self.op
        x = op.reshape_and_pad(shares)
        inputs = ops.split(x, op.groups, axis=3) if op.groups > 1 else [x]
        kernels = np.split(self.kernel, op.groups, axis=3)
        results = [
            ops.conv(group_input, kernel, op.strides, dilation_rate=op.dilation)
            for group_input, kernel in zip(inputs, kernels, strict=True)
        ]
        return ops.reshape(ops.concatenate(results, axis=3), (-1, math.prod(op.output.shape[1:])))

    def apply_reference(self, shares: np.ndarray) -> np.ndarray:
        """Compute `apply` in NumPy, without wrapping. float64 is exact, since each sum is far below 2^53."""
        op = self.op
        row_stride, column_stride = op.strides
        row_dilation, column_dilation = op.dilation
        x = shares.reshape(-1, *op.input_grid).astype(np.float64)
        x = np.pad(x, ((0, 0), *op.padding, (0, 0)))
        # The axes are (batch, output row, output column, channel, window row, window column).
        patches = sliding_window_view(x, op.dilated_kernel_size, axis=(1, 2))
        patches = patches[:, ::row_stride, ::column_stride, :, ::row_dilation, ::column_dilation]
        inputs = np.split(patches, op.groups, axis=3)
        kernels = np.split(self.kernel, op.groups, axis=3)
        results = [
            np.tensordot(group_input, kernel, axes=((4, 5, 3), (0, 1, 2)))
            for group_input, kernel in zip(inputs, kernels, strict=True)
        ]
        return np.concatenate(results, axis=3).reshape(len(x), -1)

    def compute_layer_output(self, sums: Tensor, input_scale: Tensor) -> Tensor:
        """Dequantize the flat, unmasked `sums`, and apply the layer's bias and activation."""
        layer = self.op.layer
        x = ops.reshape(sums * input_scale, (-1, *self.op.output.shape[1:])) * self._scales
        if layer.use_bias:
            x = x + layer.bias
        return x if layer.activation is None else layer.activation(x)


def _to_pair(sizes: Sequence[int]) -> Pair:
    """Return 2-D `sizes` unchanged, and 1-D `sizes` with a width of 1."""
    if len(sizes) == 1:
        return int(sizes[0]), 1
    return int(sizes[0]), int(sizes[1])


def _compute_column_norms(filters: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->j", filters, filters, dtype=np.float64))
