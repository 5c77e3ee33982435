"""A small network with each layer type that `masked` must schedule, and its bundle."""

import functools
import tempfile

import keras
import numpy as np
from keras import layers

from renn_tf import convert, export

IMAGE_SHAPE = (12, 12, 3)
_BUNDLE_DIRECTORY = tempfile.TemporaryDirectory(prefix="renn-masked-")


@keras.saving.register_keras_serializable(package="tests")
class CustomDense(layers.Dense):
    """A subclass that overrides `call`, and so must stay on the device."""

    def call(self, inputs):
        return keras.ops.sin(super().call(inputs))


def convert_layers(*middle, shape=(9, 10, 4)):
    """Return a masked model whose processor is `middle`, and whose scores are its raw output."""
    network = keras.Sequential(
        [keras.Input(shape), layers.Identity(name="a"), *middle, layers.Flatten(name="b")]
    )
    return convert(network, "a", "b", method="masked")


def make_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *IMAGE_SHAPE)).astype(np.float32)


@functools.cache
def get_source_model():
    keras.utils.set_random_seed(0)
    initializers = {"bias_initializer": "random_normal", "kernel_initializer": "he_normal"}
    image = keras.Input(IMAGE_SHAPE)
    stem = layers.Conv2D(8, 3, padding="same", activation="relu", name="stem")(
        layers.Rescaling(1 / 127.5, -1)(image)
    )
    x = layers.Conv2D(16, 3, 2, name="main", **initializers)(layers.ZeroPadding2D(1)(stem))
    x = layers.DepthwiseConv2D(3, padding="same", name="depthwise")(
        layers.ReLU()(layers.LayerNormalization()(x))
    )
    gate = layers.Conv2D(4, 1, activation="relu", name="squeeze")(
        layers.GlobalAveragePooling2D(keepdims=True)(x)
    )
    x = x * layers.Conv2D(16, 1, activation="sigmoid", name="excite")(gate)
    x = layers.Conv2D(16, 3, padding="same", name="second", **initializers)(x)
    x = layers.Add()([x, layers.Conv2D(16, 1, 2, name="skip", **initializers)(stem)])
    x = layers.Dense(4, "softmax", name="logits", **initializers)(
        layers.Flatten()(CustomDense(4, name="custom")(x))
    )
    return keras.Model(image, x, name="mixed")


@functools.cache
def get_masked_model():
    return convert(get_source_model(), "stem", "logits", method="masked")


@functools.cache
def get_export_report():
    return export.save_bundle(get_masked_model(), f"{_BUNDLE_DIRECTORY.name}/bundle")
