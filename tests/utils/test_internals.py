"""The private Keras and TensorFlow APIs that the package uses still behave as it requires."""

import platform
import subprocess
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf._utils import internals
from renn_tf.models.non_equivariant_layers import FusedBatchNormalization
from tests.models.factories import build_small_model, make_random_images


def test_enable_array_inputs_accepts_array_with_tensor():
    inputs = [keras.Input((2,)), keras.Input((2,))]
    model, mixed = keras.Model(inputs, inputs[0] + inputs[1]), [tf.ones((1, 2)), np.ones((1, 2), "float32")]
    internals.enable_array_inputs(model)
    assert model(mixed).numpy().tolist() == [[2, 2]]


def test_list_sublayers_finds_nested_layer():
    outer = keras.Layer()
    outer.hidden = [keras.layers.Dense(1)]
    assert internals.list_sublayers(outer) == [outer, outer.hidden[0]]


def test_is_op_distinguishes_op_from_layer():
    x = keras.Input((2,))
    operation = keras.Model(x, x + x).operations[-1]
    assert internals.is_op(operation, "Add") and not internals.is_op(keras.layers.Add(), "Add")


def test_is_converter_error_matches_only_converter_errors():
    function = tf.function(tf.linalg.det).get_concrete_function(tf.TensorSpec((2, 2)))
    with pytest.raises(Exception, match="MatrixDeterminant") as error:
        tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
    assert internals.is_converter_error(error.value) and not internals.is_converter_error(ValueError())


requires_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="oneDNN's kernels are used only on x86"
)


@requires_x86
@pytest.mark.parametrize(
    ("build_layer", "expected_op_types"),
    [
        (lambda: FusedBatchNormalization(momentum=0.0), {"FusedBatchNormV3", "FusedBatchNormGradV3"}),
        (lambda: keras.layers.AveragePooling2D(2, padding="same"), {"AvgPool", "AvgPoolGrad"}),
        (lambda: keras.layers.AveragePooling2D(1, 2), {"AvgPool", "AvgPoolGrad"}),
        (lambda: keras.layers.Conv2D(4, 3, padding="same"), set(internals._CONVOLUTIONS)),
        (lambda: keras.layers.Conv2D(4, 3, 2), {"Conv2D", "Conv2DBackpropInput"}),
        (lambda: keras.layers.Conv2DTranspose(4, 2, 2), {"Conv2D", "Conv2DBackpropInput"}),
        (lambda: keras.layers.Conv2D(4, 1, 2), set()),
        (lambda: keras.layers.Conv2D(4, 3, groups=2), set()),
        (lambda: keras.layers.Conv2D(4, 3, dtype="float64"), set()),
    ],
)
def test_onednn_layer_matches_builtin_outputs_gradients_and_statistics(
    build_layer, expected_op_types, monkeypatch
):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    model = keras.Sequential([keras.Input((7, 5, 4)), build_layer()])
    model.compile()
    x = tf.constant(np.random.default_rng(0).normal(size=(3, 7, 5, 4)), "float32")

    def run_step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(model(x, training=True))
        statistics = map(tf.identity, model.non_trainable_variables)
        gradients = map(tf.identity, tape.gradient(y, [x, *model.trainable_variables]))
        return y, *gradients, *statistics

    onednn_step = tf.function(internals.enable_onednn_kernels(model)(run_step)).get_concrete_function()
    op_types = {
        op.type for op in onednn_step.graph.get_operations() if any(out.consumers() for out in op.outputs)
    }
    assert {
        op_type.removeprefix("_MklNative") for op_type in op_types if "Mkl" in op_type
    } == expected_op_types
    # On many CPUs TensorFlow runs even an eager step on oneDNN, so the reference is XLA's.
    for actual, expected in zip(onednn_step(), tf.function(run_step, jit_compile=True)(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@requires_x86
def test_onednn_supports_nested_blocks_and_graph_gradients(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2D(1, 3, kernel_initializer="ones")])
    model.compile()

    @tf.function
    @internals.enable_onednn_kernels(model)
    def compute_gradient(x):
        with internals.enable_onednn_kernels(model):
            pass
        return tf.identity(tf.gradients(model(x), x)[0])

    x = tf.ones((1, 4, 4, 1))
    np.testing.assert_allclose(compute_gradient(x)[0, ..., 0], np.outer([1, 2, 2, 1], [1, 2, 2, 1]))
    assert "_MklNativeConv2D" in {
        op.type for op in compute_gradient.get_concrete_function(x).graph.get_operations()
    }


def test_onednn_is_disabled_with_multiple_replicas(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(tf.distribute, "get_strategy", lambda: SimpleNamespace(num_replicas_in_sync=2))
    assert not tf.function(internals._can_use_onednn, autograph=False)()


@requires_x86
def test_onednn_matches_builtin_gradients_and_applies_only_to_train_step(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    model, images = build_small_model("plain"), tf.constant(make_random_images(4))
    model.compile("sgd", "sparse_categorical_crossentropy")

    def compute_gradients():
        with tf.GradientTape() as tape:
            loss = model(images, training=True)[:, 0]
        return tape.gradient(loss, model.trainable_variables)

    def compute_onednn_gradients():
        with internals.enable_onednn_kernels(model):
            return compute_gradients()

    def uses_onednn(function):
        return "_MklNativeConv2D" in str(tf.function(function).get_concrete_function().graph.as_graph_def())

    for actual, expected in zip(tf.function(compute_onednn_gradients)(), compute_gradients(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert uses_onednn(lambda: model.train_step((images, tf.range(4)))) and not uses_onednn(compute_gradients)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert not uses_onednn(compute_onednn_gradients)


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["renn_tf; import tensorflow, keras", "renn_tf.conversion.rules, keras"])
def test_registration_hook_registers_classes_and_removes_itself(imports):
    script = (
        f"import {imports}, sys; assert keras.saving.get_registered_object('renn_tf>RotatedModel');"
        "assert 'renn_tf' not in str(sys.meta_path).replace('__editable___renn_tf', '')"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_get_output_operation_returns_op_after_last_layer():
    x = keras.Input((2,))
    model = keras.Model(x, keras.layers.Dense(2)(x) + x)
    assert internals.is_op(internals.get_output_operation(model), "Add")
