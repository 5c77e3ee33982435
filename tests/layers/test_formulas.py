"""Compare layer outputs with the paper's formulas in NumPy, and with the built-in Keras layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf import layers
from tests.layers.cases import make_features


def compute_norms(x):
    return np.linalg.norm(x, axis=1, keepdims=True)


def compute_reference_relu(x, c=1.0):
    return x * compute_norms(x) / np.maximum(compute_norms(x), c)


@pytest.mark.parametrize("c", [1.0, 2.0])
def test_relu_matches_formula(c):
    x = make_features()
    np.testing.assert_allclose(layers.ReLU(c=c)(x), compute_reference_relu(x, c), atol=1e-6)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize(("per_element", "axes"), [(False, (0, 1, 2, 3)), (True, (0, 1))])
def test_batch_norm_matches_formula(per_element, axes, activation):
    x, gamma = 3 * make_features(), np.array([0.5, -1, 2, 1], "float32")
    layer = layers.BatchNormalization(
        momentum=0.75,
        per_element=per_element,
        activation=activation,
        gamma_initializer=lambda *_, **__: gamma,
    )
    mean = (compute_norms(x) ** 2).mean(axes)
    for training, statistic in ((True, mean), (False, 0.75 + 0.25 * mean)):
        expected = gamma * x / np.sqrt(statistic + 1e-3)
        np.testing.assert_allclose(
            layer(x, training=training),
            compute_reference_relu(expected) if activation else expected,
            atol=1e-5,
        )


def test_fused_norm_and_relu_gradients_match_formula():
    x, weights = tf.constant(make_features()), make_features(seed=1)
    layer = layers.BatchNormalization(activation="relu")
    layer.build(x.shape)
    layer.gamma.assign([0.5, -1, 2, 1])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        normalized = layer.gamma * x * tf.math.rsqrt(tf.reduce_mean(tf.reduce_sum(x**2, 1), (0, 1, 2)) + 1e-3)
        norms = tf.norm(normalized, axis=1, keepdims=True)
        losses = [
            tf.reduce_sum(y * weights) for y in (layer(x, training=True), normalized * tf.minimum(norms, 1))
        ]
    for actual, expected in zip(*(tape.gradient(loss, [x, layer.gamma]) for loss in losses), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_frozen_batch_norm_keeps_statistics():
    layer, x = layers.BatchNormalization(trainable=False), make_features()
    np.testing.assert_array_equal(layer(x, training=True), layer(x))
    np.testing.assert_array_equal(layer.moving_square, 1)


def compute_reference_max_pool(x, size, stride, padding):
    if padding == "same":
        padding_sizes = [
            max((-(-dimension // stride) - 1) * stride + size - dimension, 0) for dimension in x.shape[2:4]
        ]
        x = np.pad(
            x, [(0, 0), (0, 0), *((total // 2, total - total // 2) for total in padding_sizes), (0, 0)]
        )
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]
    windows = windows.reshape(*windows.shape[:5], -1)
    return np.take_along_axis(windows, (windows**2).sum(1, keepdims=True).argmax(-1)[..., None], -1)[..., 0]


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 3), (3, 2), (2, 1), (1, 2)])
@pytest.mark.parametrize("ties", [False, True])
def test_max_pool_selects_first_element_of_largest_norm(size, stride, padding, ties):
    x = np.round(make_features()) if ties else make_features()
    np.testing.assert_allclose(
        layers.MaxPooling2D(size, stride, padding)(x),
        compute_reference_max_pool(x, size, stride, padding),
        atol=1e-5,
    )


def test_global_max_pool_matches_reference():
    x = make_features(shape=(5, 5, 3))
    np.testing.assert_allclose(
        layers.GlobalMaxPooling2D(keepdims=True)(x), compute_reference_max_pool(x, 5, 5, "valid"), atol=1e-5
    )


def test_dropout_drops_entire_elements_and_rescales():
    x = make_features()
    ratio = np.asarray(layers.Dropout(0.25)(x, training=True)) / x
    keep_mask = ratio[:, :1] > 0
    np.testing.assert_allclose(ratio, np.broadcast_to(keep_mask / 0.75, x.shape), rtol=1e-5)
    assert 0.65 < keep_mask.mean() < 0.85


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Conv2D", {"filters": 4, "kernel_size": 3, "strides": 2, "use_bias": False}),
        ("Conv2D", {"filters": 4, "kernel_size": 3, "groups": 2, "use_bias": False}),
        ("DepthwiseConv2D", {"kernel_size": 3, "use_bias": False}),
        ("SeparableConv2D", {"filters": 3, "kernel_size": 3, "use_bias": False}),
        ("Dense", {"units": 3, "use_bias": False}),
        ("AveragePooling2D", {"pool_size": 2}),
        ("GlobalAveragePooling2D", {}),
        ("ZeroPadding2D", {"padding": 2}),
        ("Flatten", {}),
    ],
)
def test_linear_layer_matches_builtin_on_each_component(name, arguments):
    x, layer, builtin_layer = (
        make_features(),
        getattr(layers, name)(**arguments),
        getattr(keras.layers, name)(**arguments),
    )
    output = layer(x)
    builtin_layer(x[:, 0])
    builtin_layer.set_weights(layer.get_weights())
    np.testing.assert_allclose(
        output, np.stack([builtin_layer(x[:, i]) for i in range(3)], axis=1), atol=1e-5
    )


def test_unrotate_inverts_rotate():
    x, key = make_features(), np.linalg.qr(make_features(shape=(3,)))[0]
    rotated = layers.Rotate()([x, key])
    np.testing.assert_allclose(rotated, np.einsum("bij,bj...->bi...", key, x), atol=1e-5)
    np.testing.assert_allclose(layers.Unrotate()([rotated, key]), x, atol=1e-5)


def test_norm_limit_holds_for_any_code():
    codes = np.array(
        [[3, 4, 0, 0], [1e30, -1e30, 1, 0], [np.inf, 0, 0, 0], [1e-9, 0, 0, 0], [0, 0, 0, 0]], "float32"
    )
    squares = np.square(layers.NormLimit(7.0)(codes)).sum(1)
    np.testing.assert_allclose(squares[:3], 28, rtol=1e-6)
    assert (squares[3:] < 28).all()


def test_layers_match_builtin_for_single_component():
    x = make_features(d=1)
    for layer, builtin_layer in (
        (layers.LayerNormalization(), keras.layers.LayerNormalization(center=False)),
        (layers.Conv2D(8, 3, groups=4), keras.layers.Conv2D(8, 3, groups=4, use_bias=False)),
    ):
        builtin_layer.build(x[:, 0].shape), layer.build(x.shape)
        weights = [np.random.default_rng(0).normal(size=weight.shape) for weight in builtin_layer.weights]
        builtin_layer.set_weights(weights), layer.set_weights(weights)
        np.testing.assert_allclose(layer(x)[:, 0], builtin_layer(x[:, 0]), atol=1e-4)


def test_norms_matches_numpy():
    np.testing.assert_allclose(
        layers.Norms()(make_features()), np.linalg.norm(make_features(), axis=1), rtol=1e-5
    )
