"""Built-in Keras networks to convert, and images that they can classify."""

import functools
import tempfile

import keras
import numpy as np
from keras import layers

from renn_tf import convert, data, export
from tests.export.bundles import SHAPE

CLASSES = 4
_DIRECTORY = tempfile.TemporaryDirectory(prefix="renn-on-device-")


def build_convolutional_network(classes=CLASSES, groups=2):
    """Return a network with a skip connection, and depthwise and grouped convolutions."""
    keras.utils.set_random_seed(0)
    image = keras.Input(SHAPE)
    x = layers.Rescaling(1 / 64, -2)(image)
    first = layers.Conv2D(16, 3, activation="relu", name="first")(x)
    x = layers.DepthwiseConv2D(3, padding="same", activation="relu", depthwise_initializer="he_normal")(first)
    x = layers.Add()([first, layers.Conv2D(16, 3, padding="same", groups=groups)(x)])
    x = layers.Conv2D(48, 3, activation="relu", name="last")(layers.MaxPooling2D()(x))
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(image, layers.Dense(classes, activation="softmax", kernel_initializer="he_normal")(x))


def build_transformer():
    """Return one vision transformer block, which has a rank-5 tensor, as many such models do."""
    keras.utils.set_random_seed(0)
    image = keras.Input(SHAPE)
    patches = layers.Conv2D(32, 4, strides=4)(layers.Rescaling(1 / 64, -2)(image))
    x = layers.Permute((2, 1, 4, 3))(layers.Reshape((3, 3, 4, 8))(patches))
    x = layers.Reshape((9, 32))(x)
    normalized = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 16)(normalized, normalized)
    x = x + layers.Dense(32)(layers.Dense(256, activation="gelu")(layers.LayerNormalization()(x)))
    x = layers.GlobalAveragePooling1D()(x)
    return keras.Model(image, layers.Dense(CLASSES, activation="softmax")(x))


def make_tinted_images(count, classes=CLASSES, seed=0):
    """Return images in which each class has its own color, and their labels."""
    labels = np.arange(count) % classes
    colors = np.random.default_rng(0).uniform(40, 215, (classes, 1, 1, 3))
    noise = np.random.default_rng(seed + 1).normal(0, 12, (count, *SHAPE))
    return (colors[labels] + noise).clip(0, 255).astype(np.uint8), labels


@functools.cache
def make_tinted_data():
    """Return a dataset with 60 validation images, which is enough to fit an OOD detector."""
    return data.from_arrays(*make_tinted_images(600), *make_tinted_images(64, seed=1))


@functools.cache
def get_source_network():
    return build_convolutional_network()


def mark_trained_on_tints(model):
    """Mark a conversion of random weights as trained on the tinted data, regardless of its accuracy."""
    model.update_provenance(data=make_tinted_data().origin())
    return model


@functools.cache
def get_on_device_model():
    return mark_trained_on_tints(convert(get_source_network(), method="on_device"))


@functools.cache
def export_on_device(quantize=None, with_data=False):
    directory = tempfile.mkdtemp(dir=_DIRECTORY.name)
    dataset = make_tinted_data() if with_data else None
    return export.save_bundle(get_on_device_model(), directory, quantize=quantize, data=dataset)
