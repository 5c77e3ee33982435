"""A bundle with no round and no server."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from renn_tf import RennError, convert, data, export
from renn_tf.client.device import Device
from renn_tf.client.manifest import MODEL
from renn_tf.export import bundle, evaluation
from renn_tf.export.litert import converter, flatbuffer, quantization, steps
from renn_tf.export.litert.compatibility import count_weight_bytes
from renn_tf.export.litert.tolerance import make_runner
from renn_tf.facts import ImageFit
from tests.export.bundles import SHAPE, copy_bundle, make_images
from tests.export.networks import (
    build_convolutional_network,
    build_transformer,
    export_on_device,
    get_on_device_model,
    get_source_network,
    make_tinted_data,
    make_tinted_images,
)

CROP = ImageFit(crop=0.5, interpolation="bicubic")


def predict(directory, images):
    return Device(directory).run(images, process=None).scores


def get_output_types(model_bytes):
    """Return the output tensor types of each op, by op name."""
    model = flatbuffer.unpack(model_bytes)
    graph = model.subgraphs[0]
    types = {}
    for op in graph.operators:
        types.setdefault(flatbuffer.get_op_name(model, op), set()).add(graph.tensors[op.outputs[0]].type)
    return types


def compute_scores(model_bytes, images):
    run = make_runner(lambda _: model_bytes)
    return np.concatenate([run(MODEL, {"image": np.float32(image[None])})["scores"] for image in images])


def test_on_device_bundle_has_no_server_and_matches_source():
    report = export_on_device()
    manifest = report.manifest
    assert sorted(path.name for path in report.path.iterdir()) == ["device", "manifest.json", "test_vector"]
    assert (manifest.rounds, manifest.servers, manifest.guarantee["proof"]) == (0, 0, "nothing_sent")
    assert list(manifest.known_answer[MODEL]) == ["scores"]
    np.testing.assert_allclose(
        predict(report.path, make_images(4)), get_source_network()(make_images(4)), atol=1e-5
    )
    assert "Nothing is sent" in str(report)
    assert report.gpu_warnings == []


def test_test_vector_matches_source():
    directory = export_on_device().path / "test_vector"
    entries = json.loads((directory / "index.json").read_text())["tensors"]
    assert list(entries) == ["image", "scores"]
    image, scores = (
        np.fromfile(directory / entry["file"], "<f4").reshape(entry["shape"]) for entry in entries.values()
    )
    np.testing.assert_allclose(
        scores, get_source_network()(image), rtol=entries["scores"]["relative_tolerance"]
    )


def test_calibrated_int8_quantizes_feature_maps_but_not_scores():
    report = export_on_device("int8", with_data=True)
    types = get_output_types(report.manifest.read(MODEL))
    for op in ("DEPTHWISE_CONV_2D", "MAX_POOL_2D", "MEAN"):
        assert types[op] >= {schema.TensorType.INT8}, op
    assert types["SOFTMAX"] == {schema.TensorType.FLOAT32}
    images = make_tinted_images(16, seed=2)[0]
    np.testing.assert_allclose(predict(report.path, images), get_source_network()(images), atol=0.03)
    assert report.accuracy.agreement > 0.95


@pytest.mark.parametrize(
    ("quantizer", "min_ratio"),
    [(quantization.quantize_dynamic_int8, 2.5), (quantization.quantize_weights_float16, 1.9)],
)
def test_weight_quantization_shrinks_weights_and_preserves_scores(quantizer, min_ratio):
    float_bytes = export_on_device().manifest.read(MODEL)
    quantized_bytes = quantizer(float_bytes)
    assert count_weight_bytes(float_bytes) / count_weight_bytes(quantized_bytes) > min_ratio
    np.testing.assert_allclose(
        compute_scores(quantized_bytes, make_images(4)), get_source_network()(make_images(4)), atol=0.02
    )


def test_quantize_unsplit_model_keeps_float32_feature_maps_with_outliers():
    keras.utils.set_random_seed(0)
    first = keras.layers.Conv2D(8, 3, activation="relu")
    depthwise = keras.layers.DepthwiseConv2D(1, depthwise_initializer="ones")
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(4, "softmax")]
    network = keras.Sequential([keras.Input(SHAPE), keras.layers.Rescaling(1 / 64), first, depthwise, *head])
    # One channel is a huge constant that no layer reads, so the int8 scale exceeds all other values.
    first.bias.assign(1e4 * np.eye(8)[0])
    depthwise.kernel.assign((1 - np.eye(8)[0]).reshape(1, 1, 8, 1))
    unsplit_model = convert(network, method="on_device")
    (step,) = steps.make_device_steps(unsplit_model, unsplit_model.protocol())
    images = make_tinted_data().train.sample(16)
    quantized_bytes = quantization.quantize_unsplit_model(converter.convert_step(step), unsplit_model, images)
    assert get_output_types(quantized_bytes)["MEAN"] == {schema.TensorType.FLOAT32}
    pixels, _, _ = images.arrays()
    np.testing.assert_allclose(
        compute_scores(quantized_bytes, pixels), network(np.float32(pixels)), atol=0.02
    )


def test_transformer_exports_in_int8_with_gpu_warning(tmp_path):
    network = build_transformer()
    report = export.save_bundle(convert(network, method="on_device"), tmp_path, quantize="int8")
    np.testing.assert_allclose(predict(tmp_path, make_images(4)), network(make_images(4)), atol=0.02)
    assert report.float_weight_bytes / report.weight_bytes > 2.5
    assert any("above rank 4" in warning for warning in report.gpu_warnings)


class Determinant(keras.Layer):
    def call(self, x):
        return tf.linalg.det(tf.reshape(x, (-1, 3, 4, 4)))


def test_save_bundle_names_unsupported_op_and_layer(tmp_path):
    layers = [keras.layers.AveragePooling2D(3), Determinant(name="volumes"), keras.layers.Dense(2, "softmax")]
    network = keras.Sequential([keras.Input(SHAPE), keras.layers.Rescaling(1 / 255), *layers])
    with pytest.raises(RennError, match=r"no builtin for MatrixDeterminant, in the layer .*volumes"):
        export.save_bundle(convert(network, method="on_device"), tmp_path / "bundle")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_origin": "https://app.example"}, "has no server"),
        ({"web": "unread", "servers": "https://a.example"}, "has no server"),
        ({"name": "other"}, "cannot become 'other'"),
    ],
)
def test_save_bundle_rejects_server_options(options, message, tmp_path):
    with pytest.raises(RennError, match=message):
        export.save_bundle(get_on_device_model(), copy_bundle(export_on_device(), tmp_path), **options)


def test_save_bundle_measures_pruned_model_on_cropped_images(tmp_path, eager):
    cropped_model = convert(build_convolutional_network(groups=1), method="on_device")
    cropped_model.image_fit = CROP
    pruned = export.compress(
        cropped_model, make_tinted_data().train.sample(32).dataset(16), 0.5, quantize_aware=True
    )
    centers, _ = make_tinted_images(24)
    labels = np.asarray(pruned(centers)).argmax(axis=1)
    for index, (center, label) in enumerate(zip(centers, labels, strict=True)):
        directory = tmp_path / "images" / ("train" if index < 8 else "test") / f"class {label}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.pad(center, [(6, 6), (6, 6), (0, 0)])).save(directory / f"{index}.png")
    pruned.class_names = [f"class {label}" for label in range(4)]
    stretched = data.load(tmp_path / "images", SHAPE)

    report = export.save_bundle(pruned, tmp_path / "bundle", data=stretched)
    assert report.manifest.image_fit == CROP
    assert (report.accuracy.keras, report.accuracy.bundle) == (1, 1)
    predictions = np.asarray(pruned(stretched.test.arrays()[0])).argmax(axis=1)
    assert sorted(predictions) != sorted(labels[8:])
    assert report.zipped_bytes < 0.7 * export_on_device().zipped_bytes


def test_save_bundle_samples_all_classes_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "CALIBRATION_IMAGES", 4)
    monkeypatch.setattr(bundle, "ACCURACY_IMAGES", 4)
    monkeypatch.setattr(evaluation, "BATCH_SIZE", 8)
    calibrated = []
    fetched = []
    quantize, fetch = quantization.quantize_unsplit_model, data.Split.images

    def record_and_quantize(model_bytes, model, calibration):
        calibrated.extend(calibration.labels)
        return quantize(model_bytes, model, calibration)

    def record_and_fetch(split, positions):
        images = fetch(split, positions)
        fetched.append(len(images))
        return images

    dataset = data.from_arrays(
        *make_tinted_images(40, classes=20), *make_tinted_images(40, classes=20, seed=1)
    )
    monkeypatch.setattr(quantization, "quantize_unsplit_model", record_and_quantize)
    monkeypatch.setattr(data.Split, "images", record_and_fetch)
    unsplit_model = convert(build_convolutional_network(classes=20), method="on_device")
    report = export.save_bundle(unsplit_model, tmp_path, quantize="int8", data=dataset)
    assert sorted(calibrated) == list(range(20))
    assert report.accuracy.images == 20
    assert max(fetched) <= 8
