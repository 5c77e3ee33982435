"""The web client in Chromium, against the development server: its text, requests and predictions."""

import base64
import dataclasses
import itertools
import json
import re

import numpy as np
import pytest
from PIL import Image

from renn_tf import facts
from renn_tf.client import wire
from renn_tf.client.device import Device
from renn_tf.export.serving import running
from renn_tf.facts import ImageFit
from renn_tf.images import read_image
from tests.export.bundles import export_trained_int8, export_untrained, load_sample, make_images
from tests.export.web.browser_helpers import (
    VIEWPORT_WIDTH,
    compute_python_scores,
    copy_with_web_client,
    encode_image,
    get_displayed_scores,
    get_drawn_entropy,
    get_focused_id,
    open_page,
    record_network_requests,
    submit_image,
)
from tests.server_helpers import edit_manifest

MARKUP = "<img src=x onerror=alert(1)>"
JARGON = re.compile(r"\b(keys?|features?|counterparts?|lenet\w*)\b", re.IGNORECASE)
RENDER_SCRIPT = """async ([manifest, scores, familiarity]) => {
    const { Answer } = await import("./answer.js");
    const view = await import("./view.js");
    view.showIntroduction(manifest, [{}]);
    view.showAnswer(manifest, { image: [], transports: [] }, new Answer(manifest, scores, familiarity));
}"""
READ_IMAGE_SCRIPT = """async ([text, shape, fit]) => {
    const { readImage } = await import("./image.js");
    const file = new File([Uint8Array.from(atob(text), (char) => char.charCodeAt(0))], "image");
    return (await readImage(file, shape, fit)).join();
}"""
FITS = [ImageFit(), ImageFit(crop=0.875, interpolation="bicubic"), ImageFit(crop=1.0)]

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    bundle = copy_with_web_client(export_untrained(), tmp_path_factory.mktemp("site"))
    names = [f"{name} {MARKUP}" for name in export_untrained().manifest.class_names]
    for directory in (bundle, bundle / "web"):
        edit_manifest(directory, class_names=names)
    with running(bundle) as server:
        yield bundle, server.url


def read_image_in_browser(page, file_bytes, shape, fit):
    text = page.evaluate(
        READ_IMAGE_SCRIPT, [base64.b64encode(file_bytes).decode(), shape, dataclasses.asdict(fit)]
    )
    return np.array(text.split(","), float).reshape(shape)


def patch_entropy_from_page(page, monkeypatch):
    entropy_values = get_drawn_entropy(page)
    monkeypatch.setattr("renn_tf.client.device.draw_entropy", lambda rows, size: entropy_values)
    return entropy_values


def test_page_matches_python_client_and_sends_only_features(page, site, monkeypatch):
    bundle, url = site
    device = Device(bundle)
    manifest = device.manifest
    keys = []
    requests = record_network_requests(page)
    open_page(page, url)
    assert all(request.method == "GET" and request.url.startswith(url) for request in requests)
    assert all(name in page.inner_text("#purpose") for name in manifest.class_names)

    for image in make_images(3):
        requests.clear()
        assert submit_image(page, image) is None
        assert get_focused_id(page) == "result"
        displayed = get_displayed_scores(page)
        entropy_values = patch_entropy_from_page(page, monkeypatch)
        expected = compute_python_scores(bundle, url, image)
        assert next(iter(displayed)) == max(expected, key=expected.get)
        assert displayed == pytest.approx({name: expected[name] for name in displayed}, abs=1e-4)

        # Every byte of the request is accounted for: a header, then the rotated features.
        (request,) = requests
        assert request.url == f"{url}/v1/models/{manifest.name}/versions/{manifest.version}:predict"
        text = request.post_data_json["instances"][0]["b64"]
        body = {"signature_name": "bytes", "instances": [{"b64": text}]}
        assert request.post_data == json.dumps(body, separators=(",", ":"))
        size = f"{len(request.post_data) / 1000:.1f} kB"
        assert page.inner_text("#sent") == f"The server received 1 request ({size}), not counting repeats."
        assert sum(map(len, request.all_headers().values())) < 600
        features, key = device.encode(image[None], entropy_values)
        row = base64.b64decode(text)
        assert row[:16] == wire.pack_rows(features, manifest.version)[0][:16]
        np.testing.assert_allclose(np.frombuffer(row[16:], "<f4"), features.ravel(), atol=1e-3)
        keys.append(key)
    assert np.abs(keys[0] - keys[1]).max() > 1e-3

    assert MARKUP in page.inner_text("#scores")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_WIDTH


def test_page_runs_int8_encoder(page, tmp_path, monkeypatch):
    bundle = copy_with_web_client(export_trained_int8(), tmp_path)
    image = load_sample().test.arrays(1)[0][0]
    with running(bundle) as server:
        open_page(page, server.url)
        assert submit_image(page, image) is None
        assert patch_entropy_from_page(page, monkeypatch).size == export_trained_int8().manifest.entropy_size
        displayed = get_displayed_scores(page)
        expected = compute_python_scores(bundle, server.url, image)
    assert displayed == pytest.approx({name: expected[name] for name in displayed}, abs=0.02)


