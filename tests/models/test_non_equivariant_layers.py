import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf.models.non_equivariant_layers import FusedBatchNormalization


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (1, 1, 1, 6), (5, 6)])
def test_fused_batch_norm_matches_builtin_outputs_gradients_and_statistics(affine, shape):
    x, weights = tf.constant(2 * np.random.default_rng(0).standard_normal((2, *shape)) + 1, "float32")
    results = []
    for layer_class in (FusedBatchNormalization, keras.layers.BatchNormalization):
        layer = layer_class(
            momentum=0.5, center=affine, scale=affine, gamma_initializer=keras.initializers.Constant(2)
        )
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        gradients = tape.gradient(y, [x, *layer.trainable_weights], output_gradients=weights)
        results.append([y, *gradients, *layer.get_weights(), layer(x)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
