"""A pack of images carries the model's noise, in Keras and in the exported files."""

import keras
import numpy as np
import pytest

from renn_tf import RennError, RotatedModel, export, layers, rotations
from renn_tf.client.device import Device
from tests.models.factories import make_seeded_entropy

IMAGES = np.random.default_rng(0).uniform(0, 255, (120, 4, 4, 1)).astype("float32")
STDDEV = 2.0


@pytest.fixture(scope="module")
def model():
    extractor = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Rescaling(0.01, -1)]
    )
    return RotatedModel(
        extractor,
        keras.Sequential([keras.Input((3, 16)), keras.layers.Identity()]),
        keras.Sequential([keras.Input((16,)), keras.layers.Identity()]),
        noise=layers.AddNoise(STDDEV),
        counterparts="images",
        output_kind="values",
        needs_training=False,
    )


def assert_independent_noise(model, features):
    noise = np.reshape(features, (-1, 3, 16)) - np.reshape(model.extractor(IMAGES), (-1, 3, 16))
    covariance = np.cov(noise.transpose(1, 0, 2).reshape(3, -1))
    np.testing.assert_allclose(covariance / STDDEV**2, np.eye(3), atol=0.35)


def test_encode_pack_adds_noise(model):
    features, key = model.encode_pack(IMAGES, make_seeded_entropy(len(IMAGES), model.entropy_size))
    assert_independent_noise(model, rotations.unrotate(features, key))


def test_encode_pack_rejects_shared_entropy_row(model):
    with pytest.raises(RennError, match="a row for each image"):
        model.encode_pack(IMAGES[:3], make_seeded_entropy(1, model.entropy_size))


def test_encode_pack_returns_nan_for_duplicate_images(model):
    features, _ = model.encode_pack(IMAGES[[0, 1, 0, 0, 1, 2]], make_seeded_entropy(6, model.entropy_size))
    assert np.isnan(features[0]).all()
    assert np.isfinite(features[1]).all()


def test_encode_pack_returns_nan_for_one_invalid_row(model):
    entropy = make_seeded_entropy(3, model.entropy_size)
    entropy[2] /= 2
    assert np.isnan(model.encode_pack(IMAGES[:3], entropy)[0]).all()


def test_packed_inference_adds_noise(model):
    assert_independent_noise(model, model(IMAGES))


def test_exported_packer_keeps_noise(model, tmp_path):
    export.save_bundle(model, tmp_path, trust_server=True)
    assert_independent_noise(model, rotations.unrotate(*Device(tmp_path).encode_pack(IMAGES)))
