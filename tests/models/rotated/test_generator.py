import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf.models.rotated.generator import (
    LATENT_SIZE,
    build_generator,
    build_vae_encoder,
    generate_and_learn,
)
from renn_tf.training.muon import Muon

FEATURE_SHAPE = (8, 8, 4)


@pytest.mark.parametrize("optimizer_class", [keras.optimizers.Adam, Muon])
def test_counterparts_keep_unit_power_for_noisy_features(optimizer_class):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    patterns = rng.normal(size=(2, *FEATURE_SHAPE))
    generator, encoder = build_generator(FEATURE_SHAPE), build_vae_encoder(FEATURE_SHAPE)
    seed_generator = keras.random.SeedGenerator(0)
    weights = generator.trainable_weights + encoder.trainable_weights
    optimizer = optimizer_class(0.01)
    optimizer.build(weights)

    @tf.function
    def train_step(features):
        with tf.GradientTape() as tape:
            _, loss = generate_and_learn(generator, encoder, features, 3, seed_generator)
        optimizer.apply(tape.gradient(loss, weights), weights)

    for _ in range(600):
        learnable = np.tensordot(rng.normal(size=(8, 2)), patterns, axes=1)
        train_step(np.float32(0.2 * learnable + 0.96 * rng.normal(size=(8, *FEATURE_SHAPE))))
    counterparts = generator(np.float32(rng.normal(size=(200, LATENT_SIZE))))
    assert np.std(counterparts) == pytest.approx(1, abs=0.15)
