"""Out-of-distribution predictions in the client and the CLI, and bundles without a server."""

import json
import shutil

import numpy as np
import pytest
import urllib3
from PIL import Image

from renn_tf import RennError
from renn_tf.client import Client
from renn_tf.export import serving
from tests.cli.commands.test_predict import run_predict, run_predict_in_subprocess
from tests.conformance.bundles import BUNDLES, export_with_familiarity
from tests.export.bundles import build_untrained_model, make_images
from tests.methods.masked import networks
from tests.server_helpers import edit_manifest


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(BUNDLES["no_server"](), tmp_path / "bundle")


def set_threshold(bundle, threshold):
    stored = json.loads((bundle / "manifest.json").read_text())["familiarity"]
    edit_manifest(bundle, familiarity={**stored, "limit": threshold})


def test_on_device_bundle_matches_source_model(bundle):
    np.testing.assert_allclose(
        Client(bundle).predict(make_images(40)), networks.get_source_model()(make_images(40)), atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"payload": "int8"}, "sends nothing"), ({"authorization": "Bearer abc"}, "require a server")],
)
def test_on_device_client_rejects_server_settings(bundle, options, message):
    with pytest.raises(RennError, match=message):
        Client(bundle, **options)


def test_answer_is_known_at_or_above_threshold(bundle):
    ood_scores = [answer.familiarity for answer in Client(bundle).classify(make_images(5))]
    set_threshold(bundle, sorted(ood_scores)[2])
    answers = Client(bundle).classify(make_images(5))
    assert [answer.known for answer in answers] == [value >= sorted(ood_scores)[2] for value in ood_scores]
    assert [str(answer) == "none of these" for answer in answers].count(True) == 2


def test_predict_command_reports_ood_without_importing_tensorflow(bundle, tmp_path):
    files = [tmp_path / "first.png", tmp_path / "second.png"]
    for file, pixels in zip(files, make_images(2).astype("uint8"), strict=True):
        Image.fromarray(pixels).save(file)
    answers = Client(bundle).classify(files)
    set_threshold(bundle, np.mean([answer.familiarity for answer in answers]))
    ood_index, in_distribution_index = np.argsort([answer.familiarity for answer in answers])

    result = run_predict_in_subprocess(bundle, *files)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[ood_index] == f"{files[ood_index]}: none of these"
    assert result.stdout.splitlines()[in_distribution_index].startswith(
        f"{files[in_distribution_index]}: {answers[in_distribution_index].nearest_label} ("
    )
    rows = json.loads(run_predict(bundle, *files, "--json"))
    assert (rows[ood_index]["known"], rows[in_distribution_index]["known"]) == (False, True)
    assert (rows[ood_index]["label"], rows[in_distribution_index]["label"]) == (
        None,
        answers[in_distribution_index].nearest_label,
    )
    assert [row["nearest_label"] for row in rows] == [answer.nearest_label for answer in answers]


def test_serving_on_device_bundle_serves_only_web_client(bundle):
    with pytest.raises(RennError, match="nothing to serve"):
        serving.running(bundle).__enter__()
    with pytest.raises(RennError, match="nothing to load"):
        serving.run_tf_serving(bundle).__enter__()
    (bundle / "web").mkdir()
    (bundle / "web/index.html").write_text("<p>page")
    with pytest.raises(RennError, match="has no server"):
        serving.running(bundle, grpc_port=0).__enter__()
    with serving.running(bundle) as server:
        assert urllib3.request("GET", server.page_url).data == b"<p>page"
        assert urllib3.request("GET", f"{server.url}/v1/models/any").status == 404


@pytest.mark.slow
def test_classify_returns_familiarity_per_packed_image():
    client, pixels = (
        Client(export_with_familiarity(build_untrained_model())),
        make_images(7)[[0, 1, 2, 0, 3, 4, 5, 6]],
    )
    packed, unpacked = (
        [answer.familiarity for answer in client.classify(pixels, pack)] for pack in (True, False)
    )
    assert len(set(unpacked)) == 7
    np.testing.assert_allclose(packed, unpacked, rtol=1e-4)
