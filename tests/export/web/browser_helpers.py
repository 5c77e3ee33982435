"""Helpers that open an exported web client in Chromium and interact with it."""

import dataclasses
import functools
import io
import os
import shutil
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from renn_tf.client import Client
from renn_tf.client.manifest import Manifest
from renn_tf.export import web

RUNTIME_DIRECTORY = os.environ.get("RENN_LITERT_JS", Path(__file__).parents[3] / "build/web/node_modules")
VIEWPORT_WIDTH = 390
MAX_ATTEMPTS = 4  # for one request, including the first
PREDICT_URL_PATTERN = "**/*:predict"


def copy_with_web_client(report, directory, servers=(), **changes):
    """Return a copy of a bundle with a web client, whose manifest has `changes` applied."""
    bundle = Path(shutil.copytree(report.path, directory / "bundle"))
    manifest = dataclasses.replace(Manifest.load(bundle), **changes)
    web.write_web_client(manifest, web.read_runtime(RUNTIME_DIRECTORY), servers)
    return bundle


class QuietFileHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory):
    """Yield the URL of a static file server on loopback, which is not a model server."""
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(QuietFileHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def encode_image(pixels, image_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(np.uint8(pixels).squeeze()).save(file, image_format, **options)
    return file.getvalue()


def open_page(page, url):
    page.goto(url)
    page.wait_for_selector("#photo:enabled, #error:visible", state="attached")


def select_image(page, file_bytes):
    page.evaluate("window.drawn = []")
    page.set_input_files("#photo", {"name": "photo.png", "mimeType": "image/png", "buffer": file_bytes})


def wait_for_outcome(page):
    """Wait for the attempt to end, and return its error, or None if there is a prediction."""
    expect(page.locator("#photo")).to_be_enabled(timeout=120_000)
    assert page.is_visible("#result") != page.is_visible("#error")
    return page.inner_text("#error") if page.is_visible("#error") else None


def submit_image(page, image):
    select_image(page, encode_image(image))
    return wait_for_outcome(page)


def click_retry(page):
    page.get_by_role("button", name="Try again").click()
    return wait_for_outcome(page)


def get_focused_id(page):
    return page.evaluate("document.activeElement.id")


def record_network_requests(page):
    """Return a list that fills with each request, except for `blob:` URLs, which stay in the browser."""
    requests = []

    def record_request(request):
        if not request.url.startswith("blob:"):
            requests.append(request)

    page.on("request", record_request)
    return requests


def record_post_bodies(page):
    """Return a list that fills with the body of each POST."""
    bodies = []

    def record_request(request):
        if request.method == "POST":
            bodies.append(request.post_data)

    page.on("request", record_request)
    return bodies


def get_displayed_scores(page):
    script = "(items) => items.map((item) => [item.firstChild.textContent, item.lastChild.value])"
    return dict(page.eval_on_selector_all("li", script))


def get_drawn_entropy(page):
    """Return all the entropy that the page drew since the image was selected."""
    words = np.array([page.evaluate("window.drawn")], np.uint32)
    return (words >> 8).astype(np.float32) / np.float32(2**24)


def compute_python_scores(bundle, server, image):
    with Client(bundle, server) as client:
        return dict(zip(client.manifest.class_names, client.predict(image[None])[0], strict=True))
