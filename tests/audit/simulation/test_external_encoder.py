import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from typer.testing import CliRunner

from renn_tf import RennError, audit
from renn_tf.audit.simulation.target_loading import load_target
from renn_tf.cli.main import app
from tests.audit.documents import LEGACY_AUDIT

KERNEL = np.random.default_rng(0).standard_normal((3, 3, 1, 8), np.float32)


def convolve(images):
    return tf.nn.relu(tf.nn.conv2d(images, KERNEL, 2, "SAME"))


def write_litert_file(path, function, *shapes, calibration_images=None):
    traced = tf.function(function, autograph=False)
    concrete = traced.get_concrete_function(*map(tf.TensorSpec, shapes))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], traced)
    if calibration_images is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([example[None]] for example in calibration_images)
        converter.inference_input_type, converter.inference_output_type = tf.uint8, tf.int8
    path.write_bytes(converter.convert())
    return path


@pytest.fixture(scope="module")
def images(clothes):
    return clothes.test.arrays(5)[0]


def encode_images(target, images):
    return target.encode(images, target.sample_entropy(len(images), np.random.default_rng(0)))[0][:, 0]


def compute_expected_features(images):
    return convolve(images / np.float32(255)).numpy().reshape(len(images), -1)


@pytest.mark.slow
def test_audit_command_attacks_standalone_litert_encoder(tmp_path):
    file = write_litert_file(tmp_path / "encoder.tflite", convolve, (1, 28, 28, 1))
    arguments = ["audit", str(file), "--data", "sample", "--out", str(tmp_path), "--effort", "tiny"]
    result = CliRunner().invoke(app, [*arguments, "--pixel-range", "0", "1"], catch_exceptions=False)
    document = json.loads((tmp_path / "audit.json").read_text())
    assert result.exit_code == 0 and "pixels from 0 to 1" in result.stdout
    assert document["verdict"]["picture"]["level"] == document["verdict"]["person"]["level"] == "exposed"
    assert document["summary"]["accuracy"] is None and document["summary"]["device_only_accuracy"] > 0.6
    assert (
        "A standalone encoder has no accuracy"
        in audit.compare([tmp_path, LEGACY_AUDIT], tmp_path).read_text()
    )


@pytest.mark.filterwarnings("ignore:Statistics for quantized inputs")
def test_load_target_uses_calibrated_range_of_quantized_input(tmp_path, images):
    file = write_litert_file(
        tmp_path / "int8.tflite", convolve, (1, 28, 28, 1), calibration_images=images / np.float32(255)
    )
    np.testing.assert_allclose(
        encode_images(load_target(file), images), compute_expected_features(images), atol=0.1
    )


def test_load_target_supports_channels_first_and_fixed_batch_size(tmp_path, images):
    def convolve_channels_first(x):
        return tf.transpose(convolve(tf.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))

    target = load_target(
        write_litert_file(tmp_path / "a.tflite", convolve_channels_first, (2, 1, 28, 28)), pixel_range=(0, 1)
    )
    assert (target.image_shape, target.feature_shape) == ((28, 28, 1), (14, 14, 8))
    np.testing.assert_allclose(encode_images(target, images), compute_expected_features(images), atol=1e-4)


def test_load_target_concatenates_all_keras_outputs(tmp_path, images):
    image = keras.Input((None, None, 1))
    convolution = layers.Conv2D(8, 3, 2, "same", activation="relu", use_bias=False)
    maps = convolution(image)
    convolution.set_weights([KERNEL])
    keras.Model(image, [layers.GlobalAveragePooling2D()(maps), maps]).save(tmp_path / "encoder.keras")
    with pytest.raises(RennError, match="`image_size`"):
        load_target(tmp_path / "encoder.keras")
    target = load_target(tmp_path / "encoder.keras", (28, 28), (0, 1))
    assert (target.first_tensor_shape, target.feature_size, target.is_noisy) == (
        (14, 14, 8),
        14 * 14 * 8 + 8,
        False,
    )
    np.testing.assert_allclose(
        encode_images(target, images)[:, :-8], compute_expected_features(images), atol=1e-4
    )


def test_load_target_detects_internal_noise():
    image = keras.Input((8, 8, 1))
    encoder = keras.Model(image, layers.GaussianNoise(1.0)(image, training=True))
    assert load_target(encoder, pixel_range=(0, 255)).is_noisy


def test_load_target_requires_pixel_range_for_float_input(tmp_path):
    keras_encoder = keras.Sequential([keras.Input((8, 8, 1)), layers.ReLU()])
    for encoder in (keras_encoder, write_litert_file(tmp_path / "float.tflite", convolve, (1, 8, 8, 1))):
        with pytest.raises(RennError, match="pixel_range=None"):
            load_target(encoder)


def test_load_target_rejects_invalid_encoders(tmp_path):
    (tmp_path / "text.tflite").write_text("not a model")
    with pytest.raises(RennError, match="not a file that LiteRT"):
        load_target(tmp_path / "text.tflite")
    with pytest.raises(RennError, match="pass the bundle's directory"):
        load_target(write_litert_file(tmp_path / "two.tflite", tf.add, (1, 8, 8, 1), (1, 1)))
    with pytest.raises(RennError, match="increasing values: black, then white"):
        load_target(keras.Sequential([keras.Input((8, 8, 1)), layers.ReLU()]), pixel_range=(1, 0))
