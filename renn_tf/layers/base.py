"""The base class and the helpers of the equivariant layers."""

from typing import Any

import keras
from keras import ops

from renn_tf._utils.types import Shape, Tensor
from renn_tf.errors import RennError

serializable = keras.saving.register_keras_serializable(package="renn_tf")


def make_equivariance_error(layer: keras.Layer, option: str, value: object, reason: str) -> RennError:
    """Return the error for an option under which `layer` would not commute with a rotation."""
    return RennError(
        f"{type(layer).__name__} cannot take this `{option}`: {reason}. Received: {option}={value!r}"
    )


def fold_components(features: Tensor) -> Tensor:
    """Reshape `(batch, d, ...)` to `(batch * d, ...)`."""
    return ops.reshape(features, (-1, *features.shape[2:]))


def unfold_components(components: Tensor, d: int) -> Tensor:
    """Reshape `(batch * d, ...)` to `(batch, d, ...)`."""
    return ops.reshape(components, (-1, d, *components.shape[1:]))


class PerComponent(keras.Layer):
    """Applies the built-in layer that follows this class in the MRO to each of the d components.

    If that layer is linear, it acts on other axes than the rotation does, so the two commute.
    """

    input_spec: keras.InputSpec | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self, "data_format", "channels_last") != "channels_last":
            raise make_equivariance_error(
                self, "data_format", self.data_format, "axis 1 holds the d components"
            )
        self._component_spec = self.input_spec  # the built-in layer's, which is for one component
        self.input_spec = None
        self._is_building = False

    def build(self, input_shape: Shape) -> None:
        self._is_building = True  # the built-in `build` requests the output shape of one component
        super().build(self._get_component_shape(input_shape))
        self._is_building = False
        self.input_spec = None

    def call(self, inputs: Tensor) -> Tensor:
        return unfold_components(super().call(fold_components(inputs)), inputs.shape[1])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self._is_building:
            return super().compute_output_shape(input_shape)
        batch, d = input_shape[:2]
        component_output_shape = super().compute_output_shape(self._get_component_shape(input_shape))
        return (batch, d, *component_output_shape[1:])

    def _get_component_shape(self, input_shape: Shape) -> Shape:
        """Return the shape of a batch of single components. Raise if the built-in layer cannot accept it."""
        spec = self._component_spec
        component_rank = 2 if spec is None else max(2, spec.ndim or spec.min_ndim or 0)
        min_rank = component_rank + 1
        if len(input_shape) < min_rank or None in input_shape[1:]:
            raise RennError(
                f"{self.name} takes (batch, d, ...) with at least {min_rank} axes, all known except the "
                f"batch axis. Received: input_shape={tuple(input_shape)}"
            )
        return (None, *input_shape[2:])
