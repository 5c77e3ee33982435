"""Layers that derive a key from entropy, and rotate with it. They compute in float32 under any policy."""

import functools
from typing import Any

import keras
from keras import ops

from renn_tf import rotations
from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.errors import RennError
from renn_tf.layers.base import serializable
from renn_tf.layers.entropy_validation import RUN_LENGTH, is_valid_entropy


class Float32Layer(keras.Layer):
    """A layer that computes in float32 under any dtype policy."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})


@serializable
class Normals(Float32Layer):
    """`(batch, k)` entropy to `(batch, *shape)` standard normal values, from columns `start` to `stop`."""

    def __init__(self, start: int, stop: int, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start = start
        self.stop = stop
        self.shape = tuple(shape)

    def call(self, entropy: Tensor) -> Tensor:
        return rotations.to_standard_normal(
            rotations.slice_columns(entropy, self.start, self.stop), self.shape
        )

    def get_config(self) -> Config:
        return {**super().get_config(), "start": self.start, "stop": self.stop, "shape": self.shape}


@serializable
class MakeKey(Float32Layer):
    """Convert the first columns of `(batch, k)` entropy to `(batch, d, d)` uniformly random keys.

    At d = 1, every key is 1.
    """

    def __init__(self, d: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.d = d

    def call(self, entropy: Tensor) -> Tensor:
        if self.d == 1:  # ones, with the batch size of the entropy
            return ops.expand_dims(rotations.slice_columns(entropy, 0, 1) * 0.0 + 1.0, -1)
        size = rotations.key_entropy_size(self.d)
        return rotations.key_from_entropy(rotations.slice_columns(entropy, 0, size), self.d)

    def get_config(self) -> Config:
        return {**super().get_config(), "d": self.d}


@serializable
class Rotate(Float32Layer):
    """`[features, key]` to `key @ features`, for `(batch, d, ...)` and `(batch, d, d)`."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        return rotations.rotate(*inputs)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]


@serializable
class Unrotate(Rotate):
    """`[features, key]` to the features before `Rotate`. Component 0 is then the input's feature."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        return rotations.unrotate(*inputs)


@serializable
class VoidIfConstant(Float32Layer):
    """`[features, entropy]` to the features, or to NaN if the entropy in any of `ranges` is invalid.

    Entropy is invalid if it is constant, partly filled, periodic, outside [0, 1], or, given a range of at
    least 256 values, coarse or far from uniform. It would leave the feature unprotected. So would a runtime
    that computes in 16 bits, where a key can collapse to its signs: that gives NaN too.
    """

    def __init__(self, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ranges = [tuple(pair) for pair in ranges]
        if not self.ranges or any(stop - start < RUN_LENGTH for start, stop in self.ranges):
            raise RennError(
                f"`ranges` must be (start, stop) pairs of at least {RUN_LENGTH} values each. "
                f"Received: ranges={ranges!r}"
            )

    def call(self, inputs: list[Tensor]) -> Tensor:
        features, entropy = inputs
        flags = [
            is_valid_entropy(rotations.slice_columns(entropy, start, stop)) for start, stop in self.ranges
        ]
        # 1 stays 1 in float32. In float16 and bfloat16 both constants are 32,768, and it becomes 0.
        is_valid = ops.relu(functools.reduce(ops.minimum, flags) * 32769.0 - 32768.0)
        shape = features.shape[1:]
        # GPU delegates multiply equal ranks only, and the converter drops a component axis of size 1.
        if shape[0] == 1:
            features = ops.reshape(features, (-1, shape[1]))
        else:
            is_valid = ops.expand_dims(is_valid, -1)
        # Zero first, then 0 / 0: a runtime that clamps NaN to a number then has nothing left to reveal.
        return ops.reshape((features * is_valid) / is_valid, (-1, *shape))

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> Config:
        return {**super().get_config(), "ranges": [list(pair) for pair in self.ranges]}
