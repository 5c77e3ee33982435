import os
import subprocess
import sys

import keras
import numpy as np
import pytest

from renn_tf import RennError, convert, export, zoo
from renn_tf.export.compression import compress, measure_sparsity
from renn_tf.export.compression.layers import list_device_layers
from renn_tf.export.compression.quantization_aware import simulate_int8
from tests.conversion.test_equivalence import CompositeLayer, ShiftLayer
from tests.export.bundles import (
    build_untrained_model,
    export_trained_int8,
    get_trained_model,
    load_sample,
    make_noise_data,
)
from tests.training.toy_problem import build_toy_model, make_toy_arrays, make_toy_data


@pytest.mark.slow
def test_compress_returns_sparse_model_that_exports_and_classifies(tmp_path):
    before = [weight.copy() for weight in get_trained_model().extractor.get_weights()]
    batches = load_sample().train.sample(3200).dataset(32, shuffle=True)
    compress(get_trained_model(), batches, sparsity=0.5, quantize_aware=True, learning_rate=2e-3).save(
        tmp_path / "model.keras"
    )
    model = zoo.load(tmp_path / "model.keras")

    for layer in list_device_layers(model):
        assert (layer.kernel.numpy() == 0).mean() == pytest.approx(0.5, abs=0.01), layer.name
    assert measure_sparsity(model) == pytest.approx(0.5, abs=0.001)
    assert all((weight.numpy() == 0).mean() < 0.01 for weight in model.processor.weights if weight.ndim > 1)
    assert model.metadata["compression"] == {"sparsity": 0.5, "quantize_aware": True}
    for old, new in zip(before, get_trained_model().extractor.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)

    report, dense = (
        export.save_bundle(
            model, tmp_path / "bundle", quantize="int8", data=load_sample(), trust_server=True
        ),
        export_trained_int8(),
    )
    assert report.accuracy.bundle > dense.accuracy.bundle - 0.04
    assert report.zipped_bytes < 0.93 * dense.zipped_bytes


@pytest.mark.parametrize(
    ("layer", "channel_axes"),
    [
        (keras.layers.Conv2D(5, 3), (3,)),
        (keras.layers.Conv2DTranspose(5, 3), (2,)),
        (keras.layers.DepthwiseConv2D(3, depth_multiplier=2), (2, 3)),
        (keras.layers.Dense(5), ()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_simulate_int8_matches_export_rounding_and_passes_gradients(layer, channel_axes):
    import tensorflow as tf

    inputs = np.random.default_rng(0).uniform(0, 255, (2, 6, 6, 3)).astype(np.float32)
    inputs.flat[:2] = 0, 255  # so the step is 1
    model = keras.Sequential([keras.Input(inputs.shape[1:]), layer])
    # Each channel peaks at its own power of two, and every other weight lies a third of a step off the grid.
    shape = [size if axis in channel_axes else 1 for axis, size in enumerate(layer.kernel.shape)]
    steps = 2.0 ** -np.arange(np.prod(shape)).reshape(shape) / 127
    levels = np.random.default_rng(1).integers(-100, 100, layer.kernel.shape) + 1 / 3
    levels[tuple(slice(None) if axis in channel_axes else 0 for axis in range(levels.ndim))] = 127
    layer.kernel.assign(levels.round() * steps)
    expected = model(inputs.round())
    layer.kernel.assign(levels * steps)
    exact = model(inputs)

    with simulate_int8([layer], lambda: model(inputs)), tf.GradientTape() as tape:
        rounded = model(inputs)
    np.testing.assert_allclose(rounded, expected, atol=1e-3)
    assert np.abs(rounded - exact).max() > 0.1
    assert np.mean(tape.gradient(rounded, layer.kernel).numpy() != 0) > 0.6
    np.testing.assert_array_equal(model(inputs), exact)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 50}, "between 0 and 1"),
        ({}, "requires `sparsity`"),
        ({"sparsity": 0.5, "epochs": 0}, "`epochs` must be at least 1"),
        ({"sparsity": 0.5, "learning_rate": 0}, "above 0"),
    ],
)
def test_compress_rejects_invalid_options(options, message):
    with pytest.raises(RennError, match=message):
        compress(build_untrained_model(), make_noise_data().train.dataset(8), **options)


def test_compress_rejects_infinite_dataset():
    with pytest.raises(RennError, match="known length"):
        compress(build_untrained_model(), make_noise_data().train.dataset(8).repeat(), sparsity=0.5)


@pytest.mark.slow
def test_import_tfmot_leaves_tf_keras_and_environment_unchanged():
    script = """
import os, sys
from renn_tf.export.compression.tfmot import import_tfmot
assert "tensorflow_model_optimization" not in sys.modules
assert import_tfmot().sparsity.keras.PolynomialDecay
import keras, tensorflow as tf
assert tf.keras.Model is keras.Model and tf.keras.layers.Dense is keras.layers.Dense
assert tf.keras.optimizers.Adam is keras.optimizers.Adam
assert "TF_USE_LEGACY_KERAS" not in os.environ
"""
    environment = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_compress_prunes_all_kernel_types(eager):
    layers = keras.layers
    image = keras.Input((6, 6, 1))
    x = layers.SeparableConv2D(4, 3, depth_multiplier=2, trainable=False)(image)
    x = layers.Conv1D(4, 3)(
        layers.Reshape((16, 4))(layers.Pipeline([layers.Conv2D(4, 1)])(ShiftLayer(1.0)(x)))
    )
    x = layers.Flatten(name="a")(layers.MultiHeadAttention(2, 2)(x, x))
    source = keras.Model(image, layers.Dense(2, activation="softmax")(layers.Dense(4, name="b")(x)))
    model = compress(convert(source, "a", "b", method="plain"), make_toy_data().train.dataset(30), 0.5, True)
    kernels = [
        weight.numpy()
        for part in (model.extractor, model.head)
        for weight in part.weights
        if "kernel" in weight.name
    ]
    assert [np.mean(kernel == 0) for kernel in kernels] == [0.5] * 9 and measure_sparsity(model) == 0.5


def test_compress_rejects_layer_without_kwargs(eager):
    with pytest.raises(RennError, match=r"Give its __init__ \*\*kwargs"):
        compress(build_toy_model(preprocess=CompositeLayer(1)), make_toy_data().train.dataset(30), 0.5)


@pytest.mark.parametrize("output_kind", ["logits", "values"])
def test_compress_matches_loss_and_labels_to_model(output_kind, eager):
    import tensorflow as tf

    images, bright = make_toy_arrays(24)
    model = build_toy_model(activation="linear", output_kind=output_kind, class_names=["dark", "bright"])
    scores, losses = model(images).numpy(), []
    if output_kind == "logits":
        batches = tf.data.Dataset.from_tensors((images, 1 - bright))
        batches.class_names = ["bright", "dark"]
        expected = np.mean(keras.losses.sparse_categorical_crossentropy(bright, scores, from_logits=True))
    else:
        batches, expected = tf.data.Dataset.from_tensors((images, scores + 2)), 4
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: losses.append(logs["loss"]))
    assert compress(model, batches, 0.1, callbacks=[record]).output_kind == output_kind
    assert losses == [pytest.approx(expected, rel=1e-4)]
