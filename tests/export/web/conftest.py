"""Chromium with a phone's viewport. The tests that use it are marked `tools`, and never skip."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.export.web.browser_helpers import VIEWPORT_WIDTH

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE_CONTEXT = {"viewport": {"width": VIEWPORT_WIDTH, "height": 844}, "is_mobile": True, "has_touch": True}

# Records the output of the browser's secure generator, without changing it.
RECORD_ENTROPY_SCRIPT = """
window.drawn = [];
const draw = crypto.getRandomValues.bind(crypto);
crypto.getRandomValues = (words) => { window.drawn.push(...draw(words)); return words; };
"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "Install Debian's chromium package."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(**PHONE_CONTEXT) as context:
        context.set_default_timeout(120_000)
        context.add_init_script(RECORD_ENTROPY_SCRIPT)
        yield context.new_page()
