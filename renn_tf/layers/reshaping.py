"""Layers that reshape, pad, crop or upsample all d components identically."""

import keras

from renn_tf.layers.base import PerComponent, serializable


@serializable
class Flatten(PerComponent, keras.layers.Flatten):
    """`(batch, d, ...)` to `(batch, d, n)`."""


@serializable
class Reshape(PerComponent, keras.layers.Reshape):
    """`(batch, d, ...)` to `(batch, d, *target_shape)`."""


@serializable
class ZeroPadding2D(PerComponent, keras.layers.ZeroPadding2D):
    """Pad `(batch, d, H, W, C)` with zero, the only rotation-invariant vector."""


@serializable
class Cropping2D(PerComponent, keras.layers.Cropping2D):
    """Crop the height and width of `(batch, d, H, W, C)`."""


@serializable
class UpSampling2D(PerComponent, keras.layers.UpSampling2D):
    """Upsample `(batch, d, H, W, C)`. Every interpolation that Keras offers is linear."""
