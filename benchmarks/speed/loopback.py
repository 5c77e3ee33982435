"""Compare end-to-end private prediction on loopback with homomorphic encryption of an equal network."""

import functools
import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack
from importlib import metadata

import keras
import numpy as np

from benchmarks.speed.fixtures import CORES, Fixtures, Row, export_bundle, start_server
from benchmarks.speed.timing import WARM_UP_CALLS, Schedule, time_interleaved
from renn_tf import convert, costs, data
from renn_tf._utils.types import Tensor
from renn_tf.client import Client
from renn_tf.training.recipe import Recipe, make_loss, make_optimizer

STRIDE = 3
_BURST_SIZE = 50  # sequential requests per sample; a TenSEAL sample is one prediction
RECIPE = Recipe(epochs=5, batch_size=64, learning_rate=0.005, label_smoothing=0.1)


@keras.saving.register_keras_serializable(package="benchmarks")
def square(x: Tensor) -> Tensor:
    """The activation that CKKS can compute."""
    return x * x


def build_small_cnn(activation: str | Callable[[Tensor], Tensor]) -> keras.Model:
    """Return the standard network of CKKS examples, for 28 x 28 grayscale images and ten classes."""
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255, name="rescale"),
            keras.layers.Conv2D(4, 7, STRIDE, activation=activation, name="conv"),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation=activation),
            keras.layers.Dense(10, name="logits"),
            keras.layers.Softmax(),
        ]
    )


def train_model(model: keras.Model, split: data.Split) -> keras.Model:
    """Train `model` with `RECIPE`, and return it."""
    images, labels, _ = split.arrays()
    steps = RECIPE.epochs * math.ceil(len(images) / RECIPE.batch_size)
    model.compile(make_optimizer(RECIPE, steps), make_loss(RECIPE, multi_label=False)[0])
    targets = keras.utils.to_categorical(labels)
    model.fit(images.astype("float32"), targets, RECIPE.batch_size, RECIPE.epochs, verbose=0)
    return model


def measure(fixtures: Fixtures) -> Row:
    """Train both networks on the sample data, then time them on its test images, one at a time."""
    from benchmarks.speed.ckks import EncryptedNetwork

    sample = data.load("sample")
    images, labels, _ = sample.test.arrays()
    squared = train_model(build_small_cnn(square), sample.train)
    plaintext_scores = squared.predict_on_batch(images.astype("float32"))
    encrypted = EncryptedNetwork(squared.get_weights(), STRIDE, CORES)
    networks = {
        "renn": train_model(convert(build_small_cnn("relu"), "conv", "logits"), sample.train),
        # TenSEAL's own network and weights, with every linear layer on the servers.
        "masked": convert(squared, "rescale", "logits", method="masked"),
    }

    # The first images of the test split may share a class, so the encrypted ones are sampled randomly.
    encrypted_indices = np.random.default_rng(0).permutation(len(images))[: fixtures.config.encrypted_images]
    logits: list[np.ndarray] = []
    requests = itertools.cycle(images[:, None])
    calls: dict[str, Callable[[], object]] = {
        "tenseal": lambda: logits.append(encrypted.predict(images[encrypted_indices[len(logits)]]))
    }

    def send_burst(predict: Callable[[np.ndarray], object]) -> None:
        for _ in range(_BURST_SIZE):
            predict(next(requests))

    method_metrics = {}
    with ExitStack() as stack:
        for name, model in networks.items():
            bundle = export_bundle(model, fixtures.directory / f"small_cnn_{name}")
            urls = [stack.enter_context(start_server(bundle))[0] for _ in range(model.servers)]
            predict = stack.enter_context(Client(bundle, urls)).predict
            calls[name] = functools.partial(send_burst, predict)
            model_costs = costs.measure(model)
            method_metrics[name] = {
                "correct": int(np.sum(predict(images).argmax(axis=1) == labels)),
                "images": len(images),
                "rounds": model.rounds,
                "request_bytes": model_costs.request_bytes,
                "reply_bytes": model_costs.reply_bytes,
                "setup_bytes": 0,
            }
        samples = time_interleaved(calls, Schedule(len(encrypted_indices) - WARM_UP_CALLS, sample_seconds=0))

    encrypted_labels = np.argmax(logits, axis=1)
    measurements = {
        name: {"seconds": [seconds / _BURST_SIZE for seconds in samples[name]], **metrics}
        for name, metrics in method_metrics.items()
    }
    tenseal_metrics = {
        "seconds": samples["tenseal"],
        "rounds": 1,
        "correct": int(np.sum(encrypted_labels == labels[encrypted_indices])),
        "images": len(encrypted_indices),
        **encrypted.get_message_sizes(),
    }
    return {
        "d": networks["renn"].d,
        "training": {"images": len(sample.train), "epochs": RECIPE.epochs},
        "unencrypted": {
            "correct": int(np.sum(plaintext_scores.argmax(axis=1) == labels)),
            "images": len(images),
            "same_answers": int(
                np.sum(encrypted_labels == plaintext_scores[encrypted_indices].argmax(axis=1))
            ),
        },
        "versions": {"tenseal": metadata.version("tenseal")},
        "figures": {**measurements, "tenseal": tenseal_metrics},
    }
