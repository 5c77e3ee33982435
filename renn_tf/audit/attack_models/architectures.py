"""Attack network architectures: compact networks for every effort, and the RENN paper's for `full`.

An input with three axes is treated as a feature map or an image, and any other input is flattened.
"""

import math
import warnings
from functools import partial

import keras
import numpy as np
from keras import layers

from renn_tf._utils.types import Tensor

type Shape = tuple[int, ...]

# `train_network` initializes the kernels. On JAX, Keras's initializers would compile once per shape.
Dense = partial(layers.Dense, kernel_initializer="zeros")
Conv2D = partial(layers.Conv2D, kernel_initializer="zeros")


def build_standardized_input(sample: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return a `keras.Input` shaped like a row of `sample`, and that input standardized per channel."""
    inputs = keras.Input(sample.shape[1:])
    flat = sample.reshape(-1, sample.shape[-1]).astype(np.float32)
    variance = flat.var(axis=0)
    variance += 1e-3 * variance.mean() + 1e-12
    x = layers.Normalization(mean=flat.mean(axis=0), variance=variance)(inputs)
    return inputs, x if sample.ndim == 4 else layers.Flatten()(x)


def build_mlp(x: Tensor, output_size: int, width: int) -> Tensor:
    """Apply two hidden layers and a linear output layer."""
    for _ in range(2):
        x = Dense(8 * width, activation="relu")(x)
    return Dense(output_size)(x)


def build_compact_classifier(x: Tensor, output_size: int, width: int) -> Tensor:
    """Apply strided convolutions down to at most 4 x 4, then dense layers. Return logits."""
    if len(x.shape) == 2:
        return build_mlp(x, output_size, width)
    is_image = x.shape[-1] <= 4
    channels = width // 2 if is_image else width
    kernel_size = 4 if is_image else 2
    x = _apply_conv(x, channels, kernel_size=kernel_size, strides=2)
    while max(x.shape[1:3]) > 4:
        x = _apply_conv(x, min(x.shape[-1] + width // 2, 2 * width), strides=2)
    x = Dense(4 * width, activation="relu")(layers.Flatten()(x))
    return Dense(output_size)(x)


def build_compact_unet(x: Tensor, image_shape: Shape, width: int) -> Tensor:
    """Apply a one-level U-Net at the feature's resolution, with a linear skip connection around it."""
    x = _apply_conv(x, width, kernel_size=1, activation=None)
    skip = _apply_conv(x, width // 2)
    bottleneck = _apply_conv(_apply_conv(skip, width, strides=2), width)
    bottleneck = _apply_subpixel_upsampling(bottleneck, width // 2, factor=2, size=x.shape[1:3])
    merged = layers.ReLU()(layers.Add()([skip, bottleneck]))
    x = layers.Concatenate()([x, merged])
    factor = math.ceil(image_shape[0] / x.shape[1])
    if factor > 4:
        x = layers.ReLU()(
            _apply_subpixel_upsampling(x, width // 2, factor=4, size=(4 * x.shape[1], 4 * x.shape[2]))
        )
        factor = math.ceil(factor / 4)
    return _apply_subpixel_upsampling(x, image_shape[2], factor=factor, size=image_shape[:2], kernel_size=3)


def build_paper_unet(x: Tensor, image_shape: Shape, width: int) -> Tensor:
    """Resize the feature to the image, then apply four down blocks and four up blocks of six convolutions."""
    x = _to_feature_map(x, tuple(16 * math.ceil(dimension / 16) for dimension in image_shape[:2]))
    skips = []
    for level in range(4):
        skips.append(_apply_unet_block(x, width // 2 * 2**level))
        x = layers.AveragePooling2D(2)(skips[-1])
    for skip in reversed(skips):
        x = layers.Concatenate()(
            [skip, _apply_subpixel_upsampling(x, skip.shape[-1], factor=2, size=skip.shape[1:3])]
        )
        x = _apply_unet_block(x, skip.shape[-1])
    return _apply_subpixel_upsampling(x, image_shape[2], factor=1, size=image_shape[:2])


def build_paper_resnet(x: Tensor, output_size: int, image_shape: Shape) -> Tensor:
    """Apply ResNet-56 for images under 64 pixels, and otherwise ResNet-50. Return logits."""
    x = _to_feature_map(x, image_shape[:2])
    if min(image_shape[:2]) >= 64:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it expects 1 or 3 channels
            backbone = keras.applications.ResNet50(include_top=False, weights=None, input_shape=x.shape[1:])
        x = backbone(x)
    else:
        x = layers.ReLU()(_apply_conv_batch_norm(x, 16))
        for channels in (16, 32, 64):
            for _ in range(9):
                x = _apply_residual_block(x, channels)
    return Dense(output_size)(layers.GlobalAveragePooling2D()(x))


def _apply_conv(
    x: Tensor, channels: int, kernel_size: int = 3, strides: int = 1, activation: str | None = "relu"
) -> Tensor:
    return Conv2D(channels, kernel_size, strides, padding="same", activation=activation)(x)


def _apply_conv_batch_norm(x: Tensor, channels: int, kernel_size: int = 3, strides: int = 1) -> Tensor:
    return layers.BatchNormalization(momentum=0.9)(
        _apply_conv(x, channels, kernel_size, strides, activation=None)
    )


def _apply_residual_block(x: Tensor, channels: int) -> Tensor:
    """Apply a basic residual block, with stride 2 if it changes the channel count."""
    strides = 1 if x.shape[-1] == channels else 2
    shortcut = x if strides == 1 else _apply_conv_batch_norm(x, channels, kernel_size=1, strides=2)
    x = _apply_conv_batch_norm(x, channels, strides=strides)
    x = layers.ReLU()(x)
    x = _apply_conv_batch_norm(x, channels)
    return layers.ReLU()(layers.Add()([shortcut, x]))


def _apply_unet_block(x: Tensor, channels: int) -> Tensor:
    """Apply three pairs of convolutions, the last two with residual connections.

    The residual connections let 48 layers train in a few thousand steps.
    """
    for pair in range(3):
        y = _apply_conv_batch_norm(x, channels)
        y = layers.ReLU()(y)
        y = _apply_conv_batch_norm(y, channels)
        if pair > 0:
            y = layers.Add()([x, y])
        x = layers.ReLU()(y)
    return x


def _apply_subpixel_upsampling(
    x: Tensor, channels: int, factor: int, size: Shape, kernel_size: int = 1
) -> Tensor:
    """Upsample by sub-pixel convolution, which on a CPU is much faster than a transposed convolution."""
    _, height, width, _ = x.shape
    x = _apply_conv(x, channels * factor**2, kernel_size, activation=None)
    x = layers.Reshape((height, width, factor, factor * channels))(x)
    x = layers.Permute((1, 3, 2, 4))(x)
    x = layers.Reshape((height * factor, width * factor, channels))(x)
    return x if tuple(x.shape[1:3]) == tuple(size) else layers.Resizing(*size)(x)


def _to_feature_map(x: Tensor, size: Shape) -> Tensor:
    if len(x.shape) == 2:
        x = layers.Reshape((8, 8, 16))(Dense(8 * 8 * 16, activation="relu")(x))
    return layers.Resizing(*size)(x)
