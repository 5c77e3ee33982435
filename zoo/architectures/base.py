"""The `Architecture` record and shared blocks. Each architecture is an unsplit Keras model."""

from collections.abc import Callable
from dataclasses import dataclass

from keras import layers

from renn_tf._utils.types import Tensor
from renn_tf.models.non_equivariant_layers import FusedBatchNormalization


@dataclass(frozen=True)
class Architecture:
    """A network definition and its cut points, which are layer names.

    Attributes:
        body: Maps `(rescaled image, width)` to the input vector of the output layer, which is named "logits".
        cuts: For "paper" and "thin", the last layer of the encoder and the last of the processor.
        input_shape: The image shape of the paper's experiments.
    """

    body: Callable[[Tensor, float], Tensor]
    cuts: dict[str, tuple[str, str]]
    input_shape: tuple[int, int, int] = (32, 32, 3)


def apply_conv_norm(
    x: Tensor, filters: int, kernel_size: int, name: str, strides: int = 1, relu: bool = True
) -> Tensor:
    """Apply a convolution, batch norm and, if `relu` is True, a ReLU layer called `name`."""
    x = layers.Conv2D(
        filters,
        kernel_size,
        strides,
        padding="same",
        use_bias=False,
        kernel_initializer="he_uniform",
        name=f"{name}_conv",
    )(x)
    x = FusedBatchNormalization(momentum=0.9, name=f"{name}_norm")(x)
    return layers.ReLU(name=name)(x) if relu else x


def apply_dense_layers(x: Tensor, units: int) -> Tensor:
    """Apply the two hidden dense layers of AlexNet and VGG."""
    x = layers.Flatten(name="flatten")(x)
    for name in ("dense1", "dense2"):
        x = layers.Dense(units, activation="relu", name=name)(x)
        x = layers.Dropout(0.5, name=f"{name}_dropout")(x)
    return x
