"""Simulate int8 quantization during training, with tensorflow-model-optimization's quantizers.

The granularity is no finer than the export's: a symmetric range per dense kernel and per output channel of a
convolution, and one asymmetric range for the inputs. Gradients use the straight-through estimator.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import keras
import tensorflow as tf
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.export.compression.layers import list_kernels
from renn_tf.export.compression.tfmot import import_tfmot

# The layers that the export quantizes. Other layers' kernels stay in float32, there and here.
_CONVOLUTIONS = (
    keras.layers.Conv1D,
    keras.layers.Conv2D,
    keras.layers.Conv2DTranspose,
    keras.layers.DepthwiseConv2D,
    keras.layers.SeparableConv2D,
)


@contextmanager
def simulate_int8(layers: Sequence[keras.Layer], run_real_batch: Callable[[], object]) -> Iterator[None]:
    """Make `layers` fake-quantize their kernels and inputs within the block.

    `run_real_batch` calls the model eagerly to initialize the ranges, since a moving average converges
    slowly.
    """
    layers = [layer for layer in layers if isinstance(layer, (*_CONVOLUTIONS, keras.layers.Dense))]
    calls = [_FakeQuantizedCall(layer) for layer in layers]
    try:
        for layer, call in zip(layers, calls, strict=True):
            layer.call = call
        run_real_batch()
        yield
    finally:
        for layer in layers:
            vars(layer).pop("call", None)


class _FakeQuantizedCall:
    """Replaces one layer's `call`, so that the model keeps its structure and its built-in classes."""

    def __init__(self, layer: keras.Layer) -> None:
        quantizers = import_tfmot().quantization.keras.quantizers
        self._layer = layer
        self._original_call = layer.call
        self._kernel_quantizer = quantizers.LastValueQuantizer(
            num_bits=8, per_axis=True, symmetric=True, narrow_range=True
        )
        # The first batch initializes the input range, and later batches update its moving average.
        self._initial_input_quantizer = quantizers.LastValueQuantizer(
            num_bits=8, per_axis=False, symmetric=False, narrow_range=False
        )
        self._input_quantizer = quantizers.MovingAverageQuantizer(
            num_bits=8, per_axis=False, symmetric=False, narrow_range=False
        )
        self._has_run = False
        self._input_range = _make_range_variables(shape=())
        self._kernels = list_kernels(layer)
        self._kernel_ranges = [
            _make_range_variables(shape=(self._count_scales(kernel),)) for kernel in self._kernels
        ]

    def __call__(self, inputs: Tensor, **kwargs: object) -> Tensor:
        input_quantizer = self._input_quantizer if self._has_run else self._initial_input_quantizer
        self._has_run = True
        inputs = input_quantizer(inputs, training=True, weights=self._input_range)
        replacements = []
        for kernel, kernel_range in zip(self._kernels, self._kernel_ranges, strict=True):
            replacements.append((kernel, self._quantize_kernel(kernel, kernel_range)))
        with keras.StatelessScope(replacements):
            return self._original_call(inputs, **kwargs)

    @property
    def _channel_axis(self) -> int:
        # Only a transposed convolution has its output channels on the second-to-last axis.
        return -2 if isinstance(self._layer, keras.layers.Conv2DTranspose) else -1

    def _count_scales(self, kernel: keras.Variable) -> int:
        """Return the number of int8 scales of `kernel`."""
        if isinstance(self._layer, keras.layers.Dense):
            return 1
        if isinstance(self._layer, keras.layers.DepthwiseConv2D) or kernel.name == "depthwise_kernel":
            return kernel.shape[-2] * kernel.shape[-1]
        return kernel.shape[self._channel_axis]

    def _quantize_kernel(self, kernel: keras.Variable, kernel_range: dict[str, tf.Variable]) -> Tensor:
        channels_last = ops.swapaxes(kernel, self._channel_axis, -1)
        columns = ops.reshape(channels_last, (-1, self._count_scales(kernel)))
        quantized = self._kernel_quantizer(columns, training=True, weights=kernel_range)
        return ops.swapaxes(ops.reshape(quantized, channels_last.shape), self._channel_axis, -1)


def _make_range_variables(shape: tuple[int, ...]) -> dict[str, tf.Variable]:
    """Return the variables in which a quantizer stores a range."""
    return {name: tf.Variable(tf.zeros(shape), trainable=False) for name in ("min_var", "max_var")}
