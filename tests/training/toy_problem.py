"""A dataset and a model that are small enough to train in about a second."""

import json

import keras
import numpy as np

from renn_tf import convert, data
from renn_tf.training import Recipe

RECIPE = Recipe(epochs=3, batch_size=12, learning_rate=0.02, label_smoothing=0.1, shift=0.2, flip=True)


def make_toy_arrays(count=80):
    """Noisy 6 x 6 images, dark in class 0 and bright in class 1."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(0).integers(0, 100, (count, 6, 6, 1))
    return (noise + 150 * labels[:, None, None, None]).astype(np.uint8), labels


def make_toy_data():
    return data.from_arrays(*make_toy_arrays(), class_names=["dark", "bright"])


def build_toy_model(method="plain", outputs=2, activation="softmax", **options):
    layers = keras.layers
    source = keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.Rescaling(1 / 127.5, -1),
            layers.Conv2D(4, 3, activation="relu", name="first"),
            layers.Conv2D(4, 3, activation="relu", name="second"),
            layers.Flatten(),
            layers.Dense(outputs, activation=activation),
        ]
    )
    return convert(source, "first", "second", method=method, multi_label=activation == "sigmoid", **options)


def read_history(run_directory):
    return json.loads((run_directory / "history.json").read_text())


def read_checkpoint_values(run_directory):
    with np.load(run_directory / "checkpoint.npz") as archive:
        return [archive[key] for key in archive.files if key != "record"]


def compute_max_difference(first, second):
    return max(np.abs(a.astype(float) - b).max() for a, b in zip(first, second, strict=True))
