import hashlib
import json

import keras
import numpy as np
import pytest

from renn_tf import RennError, convert, export, zoo
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.export.reference import make_synthetic_images
from tests.export.bundles import (
    SHAPE,
    build_untrained_model,
    export_untrained,
    make_entropy,
    make_images,
    make_noise_data,
)
from tests.models.factories import mark_trained


def run_files_and_keras(model, bundle, pixels):
    device = Device(bundle)
    entropy = make_entropy(len(pixels), device.manifest.entropy_size)
    features, key = model.encoder([pixels, entropy])
    expected = np.asarray(model.decoder([model.processor(features), key]), np.float32)
    features, key = device.encode(pixels, entropy)
    return device.decode(LocalProcessor(bundle)(features), key), expected


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("renn", {}),
        ("renn", {"d": 2}),
        pytest.param("renn", {"d": 16}, marks=pytest.mark.slow),
        pytest.param("renn", {"architecture": "resnet20"}, marks=pytest.mark.slow),
        ("bounded", {}),
        ("plain", {}),
        ("noisy", {}),
    ],
    ids=str,
)
def test_exported_files_match_keras_scores(method, options):
    report = export_untrained(method, **options)
    scores, expected = run_files_and_keras(
        build_untrained_model(method, **options), report.path, make_images(8)
    )
    assert expected.std(axis=0).max() > 0.01
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert report.gpu_warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_save_bundle_exports_mixed_precision_model_in_float32(policy, tmp_path):
    weights = build_untrained_model().get_weights()
    keras.config.set_dtype_policy(policy)
    try:
        model = zoo.build("lenet", SHAPE, 4, width=0.25)
        model.set_weights(weights)
        mark_trained(model)
        export.save_bundle(model, tmp_path, trust_server=True)  # the policy is still on, as after training
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_allclose(
        *run_files_and_keras(build_untrained_model(), tmp_path, make_images(8)), atol=1e-4
    )


@pytest.mark.slow
def test_save_bundle_exports_multi_label_grouped_network_in_int8(tmp_path):
    keras.utils.set_random_seed(0)
    image = keras.Input(SHAPE)
    x = keras.layers.Conv2D(8, 3, activation="relu")(keras.layers.Rescaling(1 / 255)(image))
    x = keras.layers.Conv2D(8, 3, groups=2, name="sent")(keras.layers.DepthwiseConv2D(3)(x))
    x = keras.layers.Conv2D(8, 3, activation="relu", name="returned")(x)
    scores = keras.layers.Dense(3, activation="sigmoid")(keras.layers.Flatten()(x))
    model = convert(keras.Model(image, scores, name="Mön réseau"), "sent", "returned", multi_label=True)
    report = export.save_bundle(mark_trained(model), tmp_path, quantize="int8", trust_server=True)
    assert report.manifest.multi_label
    assert report.manifest.name.isascii()
    np.testing.assert_allclose(*run_files_and_keras(model, tmp_path, make_images(4)), atol=0.02)


def test_manifest_describes_model_and_hashes_all_files():
    report, model = export_untrained(), build_untrained_model()
    document = json.loads((report.path / "manifest.json").read_text())
    assert (document["format_version"], document["method"], document["d"]) == (3, "renn", 3)
    assert document["shapes"]["image"] == [1, *SHAPE]
    assert document["class_names"] == model.class_names
    assert document["guarantee"] is None
    on_disk = {
        file.relative_to(report.path).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in report.path.rglob("*")
        if file.is_file() and file.name != "manifest.json"
    }
    assert document["files"] == on_disk
    assert f"server/{document['name']}/{document['version']}/saved_model.pb" in on_disk


def test_report_states_protection():
    assert build_untrained_model().protection() in str(export_untrained())
    assert "obfuscation" in str(export_untrained())
    assert "No protection" in str(export_untrained("plain"))


def test_test_vector_is_synthetic_labeled_and_reproducible():
    report = export_untrained("renn", "int8", calibrated=True)
    index = json.loads((report.path / "test_vector/index.json").read_text())
    tensors = {
        name: np.fromfile(report.path / "test_vector" / entry["file"], "<f4").reshape(entry["shape"])
        for name, entry in index["tensors"].items()
    }
    assert "FOR TESTING ONLY" in index["warning"]
    assert "testing_only" in index["tensors"]["entropy"]["file"]
    np.testing.assert_array_equal(tensors["image"], make_synthetic_images(1, SHAPE))
    device = Device(report.path)
    features, key = device.encode(tensors["image"], tensors["entropy"])
    np.testing.assert_array_equal(features, tensors["features"])
    np.testing.assert_array_equal(key, tensors["key"])
    np.testing.assert_allclose(LocalProcessor(report.path)(features), tensors["processed"], atol=1e-5)
    np.testing.assert_array_equal(device.decode(tensors["processed"], key), tensors["scores"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "int4"}, "Unknown quantization 'int4'"),
        ({"name": "../other"}, "`name` must be"),
        ({"data": make_images(4)}, "data.from_arrays"),
        ({"web": "no-such-directory"}, "does not contain LiteRT.js"),
        ({"servers": "https://a.invalid"}, "requires `web=True`"),
        ({"keep": 0.9}, "requires a current familiarity score"),
    ],
)
def test_save_bundle_rejects_invalid_argument_before_writing(arguments, message, tmp_path):
    with pytest.raises(RennError, match=message):
        export.save_bundle(build_untrained_model(), tmp_path / "bundle", trust_server=True, **arguments)
    assert not any(tmp_path.iterdir())


def test_save_bundle_rejects_unsplit_model(tmp_path):
    with pytest.raises(RennError, match="must be a split model"):
        export.save_bundle(build_untrained_model().encoder, tmp_path, trust_server=True)


def test_save_bundle_rejects_data_with_other_classes(tmp_path):
    with pytest.raises(RennError, match="has 4 classes and the model has 3"):
        export.save_bundle(
            mark_trained(zoo.build("lenet", SHAPE, 3, "plain", width=0.25)),
            tmp_path,
            data=make_noise_data(),
            trust_server=True,
        )


def test_save_bundle_rejects_diverged_model(tmp_path):
    model = zoo.build("lenet", SHAPE, 4, "plain", width=0.25)
    model.processor.weights[-1].assign(model.processor.weights[-1] * np.nan)
    with pytest.raises(RennError, match="diverged"):
        export.save_bundle(mark_trained(model), tmp_path, trust_server=True)
