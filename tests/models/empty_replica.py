"""Train on two devices, where the last batch leaves one of them with no images. Run it in a new process."""

import keras
import numpy as np
import tensorflow as tf

from renn_tf import RotatedModel, layers, zoo
from renn_tf.models.non_equivariant_layers import FusedBatchNormalization
from tests.models.test_validation import build_submodels


def build_sequential_model():
    """Return a plain Keras model, which does not have this package's `train_step`."""
    return keras.Sequential(
        [
            keras.Input((4, 4, 1)),
            FusedBatchNormalization(),
            keras.layers.Reshape((2, 8)),
            layers.Dense(4),
            layers.BatchNormalization(activation="relu"),
            layers.BatchNormalization(),
            keras.layers.Flatten(),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )


MODEL_FACTORIES = {
    "sequential": build_sequential_model,
    "rotated": lambda: RotatedModel(*build_submodels(layers.BatchNormalization(activation="relu"))),
    "autogan": lambda: zoo.build("cnn", (4, 4, 1), 2, "autogan", width=0.06, local_steps=[0, 0, 1, 0]),
}

if __name__ == "__main__":
    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical_devices)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    images = np.random.default_rng(0).uniform(0, 255, (5, 4, 4, 1)).astype("float32")
    labels = np.arange(5) % 2
    for name, build_model in MODEL_FACTORIES.items():
        with strategy.scope():
            model = build_model()
            model.compile("sgd", "sparse_categorical_crossentropy")
        history = model.fit(images, labels, batch_size=4, validation_data=(images, labels), verbose=0).history
        assert np.isfinite(list(history.values())).all(), (name, history)
        assert all(np.isfinite(weight).all() for weight in model.get_weights()), name
