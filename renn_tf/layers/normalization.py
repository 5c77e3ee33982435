"""The norm ReLU and batch norm. Each scales an element by a function of norms, which are invariant."""

import math
from typing import Any

import keras
from keras import ops

from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.errors import RennError
from renn_tf.layers.base import make_equivariance_error, serializable
from renn_tf.layers.gated_norm import normalize_and_gate

SQRT_EPSILON = 1e-20  # under the square root, to keep its gradient finite at zero


def compute_squared_norms(features: Tensor) -> Tensor:
    """Return the float32 squared norm of each d-ary element: `(batch, d, ...)` to `(batch, ...)`."""
    d = features.shape[1]
    size = math.prod(features.shape[2:])
    flat = ops.reshape(ops.cast(features, "float32"), (-1, d, size))
    squares = ops.sum(ops.square(flat), axis=1)
    return ops.reshape(squares, (-1, *features.shape[2:]))


def scale_elements(features: Tensor, factors: Tensor) -> Tensor:
    """Multiply each d-ary element of `(batch, d, ...)` by its own factor, given in any shape."""
    d = features.shape[1]
    size = math.prod(features.shape[2:])
    factors = ops.cast(ops.reshape(factors, (-1, 1, size)), features.dtype)
    flat = ops.reshape(features, (-1, d, size))
    return ops.reshape(flat * factors, (-1, *features.shape[1:]))


def _compute_gate(squares: Tensor) -> Tensor:
    """Return the norm ReLU's factor, `min(|f|, 1)`, from squared norms."""
    return ops.sqrt(ops.clip(squares, SQRT_EPSILON, 1.0))


@serializable
class ReLU(keras.Layer):
    """The paper's ReLU: `f * |f| / max(|f|, c)` for each d-ary element `f` of `(batch, d, ...)`.

    It shrinks elements whose norm is below `c`, and passes the others unchanged. Normalize before it, so that
    `c` has a reference scale. `max_value`, `negative_slope` and `threshold` accept only their Keras defaults.
    """

    def __init__(
        self,
        max_value: float | None = None,
        negative_slope: float = 0.0,
        threshold: float = 0.0,
        *,
        c: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        reason = "it would apply to each component separately"
        if max_value is not None:
            raise make_equivariance_error(self, "max_value", max_value, reason)
        for option, value in {"negative_slope": negative_slope, "threshold": threshold}.items():
            if value:
                raise make_equivariance_error(self, option, value, reason)
        if not c > 0:
            raise RennError(f"`c` must be positive. Received: c={c!r}")
        self.c = c

    def call(self, inputs: Tensor) -> Tensor:
        return scale_elements(inputs, _compute_gate(compute_squared_norms(inputs) / self.c**2))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "c": self.c}


@serializable
class BatchNormalization(keras.Layer):
    """`gamma * f / sqrt(mean |f|^2 + epsilon)` for each d-ary element `f` of `(batch, d, ..., C)`.

    The mean runs over batch and space for each channel, or with `per_element=True` over the batch alone,
    as the paper writes it. Inference uses a moving average, so that rows never affect each other.
    `activation="relu"` applies `ReLU()` in the same pass over the feature; in training on TensorFlow, that
    pass has first derivatives only. The other arguments are those of `keras.layers.BatchNormalization`.
    """

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = False,
        scale: bool = True,
        *,
        gamma_initializer: keras.Initializer | str = "ones",
        gamma_regularizer: keras.Regularizer | str | None = None,
        gamma_constraint: keras.constraints.Constraint | str | None = None,
        synchronized: bool = False,
        per_element: bool = False,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if center:
            raise make_equivariance_error(self, "center", center, "a shift does not rotate with the feature")
        if axis in (0, 1):
            raise make_equivariance_error(
                self, "axis", axis, "it normalizes the last axis, and axis 1 holds the d components"
            )
        if activation not in (None, "relu"):
            raise make_equivariance_error(
                self, "activation", activation, 'only the norm ReLU, "relu", commutes with a rotation'
            )
        self.axis = axis
        self.momentum = momentum
        self.epsilon = epsilon
        self.scale = scale
        self.gamma_initializer = keras.initializers.get(gamma_initializer)
        self.gamma_regularizer = keras.regularizers.get(gamma_regularizer)
        self.gamma_constraint = keras.constraints.get(gamma_constraint)
        self.synchronized = synchronized
        self.per_element = per_element
        self.activation = activation

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 3 or self.axis not in (-1, len(input_shape) - 1):
            raise make_equivariance_error(
                self,
                "axis",
                self.axis,
                f"it normalizes the last axis of (batch, d, ..., C), not {input_shape}",
            )
        shape = tuple(input_shape[2:] if self.per_element else input_shape[-1:])
        if self.scale:
            self.gamma = self.add_weight(
                name="gamma",
                shape=input_shape[-1:],
                initializer=self.gamma_initializer,
                regularizer=self.gamma_regularizer,
                constraint=self.gamma_constraint,
                autocast=False,
            )
        self.moving_square = self.add_weight(
            name="moving_square",
            shape=shape,
            initializer="ones",
            trainable=False,
            autocast=False,
            aggregation="mean",
        )

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        shape = tuple(self.moving_square.shape)
        is_training = training and self.trainable
        if is_training and self._can_fuse():
            gamma = ops.ones(shape) * (self.gamma if self.scale else 1.0)
            outputs, mean = normalize_and_gate(inputs, gamma, shape, self.epsilon)
            self._update_moving_average(mean, inputs)
            return outputs
        squares = ops.reshape(compute_squared_norms(inputs), (-1, *shape))
        mean = self.moving_square
        if is_training:
            mean = self._compute_batch_mean(squares)
            self._update_moving_average(mean, inputs)
        factors = ops.rsqrt(mean + self.epsilon)
        if self.scale:
            factors = factors * self.gamma
        if self.activation is None:
            return inputs * ops.cast(factors, inputs.dtype)
        return scale_elements(inputs, factors * _compute_gate(squares * ops.square(factors)))

    def _can_fuse(self) -> bool:
        if keras.backend.backend() != "tensorflow" or self.compute_dtype != "float32":
            return False
        return self.activation is not None and not self.synchronized

    def _compute_batch_mean(self, squares: Tensor) -> Tensor:
        if self.synchronized:
            return ops.moments(squares, [0], synchronized=True)[0]
        count = ops.cast(ops.maximum(ops.shape(squares)[0], 1), "float32")  # the batch may be empty
        return ops.sum(squares, axis=0) / count

    def _update_moving_average(self, mean: Tensor, inputs: Tensor) -> None:
        if not self.synchronized:
            mean = ops.where(ops.shape(inputs)[0] > 0, mean, ops.convert_to_tensor(self.moving_square))
        self.moving_square.assign(self.momentum * self.moving_square + (1 - self.momentum) * mean)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "axis": self.axis,
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "scale": self.scale,
            "synchronized": self.synchronized,
            "per_element": self.per_element,
            "activation": self.activation,
            "gamma_initializer": keras.initializers.serialize(self.gamma_initializer),
            "gamma_regularizer": keras.regularizers.serialize(self.gamma_regularizer),
            "gamma_constraint": keras.constraints.serialize(self.gamma_constraint),
        }
