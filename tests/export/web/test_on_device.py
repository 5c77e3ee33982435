"""The web client of an on-device model with an out-of-distribution detector."""

import keras
import numpy as np
import pytest

from renn_tf import data, export, zoo
from renn_tf.client import Client
from renn_tf.facts import ImageFit
from tests.export.bundles import SHAPE, make_images
from tests.export.web.browser_helpers import (
    RUNTIME_DIRECTORY,
    encode_image,
    get_displayed_scores,
    open_page,
    record_network_requests,
    serve_directory,
    submit_image,
)
from tests.models.factories import mark_trained

# Attempts four types of request to the page's own origin, and returns those that the policy blocked.
SEND_REQUESTS_SCRIPT = """async () => {
    const blocked = [];
    const allBlocked = new Promise((resolve) => {
        document.addEventListener("securitypolicyviolation", ({ blockedURI }) => {
            blocked.push(blockedURI.split("/").at(-1));
            if (blocked.length === 4) resolve();
        });
        setTimeout(resolve, 20000);
    });
    fetch("fetch").catch(() => {});
    navigator.sendBeacon("beacon", "photo");
    new Image().src = "image";
    import("./script").catch(() => {});
    await allBlocked;
    return blocked.sort();
}"""

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A model whose in-distribution data is noise, and which crops its images."""
    keras.utils.set_random_seed(0)
    model = mark_trained(zoo.build("lenet", SHAPE, 4, "on_device", width=0.25))
    model.image_fit = ImageFit(crop=0.75, interpolation="bicubic")
    labels = np.arange(400) % 4
    noise = data.from_arrays(
        np.uint8(make_images(400)), labels, np.uint8(make_images(16, seed=5)), labels[:16]
    )
    report = export.save_bundle(model, tmp_path_factory.mktemp("site"), data=noise, web=RUNTIME_DIRECTORY)
    with serve_directory(report.path / "web") as url:
        yield report.path, url


def test_on_device_page_matches_python_client_without_network_requests(page, site):
    bundle, url = site
    open_page(page, url)
    assert page.inner_text("#protection").startswith("Nothing is sent")
    assert "none of these" in page.inner_text("#purpose")
    requests = record_network_requests(page)

    # The crop takes the middle 12 x 12 pixels, so the noise is not resampled and stays in-distribution.
    noise = make_images(4, shape=(16, 30, 3), seed=9)
    black = np.zeros_like(noise[0])
    with Client(bundle) as client:
        *answers, ood_answer = client.classify([encode_image(image) for image in (*noise, black)])
        names = client.manifest.class_names
    assert any(answer.known for answer in answers)
    assert ood_answer.known is False

    for image, answer in zip(noise, answers, strict=True):
        assert submit_image(page, image) is None
        if answer.known:
            assert get_displayed_scores(page) == pytest.approx(
                dict(zip(names, answer.scores, strict=True)), abs=1e-5
            )
        assert ("None of these" in page.inner_text("#scores")) is not answer.known
    assert submit_image(page, black) is None
    assert page.inner_text("#scores").strip() == "None of these"
    assert page.inner_text("#sent") == "Nothing was sent."
    assert requests == []


def test_security_policy_blocks_all_requests_after_load(page, site):
    open_page(page, site[1])
    assert page.evaluate(SEND_REQUESTS_SCRIPT) == ["beacon", "fetch", "image", "script"]


def test_page_rejects_corrupted_model_file(page, site):
    bundle, url = site
    file_bytes = bytearray((bundle / "device/model.tflite").read_bytes())
    file_bytes[len(file_bytes) // 2] ^= 1
    page.route("**/model.tflite", lambda route: route.fulfill(body=bytes(file_bytes)))
    open_page(page, url)
    assert "could not be loaded" in page.inner_text("#error")


def test_page_does_not_start_without_tls(page, site):
    directory = site[0] / "web"
    origin = "http://app.invalid/"  # Playwright intercepts the requests, so there is no DNS lookup
    page.route(
        f"{origin}**", lambda route: route.fulfill(path=directory / route.request.url.removeprefix(origin))
    )
    open_page(page, f"{origin}index.html")
    assert "its own connection is not encrypted" in page.inner_text("#error")
