import keras
import numpy as np
import pytest
from keras import ops

from renn_tf import layers
from renn_tf.testing import assert_equivariant

INPUT_SHAPE = (4, 3, 5)


def compute_cross_product(x):
    return np.cross(x[..., 0], x[..., 1])[..., None]  # commutes with rotations, but not with reflections


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x * 0, "all zero"),
        (keras.layers.Dense(4, bias_initializer=keras.initializers.Constant(0.01)), "Not equivariant"),
        (ops.relu, "Not equivariant"),
        (compute_cross_product, "Not equivariant"),
        (lambda x: x + ops.roll(x, 1, axis=0), "Not equivariant"),
        (lambda x: x[:, 0], "must be"),
    ],
)
def test_assert_equivariant_fails_for_non_equivariant_layer(layer, message):
    with pytest.raises(AssertionError, match=message):
        assert_equivariant(layer, INPUT_SHAPE)


def test_assert_equivariant_fails_for_builtin_dropout_only_in_training():
    assert_equivariant(keras.layers.Dropout(0.5), INPUT_SHAPE, training=False)
    with pytest.raises(AssertionError, match="Not equivariant"):
        assert_equivariant(keras.layers.Dropout(0.5), INPUT_SHAPE, training=True)


def test_assert_equivariant_preserves_layer_state():
    layer = layers.BatchNormalization()
    assert_equivariant(layer, INPUT_SHAPE, training=True)
    np.testing.assert_array_equal(layer.moving_square, 1)
