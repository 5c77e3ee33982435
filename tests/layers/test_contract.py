"""The contract that every equivariant layer must satisfy."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf import RennError, layers
from renn_tf.testing import assert_equivariant
from tests.layers.cases import CASES, FEATURE_MAP_SHAPE, build_all_layers_model, make_features


@pytest.mark.parametrize("name", CASES)
def test_layer_is_equivariant_at_any_d_in_both_modes(name):
    layer = CASES[name]()
    for d in (2, 3, 5, 8, 16):
        for training in (True, False):
            assert_equivariant(layer, (4, d, *FEATURE_MAP_SHAPE), training=training)


@pytest.mark.parametrize("name", CASES)
def test_config_round_trip_and_symbolic_shape(name):
    layer, x = CASES[name](), make_features()
    output = layer(x)
    copy = type(layer).from_config(layer.get_config())
    assert copy(keras.Input(x.shape[1:])).shape[1:] == output.shape[1:]
    copy.set_weights(layer.get_weights())
    np.testing.assert_array_equal(copy(x), output)


def test_merges_and_skip_connections_are_equivariant():
    assert_equivariant(build_all_layers_model(d=5), training=True)


def compute_output_and_gradients(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        output = model(x, training=True)
        loss = tf.reduce_sum(tf.sin(output))
    return output, tape.gradient(loss, [x, *model.trainable_variables])


@pytest.mark.slow
def test_xla_matches_eager_outputs_and_gradients():
    model, x = build_all_layers_model(), tf.constant(make_features())
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):  # XLA samples other masks; the next test covers dropout
            layer.rate = 0.0
    compiled = tf.function(compute_output_and_gradients, jit_compile=True)(model, x)
    for actual, expected in zip(
        *map(keras.tree.flatten, (compiled, compute_output_and_gradients(model, x))), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.slow
def test_dropout_shares_mask_across_components_under_xla():
    x = tf.constant(make_features())
    dropout = layers.Dropout(0.5)
    dropped = tf.function(lambda x: dropout(x, training=True), jit_compile=True)(x).numpy() == 0
    assert 0.4 < dropped.mean() < 0.6 and (dropped == dropped[:, :1]).all()


def test_gradients_are_finite_at_zero_input():
    _, gradients = compute_output_and_gradients(
        build_all_layers_model(), tf.zeros((2, 3, *FEATURE_MAP_SHAPE))
    )
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_layers_support_mixed_precision(policy, precision):
    precision(policy)
    model = build_all_layers_model()
    output, gradients = compute_output_and_gradients(model, tf.constant(make_features()))
    assert output.dtype.name == policy.removeprefix("mixed_")
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert_equivariant(
        keras.Sequential([CASES["conv"](), CASES["norm_and_relu"](), CASES["relu"]()]), make_features()
    )
    large = layers.BatchNormalization(activation="relu")(
        make_features() * 3000, training=True
    )  # squares overflow
    assert 0.1 < np.abs(keras.ops.cast(large, "float32")).mean() < 1


@pytest.mark.slow
def test_saved_layers_load_in_new_process(tmp_path):
    model, x = build_all_layers_model(), make_features()
    model(x, training=True)
    model.save(tmp_path / "layers.keras")
    np.savez(tmp_path / "io.npz", x=x, y=model(x))
    script = (
        "import renn_tf, keras, numpy as np; io = np.load('io.npz');"
        "np.testing.assert_allclose(keras.models.load_model('layers.keras')(io['x']), io['y'], atol=1e-5)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("build_layer", "option"),
    [
        (lambda: layers.Conv2D(2, 3, use_bias=True), "use_bias"),
        (lambda: layers.Dense(2, use_bias=True), "use_bias"),
        (lambda: layers.DepthwiseConv2D(3, activation="relu"), "activation"),
        (lambda: layers.MaxPooling2D(data_format="channels_first"), "data_format"),
        (lambda: layers.BatchNormalization(center=True), "center"),
        (lambda: layers.BatchNormalization(axis=1), "axis"),
        (lambda: layers.BatchNormalization(activation="tanh"), "activation"),
        (lambda: layers.LayerNormalization(center=True), "center"),
        (lambda: layers.LayerNormalization(axis=1)(make_features()), "axis"),
        (lambda: layers.Rescaling(2.0, 1.0), "offset"),
        (lambda: layers.ReLU(max_value=6), "max_value"),
        (lambda: layers.ReLU(max_value=0), "max_value"),
        (lambda: layers.LayerNormalization(rms_scaling=True), "rms_scaling"),
        (
            lambda: layers.Dropout(0.5, noise_shape=(3, 1, 1, 1))(make_features(), training=True),
            "noise_shape",
        ),
        (lambda: layers.Dropout(0.5, noise_shape=(None, 3, 1)), "noise_shape"),
        (lambda: layers.Concatenate(axis=1), "axis"),
        (lambda: layers.Concatenate(axis=-4)([make_features(), make_features()]), "axis"),
    ],
)
def test_layer_rejects_non_equivariant_option(build_layer, option):
    with pytest.raises(RennError, match=f"cannot take this `{option}`.*Received: {option}="):
        build_layer()


def test_layer_rejects_input_without_component_axis():
    with pytest.raises(RennError, match=r"takes \(batch, d, \.\.\.\)"):
        layers.Conv2D(2, 3)(np.zeros((1, 8, 8, 3), "float32"))
