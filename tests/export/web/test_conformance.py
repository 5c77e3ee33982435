"""The conformance table, run against the JavaScript client in Chromium."""

import base64
import shutil

import pytest

from tests.conformance.runner import CASES, Case, Result, run_case
from tests.export.bundles import export_untrained
from tests.export.web.browser_helpers import copy_with_web_client, serve_directory

CLASSIFY_SCRIPT = """async ({ bundle, urls, timeoutMs, retries, images }) => {
    const { Client } = await import("./client.js");
    const { fetchJson } = await import("./download.js");
    const toResult = (error) => ({ outcome: error.reason ?? "crash", message: error.message });

    let client;
    try {
        client = new Client(await fetchJson(`${bundle}manifest.json`), urls, { timeoutMs, retries });
        await client.load(bundle);
    } catch (error) {
        return images.map(() => toResult(error));
    }
    const results = [];
    for (const text of images) {
        const file = new File([Uint8Array.from(atob(text), (char) => char.charCodeAt(0))], "image");
        try {
            const answer = await client.finish(await client.getExchange(file));
            const { known, label, nearestLabel, scores } = answer;
            const labels = answer.labels.map(({ name, value }) => [name, Number.isNaN(value) ? null : value]);
            results.push({ outcome: "answer", label, nearest_label: nearestLabel, labels, scores, known });
        } catch (error) {
            results.push(toResult(error));
        }
    }
    return results;
}"""

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def web_client(browser, tmp_path_factory):
    """The adapter. It runs in an empty page, because the real page's policy allows only fixed URLs."""
    site = copy_with_web_client(export_untrained("plain"), tmp_path_factory.mktemp("site")) / "web"
    (site / "empty.html").write_text("<!doctype html>")
    with serve_directory(site) as url, browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{url}/empty.html")

        def classify(setup):
            name = setup.bundle.parent.name
            shutil.copytree(setup.bundle, site / name)
            arguments = {
                "bundle": f"{url}/{name}/",
                "urls": setup.urls,
                "timeoutMs": 1000 * setup.timeout,
                "retries": setup.retries,
                "images": [base64.b64encode(image).decode() for image in setup.images],
            }
            return [Result(**result) for result in page.evaluate(CLASSIFY_SCRIPT, arguments)]

        yield classify


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_web_client_passes_conformance_case(case, web_client, tmp_path):
    run_case(case, web_client, tmp_path)


def test_client_rejects_bundle_that_needs_packs(web_client, tmp_path):
    case = Case("packs", ["bad_bundle"], manifest={"counterparts": "images"}, requests=[0])
    run_case(case, web_client, tmp_path)
