"""Dropout with one mask for all d components."""

from typing import Any

import keras

from renn_tf._utils.types import Config, Tensor
from renn_tf.layers.base import make_equivariance_error, serializable


@serializable
class Dropout(keras.layers.Dropout):
    """Drop entire d-ary elements: the mask has one scalar for each, and scalars commute with a rotation.

    `noise_shape`, if given, has an entry for every axis of `(batch, d, ...)`, and 1 for d.
    """

    def __init__(
        self,
        rate: float,
        noise_shape: tuple[int | None, ...] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(rate, noise_shape=noise_shape, seed=seed, **kwargs)
        if noise_shape is not None and tuple(noise_shape[1:2]) != (1,):
            raise make_equivariance_error(
                self, "noise_shape", noise_shape, "the mask must have size 1 along axis 1, which is d"
            )

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or self.rate == 0:
            return inputs
        if self.noise_shape is not None and len(self.noise_shape) != len(inputs.shape):
            reason = f"it must have an entry for each axis of {tuple(inputs.shape)}"
            raise make_equivariance_error(self, "noise_shape", self.noise_shape, reason)
        shape = self.noise_shape or (None, 1, *inputs.shape[2:])
        return keras.random.dropout(inputs, self.rate, noise_shape=shape, seed=self.seed_generator)


@serializable
class SpatialDropout2D(Dropout):
    """Drop entire channels of `(batch, d, H, W, C)`."""

    def __init__(
        self, rate: float, data_format: str | None = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(rate, noise_shape=(None, 1, 1, 1, None), seed=seed, **kwargs)
        if data_format not in (None, "channels_last"):
            raise make_equivariance_error(self, "data_format", data_format, "axis 1 holds the d components")

    def get_config(self) -> Config:
        config = super().get_config()
        del config["noise_shape"]
        return config
