"""Bundles that earlier releases exported still load, and reproduce their original predictions.

The fixtures are tiny untrained models. Never regenerate them.
"""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from renn_tf import RennError, facts
from renn_tf.client import Client
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import Manifest
from renn_tf.export import serving
from tests.server_helpers import edit_manifest

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1_DIRECTORY = FIXTURES / "format_1"
BUNDLES_1DB9AC0 = FIXTURES / "1db9ac0" / "bundles"
FORMAT_3_BUNDLES = FIXTURES / "0b6dc33" / "bundles"
EXPECTED = dict(np.load(BUNDLES_1DB9AC0 / "answers.npz"))


def compute_scores(bundle, images, entropy):
    device = Device(bundle)
    features, keys = device.encode(images, entropy)
    return device.decode(LocalProcessor(bundle)(features), keys)


def test_format_1_bundle_without_bound_reproduces_scores():
    bundle, expected = FORMAT_1_DIRECTORY / "bundle", np.load(FORMAT_1_DIRECTORY / "answers.npz")
    scores = compute_scores(bundle, expected["images"], expected["renn_entropy"])
    np.testing.assert_allclose(scores, expected["renn_scores"], atol=1e-4)
    client = Client(bundle)
    assert client.predict(expected["images"], pack=True).shape == scores.shape
    manifest = client.manifest
    assert (manifest.rounds, manifest.servers, manifest.encoding) == (1, 1, "numbers")
    assert manifest.guarantee is None


def test_format_1_bundle_with_bound_reproduces_scores():
    scores = compute_scores(BUNDLES_1DB9AC0 / "bounded", EXPECTED["images"], EXPECTED["bounded_entropy"])
    np.testing.assert_allclose(scores, EXPECTED["bounded_scores"], atol=1e-5)
    guarantee = Manifest.load(BUNDLES_1DB9AC0 / "bounded").guarantee
    assert guarantee["proof"] == "noisy_channel"
    assert guarantee["bits"] == pytest.approx(guarantee["code_size"] / 2 * np.log2(1 + guarantee["power"]))


def test_format_2_bundle_reproduces_scores_over_rest_and_grpc():
    bundle = BUNDLES_1DB9AC0 / "masked"
    with (
        serving.running(bundle, grpc_port=0) as server,
        Client(bundle, [server.url, server.grpc_url]) as client,
    ):
        predictions = client.classify(EXPECTED["images"])
    np.testing.assert_allclose(
        [prediction.scores for prediction in predictions], EXPECTED["masked_scores"], atol=1e-3
    )
    assert {prediction.known for prediction in predictions} == {None}
    manifest = client.manifest
    assert (manifest.rounds, manifest.servers, manifest.encoding) == (2, 2, "shares")
    assert (manifest.guarantee, manifest.image_fit) == (facts.make_secret_sharing_guarantee(), facts.STRETCH)


def test_format_3_bundle_reproduces_released_scores():
    expected = np.load(FORMAT_3_BUNDLES / "answers.npz")
    scores = compute_scores(FORMAT_3_BUNDLES / "renn", expected["images"], expected["renn_entropy"])
    np.testing.assert_allclose(scores, expected["renn_scores"], atol=1e-5)


def test_format_3_masked_bundle_reproduces_released_predictions():
    expected = np.load(FORMAT_3_BUNDLES / "answers.npz")
    with Client(FORMAT_3_BUNDLES / "masked") as client:
        predictions = client.classify(expected["images"].astype(np.uint8))
    scores = [prediction.scores for prediction in predictions]
    np.testing.assert_allclose(scores, expected["masked_scores"], atol=1e-3)
    assert [prediction.known for prediction in predictions] == expected["masked_known"].tolist()


@pytest.mark.parametrize("name", ["bounded", "masked"])
def test_migrated_manifest_survives_save_and_load(name, tmp_path):
    manifest = dataclasses.replace(Manifest.load(BUNDLES_1DB9AC0 / name), root=tmp_path)
    manifest.save()
    assert Manifest.load(tmp_path, check=None) == manifest


@pytest.mark.parametrize("change", [{"shapes": 1}, {"servers": "two"}, {"guarantee": {}}, {"rounds": 2}])
def test_manifest_load_rejects_corrupt_legacy_manifest(change, tmp_path):
    shutil.copy(BUNDLES_1DB9AC0 / "bounded/manifest.json", tmp_path)
    edit_manifest(tmp_path, **change)
    with pytest.raises(RennError, match="is damaged"):
        Manifest.load(tmp_path, check=None)
