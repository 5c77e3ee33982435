"""The web client's messages and requests when a download, the network or the server fails."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from renn_tf.client import wire
from renn_tf.export.serving import running
from tests.export.bundles import export_untrained, make_images
from tests.export.web.browser_helpers import (
    MAX_ATTEMPTS,
    PREDICT_URL_PATTERN,
    click_retry,
    copy_with_web_client,
    encode_image,
    get_focused_id,
    open_page,
    record_post_bodies,
    select_image,
    submit_image,
    wait_for_outcome,
)
from tests.server_helpers import make_receipt, make_reply_body, parse_request_rows

TECHNICAL_TEXT = re.compile(r"HTTP|\d{3}|Servable|<|fetch|JSON|undefined|Error|NaN|wasm|\.js|tflite")

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with running(copy_with_web_client(export_untrained(), tmp_path_factory.mktemp("site"))) as server:
        yield server.url


def stub_response(page, **reply):
    page.unroute_all()
    page.route(PREDICT_URL_PATTERN, lambda route: route.fulfill(**reply))


def stub_no_response(page):
    page.route(PREDICT_URL_PATTERN, lambda route: None)


def test_page_explains_each_failure_and_retries_with_same_bytes(page, url):
    manifest = export_untrained().manifest
    image, other_image = make_images(2)
    bodies = record_post_bodies(page)
    open_page(page, url)
    page.route(PREDICT_URL_PATTERN, lambda route: route.abort("connectionreset"))
    assert "could not be reached" in submit_image(page, image)

    (request,) = parse_request_rows(bodies[0])
    ones = np.ones(manifest.shapes["processed"])
    (row,) = wire.pack_rows(ones, manifest.version)

    def make_body_with_receipt(file_bytes, request=request, fingerprint=manifest.fingerprints[0]):
        return make_reply_body([file_bytes + make_receipt(request, file_bytes, 0, fingerprint)])

    failures = [
        ("does not have the version", {"status": 404, "json": {"error": "Servable not found"}}),
        ("does not have the version", {"body": make_reply_body(wire.pack_rows(ones, 1))}),
        ("not working at the moment", {"status": 502, "body": "<html>Bad Gateway"}),
        ("busy", {"status": 429}),
        ("turned the request down", {"status": 400, "json": {"error": "JSON Parse error"}}),
        (
            "go elsewhere",
            {"status": 307, "headers": {"Location": f"{url}/v1/models/{manifest.name}:predict"}},
        ),
        ("cannot use", {"body": "<html>Sign in to this network"}),
        ("cannot use", {"body": make_body_with_receipt(row[:-4] + np.float32("nan").tobytes())}),
        ("meant for another request", {"body": make_body_with_receipt(row, request=b"another")}),
        ("damaged or different model", {"body": make_body_with_receipt(row, fingerprint="0" * 16)}),
    ]
    for phrase, reply in failures:
        stub_response(page, **reply)
        message = click_retry(page)
        assert phrase in message
        assert not TECHNICAL_TEXT.search(message)
        assert page.is_visible("#reload") == ("version" in phrase)
        assert get_focused_id(page) == "retry"
    assert len(bodies) > len(failures)
    assert len(set(bodies)) == 1

    # Selecting the image again, even after another one, gives the server no second view either.
    page.unroute_all()
    assert submit_image(page, other_image) is None
    assert submit_image(page, image) is None
    assert bodies[-2] != bodies[-1] == bodies[0]
    assert page.is_hidden("#retry")


def test_page_reports_only_known_delivery_state(page, url):
    bodies = record_post_bodies(page)
    open_page(page, url)
    select_image(page, b"not an image")
    assert "cannot read photo.png" in wait_for_outcome(page)
    assert page.inner_text("#sent") == "Nothing was sent."
    assert page.is_hidden("#retry")
    assert get_focused_id(page) == "photo"

    # Cancel while the image is still being read.
    page.evaluate("""() => document.getElementById("photo").addEventListener(
        "change", () => document.getElementById("cancel").click(), { once: true })""")
    assert submit_image(page, make_images(1)[0]) == "Cancelled."
    assert page.inner_text("#sent") == "Nothing was sent."
    assert page.is_hidden("#retry-notice")
    assert not bodies

    page.route(PREDICT_URL_PATTERN, lambda route: route.abort("internetdisconnected"))
    assert click_retry(page)
    uncertain_message = (
        "The server did not reply to 1 request, so this page cannot tell whether it got there."
    )
    assert page.inner_text("#sent") == uncertain_message

    page.unroute_all()
    assert click_retry(page) is None
    assert len(bodies) == MAX_ATTEMPTS + 1
    received = f"The server received 1 request ({len(bodies[0]) / 1000:.1f} kB), not counting repeats."
    assert page.inner_text("#sent") == received


def test_unresponsive_server_call_can_be_canceled_or_time_out(page, url):
    bodies = record_post_bodies(page)
    page.clock.install()
    open_page(page, url)
    stub_no_response(page)
    with page.expect_request(PREDICT_URL_PATTERN):
        select_image(page, encode_image(make_images(1)[0]))
    assert get_focused_id(page) == "cancel"
    page.get_by_role("button", name="Cancel").click()
    assert wait_for_outcome(page) == "Cancelled."
    assert "did not reply to 1 request, so this page cannot tell" in page.inner_text("#sent")

    with page.expect_request(PREDICT_URL_PATTERN):
        page.click("#retry")
    page.clock.fast_forward("01:01")
    assert "no answer in time" in wait_for_outcome(page)
    page.unroute_all()
    assert click_retry(page) is None
    assert bodies == bodies[:1] * 3


def test_double_tap_acts_once(page, url):
    bodies = record_post_bodies(page)
    open_page(page, url)
    stub_response(page, status=400)
    assert submit_image(page, make_images(1)[0])
    stub_no_response(page)
    session = page.context.new_cdp_session(page)

    def double_tap(first, second):
        """Tap one button, then the button that replaces it, with event timestamps 0.2 s apart."""
        expect(page.locator(first)).to_be_enabled()
        start = page.evaluate("Date.now() / 1000")
        for button, timestamp in ((first, start), (second, start + 0.2)):
            page.wait_for_selector(button)
            box = page.locator(button).bounding_box()
            event = {
                "x": box["x"] + 9,
                "y": box["y"] + 9,
                "button": "left",
                "clickCount": 1,
                "timestamp": timestamp,
            }
            for event_type in ("mousePressed", "mouseReleased"):
                session.send("Input.dispatchMouseEvent", {"type": event_type, **event})

    with page.expect_request(PREDICT_URL_PATTERN):
        double_tap("#retry", "#cancel")
    expect(page.locator("#cancel")).to_be_enabled()
    assert page.inner_text("#status") == "Working…"

    double_tap("#cancel", "#retry")
    expect(page.locator("#retry")).to_be_enabled()
    assert wait_for_outcome(page) == "Cancelled."
    assert len(bodies) == 2


def test_failed_download_shows_plain_message_and_reload_button(page, url):
    other_encoder = (export_untrained("bounded").path / "device/encoder.tflite").read_bytes()
    failures = [
        ("app.js", None),
        ("core.js", {"status": 404}),
        ("manifest.json", None),
        ("manifest.json", {"body": "<html>"}),
        ("servers.json", {"status": 502}),
        ("*_internal.js", None),
        ("*.wasm", None),
        ("*.wasm", {"body": b"\0asm\1\0\0\0\1", "content_type": "application/wasm"}),
        ("encoder.tflite", {"body": other_encoder}),
    ]
    for name, stub in failures:
        page.unroute_all()
        page.route(
            f"**/{name}",
            lambda route, _, response=stub: route.fulfill(**response) if response else route.abort(),
        )
        open_page(page, url)
        assert "could not be loaded" in page.inner_text("#error"), name
        assert not TECHNICAL_TEXT.search(page.inner_text("#error"))
        assert page.is_hidden("#pickers")
        assert page.inner_text("#status") == ""
        assert get_focused_id(page) == "reload"
    page.unroute_all()
    with page.expect_navigation():
        page.get_by_role("button", name="Reload the page").click()
    page.wait_for_selector("#photo:enabled", state="attached")


def test_stalled_download_offers_reload_and_can_complete(page, url):
    held_routes = []
    page.clock.install()
    page.route("**/*.wasm", lambda route: held_routes.append(route))
    with page.expect_request("**/*.wasm"):
        page.goto(url, wait_until="commit")
    page.clock.fast_forward("00:21")
    assert "Still loading" in page.inner_text("#status")
    assert page.is_visible("#reload")
    assert "sorts a photo" in page.inner_text("#purpose")
    held_routes[0].continue_()
    page.wait_for_selector("#photo:enabled", state="attached")
    assert page.is_hidden("#reload")


def test_page_does_not_start_if_known_answer_fails(page, url):
    manifest = json.loads((export_untrained().path / "manifest.json").read_text())
    page.route("**/manifest.json", lambda route: route.fulfill(json=manifest))
    manifest["known_answer"]["device/encoder.tflite"]["key"]["sums"][0] += 0.05
    open_page(page, url)
    assert "does not calculate exactly enough" in page.inner_text("#error")
    assert page.is_disabled("#photo")