def test_page_text_describes_model_privacy_and_confidence_without_jargon(page, site):
    open_page(page, site[1])

    def render_text(scores=(0.9, 0.05, 0.03, 0.02), method="renn", score=None, **changes):
        manifest = json.loads((export_untrained(method).path / "manifest.json").read_text())
        page.evaluate(RENDER_SCRIPT, [{**manifest, "class_names": list("ABCD"), **changes}, scores, score])
        page_text = " ".join(page.inner_text("main").split())
        assert not JARGON.search(page_text)
        return page_text

    assert render_text().startswith(
        "What is in this photo? This page sorts a photo into one of 4 kinds: A, B, C, or D."
    )
    assert "any other photo still gets one of these" in render_text()
    assert "Assume that the server can see your photo" in render_text()
    assert "stay" not in render_text()
    bits = export_untrained("bounded").manifest.guarantee["bits"]
    assert f"the answers to {bits:.0f} yes-or-no questions" in render_text(method="bounded")
    assert "answers to 64 yes-or-no" in render_text(
        guarantee=facts.make_noisy_channel_guarantee(64.00001, 32, 15)
    )
    assert "Assume that the server can see your photo" in render_text(
        guarantee=facts.make_noisy_channel_guarantee(65, 32, 16)
    )
    for method in ("renn", "bounded", "noisy"):
        assert "can get another answer" in render_text(method=method)
    assert "can get another answer" not in render_text(d=1)

    familiarity = {"file": "device/encoder.tflite", "limit": 0.1, "kept": 0.95}
    assert "A 90.0%" in render_text(familiarity=familiarity, score=float(np.float32(0.1)))
    for score in (0.09, float("nan")):
        ood_text = render_text(familiarity=familiarity, score=score)
        assert "None of these" in ood_text
        assert not re.search("%|any other photo still gets", ood_text)
    assert "none of these" not in render_text().lower()

    assert "Near tie" not in render_text()
    assert "Near tie: it could be C or A." in render_text([0.4, 0.05, 0.5, 0.05])
    assert "Unsure" in render_text([0.45, 0.2, 0.2, 0.15])
    assert "Near tie between yes and no for B." in render_text([0.99, 0.55, 0.98, 0], multi_label=True)
    assert "J, or 990 more." in render_text(class_names=[*"ABCDEFGHIJ", *map(str, range(990))])
    page.get_by_text("Show the whole list").click()
    assert page.inner_text("#classes").endswith("988, 989")

    assert "B 75.0% A 25.0% C 0.0%" in render_text([1000, 1000 + np.log(3), 0, -5], output_kind="logits")
    assert "B 75.0% A 50.0%" in render_text([0, np.log(3), -9, -9], output_kind="logits", multi_label=True)
    estimates = render_text([-40.104, 7, 0.5, 0.5], output_kind="values")
    assert "estimates numbers" in estimates
    assert "A -40.1 B 7 C 0.5 D 0.5" in estimates
    assert not re.search("%|Near tie", estimates)


def test_browser_preprocessing_matches_read_image(page, site):
    open_page(page, site[1])
    rows, columns = np.mgrid[:75, :100] * 2
    color = np.stack([rows, columns, (rows // 9 + columns // 7) % 2 * 255], axis=-1).astype(np.uint8)

    def encode_with_orientation(orientation, image_format, **options):
        exif = Image.Exif()
        exif[0x0112] = orientation
        return encode_image(color, image_format, exif=exif, **options)

    image_files = {
        "color": encode_image(color),
        "small": encode_image(color[::8, ::8]),
        "transparent": encode_image(np.dstack([color, columns.astype(np.uint8)])),
        "rotated JPEG": encode_with_orientation(6, "JPEG", quality=95),
        "rotated PNG": encode_with_orientation(6, "PNG"),
        "WebP with damaged EXIF": encode_image(color, "WEBP", exif=b"Exif\0\0II*\0\xff\xff", lossless=True),
        **{
            f"WebP {orientation}": encode_with_orientation(orientation, "WEBP", lossless=True)
            for orientation in range(1, 9)
        },
    }
    for name, file_bytes in image_files.items():
        # The browser rounds differently when it decodes a JPEG, or composites an image on white.
        tolerance = 2 if name in ("transparent", "rotated JPEG") else 0
        for shape, fit in itertools.product([(28, 28, 1), (24, 40, 3)], FITS):
            pixels = read_image_in_browser(page, file_bytes, shape, fit)
            assert np.abs(pixels - read_image(file_bytes, shape, fit)).max() <= tolerance, (name, shape, fit)


def test_browser_crops_image_larger_than_canvas_like_read_image(page, site):
    open_page(page, site[1])
    rows, columns = np.mgrid[:2400, :3000]
    file_bytes = encode_image(np.uint8((rows // 200 + columns // 300) % 2 * 255), compress_level=1)
    for fit in FITS:
        pixels = read_image_in_browser(page, file_bytes, (24, 24, 1), fit)
        assert np.abs(pixels - read_image(file_bytes, (24, 24, 1), fit)).max() <= 2, fit
