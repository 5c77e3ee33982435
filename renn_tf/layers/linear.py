"""Convolutions and the dense layer, without a bias."""

from typing import Any

import keras
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.layers.base import PerComponent, make_equivariance_error, serializable


class _BiasFreeLayer(PerComponent):
    def __init__(self, *args: Any, use_bias: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, use_bias=use_bias, **kwargs)
        if use_bias:
            raise make_equivariance_error(
                self, "use_bias", use_bias, "a bias does not rotate with the feature"
            )
        if self.activation not in (None, keras.activations.linear):
            name = getattr(self.activation, "__name__", self.activation)
            raise make_equivariance_error(
                self, "activation", name, "add a `renn_tf.layers.ReLU` after it instead"
            )


@serializable
class Conv2D(_BiasFreeLayer, keras.layers.Conv2D):
    """`keras.layers.Conv2D`, grouped or not, with one kernel for all of `(batch, d, H, W, C)`."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        convolve = super().convolution_op
        if self.groups == 1:
            return convolve(inputs, kernel)
        if self.groups == inputs.shape[-1]:
            kernel = ops.reshape(kernel, (*self.kernel_size, self.groups, -1))
            return ops.depthwise_conv(
                inputs, kernel, self.strides, self.padding, dilation_rate=self.dilation_rate
            )
        # Keras compiles a grouped convolution with XLA, which TF Serving does not run by default.
        pairs = zip(ops.split(inputs, self.groups, -1), ops.split(kernel, self.groups, -1), strict=True)
        return ops.concatenate([convolve(*pair) for pair in pairs], axis=-1)


@serializable
class Conv2DTranspose(_BiasFreeLayer, keras.layers.Conv2DTranspose):
    """`keras.layers.Conv2DTranspose`, with one kernel for all of `(batch, d, H, W, C)`."""


@serializable
class DepthwiseConv2D(_BiasFreeLayer, keras.layers.DepthwiseConv2D):
    """`keras.layers.DepthwiseConv2D`, with one kernel for all of `(batch, d, H, W, C)`."""


@serializable
class SeparableConv2D(_BiasFreeLayer, keras.layers.SeparableConv2D):
    """`keras.layers.SeparableConv2D`, with one pair of kernels for all of `(batch, d, H, W, C)`."""


@serializable
class Dense(_BiasFreeLayer, keras.layers.Dense):
    """`keras.layers.Dense`, with one kernel for all of `(batch, d, ..., C)`."""
