import tracemalloc

import keras
import numpy as np
from keras import layers

from renn_tf import data, scoring
from renn_tf.zoo import transfer
from renn_tf.zoo.heads import fit_output_layer
from tests.training.toy_problem import make_toy_data


def test_transfer_head_predicts_every_class(monkeypatch, eager):
    monkeypatch.setattr(transfer, "HEAD_SAMPLE_SIZE", 32)
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 256, (50, 4, 4, 3))
    labels = np.tile(np.arange(50), 10)
    images = (patterns[labels] + rng.normal(0, 5, (500, 4, 4, 3))).clip(0, 255).astype(np.uint8)
    source = keras.Sequential([keras.Input((4, 4, 3)), layers.Conv2D(48, 4)])
    model = transfer.Transfer(source, data.from_arrays(images, labels), "on_device").build()
    assert scoring.accuracy(model(images), labels) == 1


def test_fit_output_layer_avoids_images_by_classes_array():
    rng = np.random.default_rng(0)
    labels = np.tile(np.arange(1, 4000), 3)  # class 0 has no image
    features = (rng.normal(size=(4000, 32))[labels] + rng.normal(0, 0.2, (len(labels), 32))).astype("float32")
    layer = layers.Dense(4000, "softmax")
    layer.build((None, 32))
    tracemalloc.start()
    fit_output_layer(layer, features, labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(labels) * 4000 * 4 / 4
    scores = np.asarray(layer(features[:500]))
    assert scoring.accuracy(scores, labels[:500]) == 1 and 0.5 < scores.max(axis=1).mean() < 0.95


def test_transfer_trains_only_head_of_transformer(eager):
    image = keras.Input((6, 6, 1))
    tokens = layers.Reshape((4, 8))(layers.Conv2D(8, 3, 3)(layers.Rescaling(1 / 255)(image)))
    source = keras.Model(image, tokens + layers.MultiHeadAttention(1, 8)(tokens, tokens))
    model = transfer.Transfer(source, make_toy_data(), "on_device").build()
    assert [tuple(weight.shape) for weight in model.trainable_weights] == [(8, 2), (2,)]
