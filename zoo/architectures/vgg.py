"""VGG-16 (Simonyan and Zisserman, 2015), with batch norm."""

from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.methods.encoder_blocks import scale_channels
from renn_tf.zoo.architectures.base import Architecture, apply_conv_norm, apply_dense_layers

_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (channels, convolution count)


def build_body(x: Tensor, width: float) -> Tensor:
    for block, (channels, conv_count) in enumerate(_BLOCKS, start=1):
        for index in range(1, conv_count + 1):
            x = apply_conv_norm(x, scale_channels(channels, width), 3, f"block{block}_{index}")
        x = layers.MaxPooling2D(2, padding="same", name=f"pool{block}")(x)
    return apply_dense_layers(x, scale_channels(4096, width))


# At 224 x 224, "block3_3" outputs the last 56 x 56 feature map, so the paper's encoder ends just before it.
VGG16 = Architecture(
    build_body,
    cuts={"paper": ("block3_2", "pool5"), "thin": ("block1_1", "dense2")},
    input_shape=(224, 224, 3),
)
