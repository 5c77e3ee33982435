import numpy as np
import pytest
import tensorflow as tf

from renn_tf import layers


@pytest.mark.parametrize("per_element", [False, True])
@pytest.mark.parametrize("gamma", [None, (1.5, -0.7, 0.0, 0.3)])
@pytest.mark.parametrize("shape", [(5, 3, 2, 3, 4), (2, 2, 4)])
def test_fused_pass_matches_autodiff_of_separate_layers(per_element, gamma, shape):
    values, upstream = np.random.default_rng(0).standard_normal((2, *shape), "float32")
    values[0, ..., 0] = 0  # the norm has no derivative here
    x, results = tf.constant(values), []
    for activation, apply_activation in (("relu", tf.identity), (None, layers.ReLU())):
        norm = layers.BatchNormalization(
            momentum=0.5, scale=bool(gamma), per_element=per_element, activation=activation
        )
        norm.build(shape)
        if gamma:
            norm.gamma.assign(gamma)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = apply_activation(norm(x, training=True))
        gradients = tape.gradient(y, [x, *norm.trainable_weights], tf.constant(upstream))
        results.append([y, *gradients, *norm.get_weights()])
    for actual, expected in zip(*results, strict=True):
        assert np.isfinite(actual).all() and np.any(actual)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
