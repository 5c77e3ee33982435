"""The non-equivariant blocks that methods append to the encoder."""

import keras
from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.conversion import Parts
from renn_tf.errors import RennError
from renn_tf.models.non_equivariant_layers import FusedBatchNormalization

DEFAULT_WIDTH = 64


def scale_channels(channels: int, width: float) -> int:
    """Apply the multiplier `width` to a channel count. The result is at least 2."""
    return max(2, round(channels * width))


def build_signed_extractor(
    parts: Parts, width: int | None, channels: int | None = None, stride: int = 1, skip: bool = False
) -> keras.Model:
    """Build the extractor of `parts`, followed by `apply_signed_block` with the other arguments."""

    def apply_block(feature: Tensor) -> Tensor:
        return apply_signed_block(feature, width, channels, stride, skip)

    return parts.extractor(apply_block, "a new signed block")


def apply_signed_block(
    feature: Tensor, width: int | None, channels: int | None = None, stride: int = 1, skip: bool = False
) -> Tensor:
    """Apply the paper's "GAN at the end of the encoder": a convolution, a residual block, a 1x1 convolution.

    The final normalization has no offset and no ReLU, since a non-negative feature reveals its phase.

    Args:
        feature: A feature map or a vector. For a vector, dense layers replace the convolutions.
        width: The channels inside the block. By default the feature's, and at most 64 for a feature map.
        channels: The output channels. By default the feature's.
        stride: The downsampling factor inside the block, which makes width cheaper and enlarges the receptive
            field. The last convolution restores the size.
        skip: Whether to add a linear projection of `feature` before the final normalization, so that the
            block only has to learn a residual.
    """
    *spatial_shape, feature_channels = feature.shape[1:]
    if stride > 1 and not spatial_shape:
        raise RennError("`block_stride` needs a feature map, but this cut outputs a vector. Omit it.")
    if channels is None:
        channels = feature_channels
    if width is None:
        width = min(feature_channels, DEFAULT_WIDTH) if spatial_shape else feature_channels

    x = _apply_relu(_apply_linear_and_norm(feature, width, "signed_in", strides=stride), "signed_in")
    branch = _apply_relu(_apply_linear_and_norm(x, width, "signed_a"), "signed_a")
    branch = _apply_linear_and_norm(branch, width, "signed_b")
    x = _apply_relu(layers.Add(name="signed_add")([x, branch]), "signed_b")
    if stride == 1:
        x = _apply_linear(x, channels, "signed_out", kernel_size=1)
    else:
        upsample = layers.Conv2DTranspose(
            channels, kernel_size=stride, strides=stride, use_bias=False, name="signed_out_conv"
        )
        x = upsample(x)
        # Upsampling rounds each spatial dimension up to a multiple of the stride.
        excess = [-size % stride for size in spatial_shape]
        if any(excess):
            x = layers.Cropping2D([(0, count) for count in excess], name="signed_crop")(x)
    if skip:
        x = layers.Add(name="signed_sum")([x, _apply_linear(feature, channels, "signed_skip", kernel_size=1)])
    return _apply_norm(x, "signed_out", affine=False)


def apply_code_block(x: Tensor, code_size: int, width: int | None) -> Tensor:
    """Reduce a feature to `code_size` elements. Strided convolutions first shrink a map to at most 4x4."""
    if len(x.shape) == 4:
        if width is None:
            width = min(x.shape[-1], DEFAULT_WIDTH)
        x = _apply_relu(_apply_linear_and_norm(x, width, "code_in"), "code_in")
        stage = 0
        while max(x.shape[1:3]) > 4:
            stage += 1
            channels = width * min(2**stage, 4)
            x = _apply_relu(
                _apply_linear_and_norm(x, channels, f"code_{stage}a", strides=2), f"code_{stage}a"
            )
            x = _apply_relu(_apply_linear_and_norm(x, channels, f"code_{stage}b"), f"code_{stage}b")
        x = layers.Flatten(name="code_flatten")(x)
    elif width is not None:
        raise RennError("`block_width` needs a feature map, but this cut outputs a vector. Omit it.")
    x = layers.Dropout(0.2, name="code_dropout")(x)
    x = layers.Dense(128, activation="relu", name="code_hidden")(x)
    return layers.Dense(code_size, name="code")(x)


def _apply_linear_and_norm(x: Tensor, width: int, name: str, strides: int = 1) -> Tensor:
    return _apply_norm(_apply_linear(x, width, name, strides=strides), name)


def _apply_linear(x: Tensor, width: int, name: str, kernel_size: int = 3, strides: int = 1) -> Tensor:
    if len(x.shape) == 2:
        return layers.Dense(width, name=f"{name}_dense")(x)
    return layers.Conv2D(width, kernel_size, strides, padding="same", use_bias=False, name=f"{name}_conv")(x)


def _apply_norm(x: Tensor, name: str, affine: bool = True) -> Tensor:
    if len(x.shape) == 2:  # batch norm would output zeros for a vector at batch size 1
        return layers.LayerNormalization(center=affine, scale=affine, name=f"{name}_norm")(x)
    return FusedBatchNormalization(momentum=0.9, center=affine, scale=affine, name=f"{name}_norm")(x)


def _apply_relu(x: Tensor, name: str) -> Tensor:
    return layers.ReLU(name=f"{name}_relu")(x)
