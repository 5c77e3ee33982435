"""The subnetworks of AutoGAN-DRP.

The three generator architectures and the activations are the paper's. The layer sizes are this project's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import keras
from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.methods.encoder_blocks import scale_channels
from renn_tf.models.builders import Regroup

_CLASSIFIER_UNITS = 128
_MOMENTUM = 0.97
_HE_UNIFORM = "he_uniform"


@dataclass(frozen=True)
class GeneratorSpec:
    """A generator's architecture, which the reconstructor reverses. Each stage halves the height and width.

    Attributes:
        stages: The number of channels and the number of convolutions of each stage.
        units: The size of the dense layer next to the code.
        uses_pooling: Whether a stage downsamples with max pooling, rather than with a strided convolution.
    """

    stages: tuple[tuple[int, int], ...]
    units: int
    uses_pooling: bool


GENERATOR_SPECS = {
    "cnn": GeneratorSpec(stages=((16, 1), (32, 1), (32, 1), (64, 1)), units=256, uses_pooling=False),
    "vgg16": GeneratorSpec(
        stages=((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), units=1024, uses_pooling=True
    ),
    "vgg19": GeneratorSpec(
        stages=((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)), units=1024, uses_pooling=True
    ),
}


def build_generator(
    spec: GeneratorSpec,
    shape: tuple[int, ...],
    code_size: int,
    width: float,
    final_layers: Sequence[keras.Layer] = (),
) -> keras.Model:
    """Build the model from an image to a code of `code_size` elements, ending in `final_layers`."""
    kernel_size = 3 if spec.uses_pooling else 4
    strides = 1 if spec.uses_pooling else 2
    image = keras.Input(shape, name="image")
    x = layers.Rescaling(scale=1 / 127.5, offset=-1.0)(image)
    for channels, depth in spec.stages:
        for _ in range(depth):
            filters = scale_channels(channels, width)
            x = layers.Conv2D(filters, kernel_size, strides, padding="same", use_bias=False)(x)
            x = _apply_leaky_relu(layers.BatchNormalization(momentum=_MOMENTUM)(x))
        if spec.uses_pooling:
            x = layers.MaxPooling2D(padding="same")(x)
    x = layers.Flatten()(x)
    x = layers.Dense(scale_channels(spec.units, width), use_bias=False)(x)
    x = _apply_leaky_relu(layers.BatchNormalization(momentum=_MOMENTUM)(x))
    x = layers.Dropout(0.2)(x)
    x = layers.Dense(code_size, use_bias=False)(x)
    # The output stays linear, as in the paper. Without normalization, the generator could increase the
    # reconstructor's loss just by rescaling the code, which hides nothing from an attacker.
    x = layers.BatchNormalization(momentum=_MOMENTUM, center=False, scale=False, dtype="float32")(x)
    for layer in final_layers:
        x = layer(x)
    return keras.Model(image, x, name="extractor")


def build_reconstructor(
    spec: GeneratorSpec, shape: tuple[int, ...], code_size: int, width: float
) -> keras.Model:
    """Build the model from a code to an image in [0, 1]."""
    image_height, image_width, image_channels = shape
    upsampling_factor = 2 ** len(spec.stages)
    rows = math.ceil(image_height / upsampling_factor)
    columns = math.ceil(image_width / upsampling_factor)
    channels = [scale_channels(count, width) for count, _ in spec.stages]

    code = keras.Input((code_size,), name="code")
    x = _apply_leaky_relu(
        layers.Dense(scale_channels(spec.units, width), kernel_initializer=_HE_UNIFORM)(code)
    )
    x = _apply_leaky_relu(layers.Dense(rows * columns * channels[-1], kernel_initializer=_HE_UNIFORM)(x))
    x = layers.Reshape((rows, columns, channels[-1]))(x)
    if spec.uses_pooling:
        depths = [depth for _, depth in spec.stages]
        for count, depth in zip(reversed(channels), reversed(depths), strict=True):
            x = _apply_leaky_relu(_apply_upsampling(x, count, _HE_UNIFORM))
            for _ in range(depth - 1):
                x = _apply_leaky_relu(
                    layers.Conv2D(count, 3, padding="same", kernel_initializer=_HE_UNIFORM)(x)
                )
        x = layers.Conv2D(image_channels, 3, padding="same")(x)
    else:
        for count in reversed(channels[:-1]):
            x = _apply_leaky_relu(_apply_upsampling(x, count, _HE_UNIFORM))
        x = _apply_upsampling(x, image_channels, "glorot_uniform")
    extra_rows = x.shape[1] - image_height
    extra_columns = x.shape[2] - image_width
    x = layers.Cropping2D(((0, extra_rows), (0, extra_columns)))(x)
    return keras.Model(code, layers.Activation("sigmoid", dtype="float32")(x), name="reconstructor")


def build_discriminator(shape: tuple[int, ...]) -> keras.Model:
    """Build the model from an image to one logit."""
    image = keras.Input(shape, name="image")
    x = _apply_leaky_relu(layers.Conv2D(8, kernel_size=4, strides=4, padding="same")(image))
    x = _apply_leaky_relu(layers.Conv2D(16, kernel_size=4, strides=4, padding="same")(x))
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(image, layers.Dense(1, dtype="float32")(x), name="discriminator")


def build_classifier(code_size: int, class_count: int) -> keras.Model:
    """Build the processor, from a code of `code_size` elements to one logit per class."""
    features = keras.Input((1, code_size), dtype="float32", name="features")
    x = Regroup((code_size,))(features)
    for _ in range(2):
        x = _apply_leaky_relu(layers.Dense(_CLASSIFIER_UNITS)(x))
    logits = layers.Dense(class_count)(x)
    return keras.Model(features, Regroup((1, class_count))(logits), name="processor")


def build_head(class_count: int, multi_label: bool) -> keras.Model:
    """Build the model from logits to probabilities."""
    logits = keras.Input((class_count,), name="logits")
    scores = layers.Activation("sigmoid" if multi_label else "softmax", dtype="float32")(logits)
    return keras.Model(logits, scores, name="head")


def check_code_size(code_size: int, shape: tuple[int, ...]) -> None:
    """Raise if the code would have more elements than an image of `shape`."""
    if code_size > math.prod(shape):
        raise RennError(
            f"`code_size` must be from 1 to {math.prod(shape)} for these images. "
            f"Received: code_size={code_size}"
        )


def _apply_upsampling(x: Tensor, channels: int, initializer: str) -> Tensor:
    """Double the height and width of a feature map with a transposed convolution."""
    return layers.Conv2DTranspose(channels, 4, strides=2, padding="same", kernel_initializer=initializer)(x)


def _apply_leaky_relu(x: Tensor) -> Tensor:
    return layers.LeakyReLU(0.2)(x)
