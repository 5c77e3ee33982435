"""The two layers of a Gaussian channel: a power constraint on the signal, and additive noise."""

import math
from typing import Any

from keras import ops

from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.layers.base import serializable
from renn_tf.layers.keys import Float32Layer


@serializable
class NormLimit(Float32Layer):
    """Scale each row of `(batch, n)` to a squared norm of `n * power`. A near-zero row stays below it."""

    def __init__(self, power: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.power = power

    def call(self, code: Tensor) -> Tensor:
        code = ops.clip(code, -1e6, 1e6)  # so that its square cannot overflow
        mean_square = ops.mean(ops.square(code), axis=-1, keepdims=True)
        return code / ops.sqrt(ops.maximum(mean_square, 1e-12)) * math.sqrt(self.power)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "power": self.power}


@serializable
class AddNoise(Float32Layer):
    """`[feature, normals]` to `scale * (feature + stddev * normals)`, in both training and inference."""

    def __init__(self, stddev: float, scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stddev = stddev
        self.scale = scale

    def call(self, inputs: list[Tensor]) -> Tensor:
        feature, normals = inputs
        return (feature + normals * self.stddev) * self.scale

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> Config:
        return {**super().get_config(), "stddev": self.stddev, "scale": self.scale}
