"""Skip connections: R(f) + R(g) = R(f + g), and likewise for the other linear merges."""

from typing import Any

import keras

from renn_tf._utils.types import Shape
from renn_tf.layers.base import make_equivariance_error, serializable


@serializable
class Add(keras.layers.Add):
    """The sum of d-ary features."""


@serializable
class Subtract(keras.layers.Subtract):
    """The difference of two d-ary features."""


@serializable
class Average(keras.layers.Average):
    """The mean of d-ary features."""


@serializable
class Concatenate(keras.layers.Concatenate):
    """Concatenate d-ary features along an axis after the first two."""

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(axis=axis, **kwargs)
        self._check_axis(axis)

    def build(self, input_shape: list[Shape]) -> None:
        self._check_axis(self.axis % len(input_shape[0]))
        super().build(input_shape)

    def _check_axis(self, axis: int) -> None:
        if axis in (0, 1):
            raise make_equivariance_error(
                self, "axis", self.axis, "axes 0 and 1 are the batch and the d components"
            )
