"""The web client with legacy manifests and servers, whose replies have no receipt."""

import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from renn_tf.client.manifest import Manifest
from renn_tf.export import web
from renn_tf.export.serving import running
from tests.export.web.browser_helpers import (
    RUNTIME_DIRECTORY,
    get_displayed_scores,
    open_page,
    serve_directory,
    submit_image,
)

LEGACY_BUNDLES = Path(__file__).parents[2] / "fixtures/1db9ac0/bundles"
STORED_PREDICTIONS = dict(np.load(LEGACY_BUNDLES / "answers.npz"))

pytestmark = pytest.mark.tools


@contextmanager
def serve_legacy_bundle(name, directory):
    """Yield the URL of the current web client, with a legacy bundle's unmodified manifest."""
    bundle = Path(shutil.copytree(LEGACY_BUNDLES / name, directory / name))
    manifest = Manifest.load(bundle)
    with ExitStack() as stack:
        servers = [stack.enter_context(running(LEGACY_BUNDLES / name)).url for _ in range(manifest.servers)]
        web.write_web_client(manifest, web.read_runtime(RUNTIME_DIRECTORY), servers)
        shutil.copy(bundle / "manifest.json", bundle / web.DIRECTORY)
        yield stack.enter_context(serve_directory(bundle / web.DIRECTORY))


def test_web_client_runs_format_1_bundle(page, tmp_path):
    with serve_legacy_bundle("bounded", tmp_path) as url:
        open_page(page, url)
        assert submit_image(page, STORED_PREDICTIONS["images"][0]) is None
    assert "yes-or-no questions" in page.inner_text("#protection")
    assert sum(get_displayed_scores(page).values()) == pytest.approx(1, abs=1e-4)


def test_web_client_reproduces_stored_scores_of_format_2_bundle(page, tmp_path):
    with serve_legacy_bundle("masked", tmp_path) as url:
        open_page(page, url)
        assert submit_image(page, STORED_PREDICTIONS["images"][0]) is None
    names = Manifest.load(LEGACY_BUNDLES / "masked").class_names
    expected = dict(zip(names, STORED_PREDICTIONS["masked_scores"][0], strict=True))
    assert get_displayed_scores(page) == pytest.approx(expected, abs=1e-3)
    assert "each get only random numbers" in page.inner_text("#protection")
