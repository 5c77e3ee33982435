"""Fetching LiteRT.js. A stub script replaces npm."""

import shutil

import pytest

from renn_tf import RennError
from renn_tf.export import web
from tests.export.web.browser_helpers import RUNTIME_DIRECTORY

pytestmark = pytest.mark.tools


def test_read_runtime_installs_with_npm_and_reports_failures(tmp_path, monkeypatch):
    cp_path = shutil.which("cp")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RennError, match="npm is not installed"):
        web.read_runtime(True)
    npm = tmp_path / "npm"
    npm.write_text("#!/bin/sh\necho 'network is unreachable' >&2\nexit 1\n")
    npm.chmod(0o755)
    with pytest.raises(RennError, match="network is unreachable"):
        web.read_runtime(True)
    npm.write_text(
        f'#!/bin/sh\n[ "$4" = --ignore-scripts ] && {cp_path} -r "{RUNTIME_DIRECTORY}" "$3/node_modules"\n'
    )
    assert web.read_runtime(True) == web.read_runtime(RUNTIME_DIRECTORY)
