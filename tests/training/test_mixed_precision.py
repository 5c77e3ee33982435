from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf import data, scoring, training, zoo
from renn_tf.models.precision import as_float32
from renn_tf.training import mixed_precision
from tests.training.toy_problem import RECIPE, build_toy_model, make_toy_data


def run_convolution():
    random = np.random.default_rng(0)
    images, kernel = (np.float32(random.normal(size=shape)) for shape in ((2, 8, 8, 16), (3, 3, 16, 16)))
    return tf.function(lambda x, k: tf.nn.conv2d(x, k, 1, "SAME") * 2 + 1)(images, kernel).numpy()


def test_train_in_bfloat16_saves_rounded_float32_and_restores_options(tmp_path):
    before = run_convolution()
    training.train(build_toy_model, make_toy_data(), replace(RECIPE, epochs=6, bfloat16=True), tmp_path)
    np.testing.assert_array_equal(run_convolution(), before)

    saved = zoo.load(tmp_path / "model.keras")
    assert scoring.evaluate(saved.predict_on_batch, make_toy_data().test)["accuracy"] == 1
    for weight in saved.trainable_weights:
        low_bits = weight.numpy().view(np.uint32) & 0xFFFF
        assert weight.dtype == "float32" and low_bits.any() == (weight.name != "kernel")


@pytest.mark.parametrize("has_instructions", [False, True])
def test_graph_rewrite_requires_bfloat16_instructions(has_instructions, monkeypatch):
    monkeypatch.setitem(mixed_precision.CPU_FEATURES, "AVX512BF16", has_instructions)
    with mixed_precision.enable_graph_rewrite():
        options = tf.config.optimizer.get_experimental_options()
    assert options.get("auto_mixed_precision_onednn_bfloat16", False) == has_instructions


@pytest.mark.parametrize(("has_gpu", "expected_dtype"), [(False, "float32"), (True, "bfloat16")])
def test_train_on_gpu_computes_in_bfloat16_and_saves_float32(has_gpu, expected_dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(mixed_precision, "_is_jax_on_gpu", lambda: has_gpu)
    callback = keras.callbacks.Callback()

    def build():
        return zoo.build("lenet", (8, 8, 1), 2, method="plain", width=0.05)

    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 1), np.uint8)
    dataset = data.from_arrays(images, np.arange(60) % 2)
    training.train(build, dataset, replace(RECIPE, epochs=1, bfloat16=True), tmp_path, callbacks=[callback])
    assert callback.model.extractor.layers[-1].compute_dtype == expected_dtype
    assert keras.config.dtype_policy().name == "float32"
    saved = zoo.load(tmp_path / "model.keras")
    assert as_float32(saved) is saved
