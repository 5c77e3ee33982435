"""Layers that multiply each d-ary element by a scalar, which commutes with a rotation."""

from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.layers.base import make_equivariance_error, serializable
from renn_tf.layers.normalization import SQRT_EPSILON, compute_squared_norms


@serializable
class Rescaling(keras.layers.Rescaling):
    """Multiply `(batch, d, ..., C)` by a constant, or by one for each channel."""

    def __init__(self, scale: ArrayLike, offset: ArrayLike = 0.0, **kwargs: Any) -> None:
        super().__init__(scale, offset, **kwargs)
        if np.any(offset):
            raise make_equivariance_error(self, "offset", offset, "a shift does not rotate with the feature")
        if np.ndim(scale) > 1:
            raise make_equivariance_error(
                self, "scale", scale, "it must be a scalar, or have one value per channel"
            )


@serializable
class LayerScale(keras.Layer):
    """Multiply `(batch, d, ..., C)` by a learned `gamma` for each channel, as ConvNeXt's blocks do."""

    def __init__(self, init_values: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.init_values = init_values

    def build(self, input_shape: Shape) -> None:
        initializer = keras.initializers.Constant(self.init_values)
        self.gamma = self.add_weight(name="gamma", shape=input_shape[-1:], initializer=initializer)

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.gamma

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "init_values": self.init_values}


@serializable
class LayerNormalization(keras.layers.LayerNormalization):
    """`gamma * g / sqrt(mean |g|^2 + epsilon)`, where `g` is `(batch, d, ..., C)` minus its mean over C.

    Subtracting the mean is linear, and the divisor is one function of norms for all d components.
    """

    def __init__(
        self, axis: int | list[int] = -1, epsilon: float = 1e-3, center: bool = False, **kwargs: Any
    ) -> None:
        if kwargs.get("rms_scaling"):
            raise make_equivariance_error(
                self, "rms_scaling", kwargs["rms_scaling"], "this layer subtracts the mean"
            )
        super().__init__(axis, epsilon, center, **kwargs)
        if center:
            raise make_equivariance_error(self, "center", center, "a shift does not rotate with the feature")

    def build(self, input_shape: Shape) -> None:
        rank = len(input_shape)
        is_last_axis = np.ravel(self.axis).tolist() in ([-1], [rank - 1])
        if rank < 3 or not is_last_axis:
            raise make_equivariance_error(
                self, "axis", self.axis, "it normalizes the last axis of (batch, d, ..., C)"
            )
        super().build(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, "float32")
        x = x - ops.mean(x, axis=-1, keepdims=True)
        mean_square = ops.mean(compute_squared_norms(x), axis=-1, keepdims=True)
        x = x * ops.rsqrt(ops.expand_dims(mean_square, 1) + self.epsilon)
        if self.gamma is not None:
            x = x * self.gamma
        return ops.cast(x, self.compute_dtype)


@serializable
class Norms(keras.Layer):
    """The L2 norm of each d-ary element: `(batch, d, ...)` to `(batch, ...)`.

    The result is rotation-invariant, so any built-in layers may follow, with biases and any activation. Pass
    their output to `Gate`.
    """

    def call(self, inputs: Tensor) -> Tensor:
        return ops.cast(ops.sqrt(compute_squared_norms(inputs) + SQRT_EPSILON), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *input_shape[2:])


@serializable
class Gate(keras.Layer):
    """`[features, gate]` to their product, with one gate `(batch, ...)` for all of `(batch, d, ...)`.

    The gate must be rotation-invariant. This is squeeze-excite:

        pooled = keras.layers.GlobalAveragePooling2D()(Norms()(x))
        x = Gate()([x, keras.layers.Dense(x.shape[-1], activation="sigmoid")(pooled)])
    """

    def call(self, inputs: list[Tensor]) -> Tensor:
        features, gate = inputs
        missing_axes = [1] * (len(features.shape) - len(gate.shape))
        return features * ops.reshape(gate, (-1, *missing_axes, *gate.shape[1:]))

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        features, gate = input_shape
        return (*features[:2], *np.broadcast_shapes(features[2:], gate[1:]))
