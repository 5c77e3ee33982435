"""AlexNet (Krizhevsky et al., 2012), with batch norm in place of local response norm."""

from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.methods.encoder_blocks import scale_channels
from renn_tf.zoo.architectures.base import Architecture, apply_conv_norm, apply_dense_layers


def build_body(x: Tensor, width: float) -> Tensor:
    if min(x.shape[1:3]) >= 128:
        x = apply_conv_norm(x, scale_channels(96, width), 11, "conv1", strides=4)
    else:  # a stride of 4 would downsample a small image too far
        x = apply_conv_norm(x, scale_channels(96, width), 5, "conv1")
    x = _apply_max_pool(x, "pool1")
    x = _apply_max_pool(apply_conv_norm(x, scale_channels(256, width), 5, "conv2"), "pool2")
    for name, channels in (("conv3", 384), ("conv4", 384), ("conv5", 256)):
        x = apply_conv_norm(x, scale_channels(channels, width), 3, name)
    return apply_dense_layers(_apply_max_pool(x, "pool5"), scale_channels(4096, width))


def _apply_max_pool(x: Tensor, name: str) -> Tensor:
    return layers.MaxPooling2D(3, strides=2, padding="same", name=name)(x)


ALEXNET = Architecture(
    build_body, cuts={"paper": ("conv3", "pool5"), "thin": ("pool1", "dense2")}, input_shape=(224, 224, 3)
)
