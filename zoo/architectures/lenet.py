"""LeNet (LeCun et al., 1998) with 32, 64, 128 and 128 channels, batch norm and ReLU."""

from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.methods.encoder_blocks import scale_channels
from renn_tf.zoo.architectures.base import Architecture, apply_conv_norm

_STAGES = ((32, 5), (64, 5), (128, 3))  # (channels, kernel size)


def build_body(x: Tensor, width: float) -> Tensor:
    for stage, (channels, kernel_size) in enumerate(_STAGES, start=1):
        x = apply_conv_norm(x, scale_channels(channels, width), kernel_size, f"conv{stage}")
        pool = layers.MaxPooling2D if stage == 1 else layers.AveragePooling2D
        x = pool(2, padding="same", name=f"pool{stage}")(x)
    x = layers.Flatten(name="flatten")(x)
    return layers.Dense(scale_channels(128, width), activation="relu", name="dense")(x)


# The paper's cut already leaves the device only the stem and the softmax.
LENET = Architecture(build_body, cuts={"paper": ("pool1", "logits"), "thin": ("pool1", "logits")})
