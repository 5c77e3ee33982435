import runpy
import time

import keras
import numpy as np
import pytest

from renn_tf import RennError
from renn_tf.audit.attack_models import training
from renn_tf.audit.attack_models.training import create_optimizer, train_network
from renn_tf.audit.batching import predict_in_batches
from renn_tf.audit.scheduler import map_unordered


def test_create_optimizer_matches_adam_with_warmup_and_cosine_decay():
    expected = np.arange(-1, 7, dtype="float32")
    weight = keras.Variable(expected)
    optimizer = create_optimizer(peak_learning_rate=0.1, steps=20)
    learning_rates = [0.01, 0.055, *(0.05 * (1 + np.cos(np.pi * np.arange(18) / 18)))]
    momentum = velocity = 0
    for step, learning_rate in enumerate(learning_rates, start=1):
        optimizer.apply([keras.ops.sin(weight)], [weight])
        momentum = 0.9 * momentum + 0.1 * np.sin(expected)
        velocity = 0.99 * velocity + 0.01 * np.sin(expected) ** 2
        bias_correction = np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        expected = expected - learning_rate * bias_correction * momentum / (np.sqrt(velocity) + 1e-7)
    np.testing.assert_allclose(weight.numpy(), expected, atol=1e-4)


def test_train_network_raises_on_divergence():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    x = np.full((4, 2), np.nan, np.float32)
    with pytest.raises(RennError, match="diverged"):
        train_network(
            model,
            "mse",
            get_batch=lambda rows: (x, x[:, :1]),
            validate=lambda: predict_in_batches(model, x).sum(),
            row_count=4,
            steps=5,
            rng=np.random.default_rng(0),
        )


def test_attack_network_construction_is_thread_safe():
    unbuilt_class = runpy.run_path(training.__file__)["AttackNetwork"]

    class SlowToBuild(unbuilt_class):
        def __setattr__(self, name, value):
            time.sleep(0.005)  # lets the other thread catch up
            super().__setattr__(name, value)

    def build(units):
        inputs = keras.Input((3,))
        return SlowToBuild(inputs, keras.layers.Dense(units)(inputs)).output_shape

    assert set(map_unordered(build, [1, 2], thread_count=2)) == {(None, 1), (None, 2)}
