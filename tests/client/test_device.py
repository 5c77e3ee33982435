import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from renn_tf import RennError
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import Manifest
from renn_tf.export.output_directory import hash_files
from tests.export.bundles import (
    SHAPE,
    build_untrained_model,
    copy_bundle,
    export_untrained,
    make_entropy,
    make_images,
)


@pytest.fixture(scope="module")
def device():
    return Device(export_untrained().path)


def test_encode_pack_and_decode_pack_match_keras(device):
    model, entropy_values = build_untrained_model(), make_entropy(2, device.manifest.entropy_size)
    features, keys = device.encode_pack(make_images(6), entropy_values)
    expected, expected_keys = model.encode_pack(make_images(6), entropy_values)
    np.testing.assert_allclose(features, expected, atol=1e-4)
    scores = device.decode_pack(LocalProcessor(export_untrained().path)(features), keys)
    np.testing.assert_allclose(scores, model.decode_pack(model.processor(expected), expected_keys), atol=1e-4)
    assert scores.std(axis=0).max() > 0.01


def test_packer_file_has_no_weights():
    assert export_untrained().sizes["device/packer.tflite"] < 4096


def test_encode_pack_rejects_incomplete_duplicate_or_unsupported_pack(device):
    with pytest.raises(RennError, match="4 is not a multiple"):
        device.encode_pack(make_images(4))
    with pytest.raises(RennError, match="same image twice"):
        device.encode_pack(make_images(2)[[0, 1, 0]])
    with pytest.raises(RennError, match="'bounded' bundle cannot pack"):
        Device(export_untrained("bounded").path).encode_pack(make_images(8))


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (make_images(1)[0], "Add a batch axis"),
        (np.zeros((1, 28, 28, 1)), r"\(batch, 12, 12, 3\)\. Received: shape=\(1, 28, 28, 1\)"),
        ([np.zeros(SHAPE), np.zeros(3)], "a numeric array"),
        (make_images(1) * np.nan, "NaN or infinite"),
    ],
    ids=["no batch", "shape", "ragged", "nan"],
)
def test_encode_rejects_invalid_images(device, pixels, message):
    with pytest.raises(RennError, match=message):
        device.encode(pixels)


def test_encode_rejects_invalid_entropy(device):
    size = device.manifest.entropy_size
    with pytest.raises(RennError, match=r"entropy is not uniform in \[0, 1\)"):
        device.encode(make_images(1), np.zeros((1, size)))
    with pytest.raises(RennError, match=r"must be uniform in \[0, 1\)"):
        device.encode(make_images(1), 255 * make_entropy(1, size))
    with pytest.raises(RennError, match=rf"entropy of shape \(2, {size}\)"):
        device.encode(make_images(2), make_entropy(1, size))


def test_decode_rejects_keys_of_wrong_shape(device):
    with pytest.raises(RennError, match=r"keys of shape \(2, 3, 3\)"):
        device.decode(np.ones((2, 3, device.manifest.processed_size)), np.eye(3)[None])


def test_device_returns_empty_outputs_for_empty_batch(device):
    features, keys = device.encode(make_images(0))
    assert features.shape == (0, 3, device.manifest.feature_size)
    assert device.decode(np.zeros((0, 3, device.manifest.processed_size)), keys).shape == (0, 4)


def test_device_is_thread_safe(device):
    pixels, entropy_values = make_images(400), make_entropy(400, device.manifest.entropy_size)
    with ThreadPoolExecutor(8) as pool:
        chunks = list(pool.map(device.encode, np.split(pixels, 8), np.split(entropy_values, 8)))
    np.testing.assert_array_equal(
        np.concatenate([chunk[0] for chunk in chunks]), device.encode(pixels, entropy_values)[0]
    )


@pytest.mark.parametrize("replacement", ["another model's", "not LiteRT"])
def test_device_rejects_incompatible_file_with_valid_hash(replacement, tmp_path):
    bundle = copy_bundle(export_untrained(), tmp_path)
    plain_encoder = (export_untrained("plain").path / "device/encoder.tflite").read_bytes()
    (bundle / "device/encoder.tflite").write_bytes(
        b"plain text" * 9 if replacement == "not LiteRT" else plain_encoder
    )
    dataclasses.replace(Manifest.load(bundle, check=None), files=hash_files(bundle)).save()
    with pytest.raises(
        RennError, match="not a LiteRT file" if replacement == "not LiteRT" else "does not match"
    ):
        Device(bundle)
