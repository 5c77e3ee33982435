"""The launcher, with a stub of the program. `test_contract.py` uses the real one if it is installed."""

import json
import shutil
import sys

import pytest
import urllib3

from renn_tf.errors import RennError
from renn_tf.export import serving
from tests.server_helpers import edit_graph, get_tiny_bundle

STUB_SERVER = """
import http.server, json, os, re, sys
flags = dict(flag[2:].split("=", 1) for flag in sys.argv[1:])
(base_path,) = re.findall('base_path: "(.*)"', open(flags["model_config_file"]).read())
versions = {name: os.listdir(f"{base_path}/{name}") for name in os.listdir(base_path)}
report = {"state": "AVAILABLE", "flags": flags, "versions": versions}

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(report).encode())

http.server.HTTPServer(("127.0.0.1", int(flags["rest_api_port"])), Handler).serve_forever()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Empty the PATH, and return a function that puts a `tensorflow_model_server` on it."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(source):
        (tmp_path / "tensorflow_model_server").write_text(f"#!{sys.executable}\n{source}")
        (tmp_path / "tensorflow_model_server").chmod(0o755)

    return write


def test_run_tf_serving_exposes_only_checked_versions_and_stops_process(install, tmp_path):
    install(STUB_SERVER)
    bundle = get_tiny_bundle().copy(tmp_path / 'a "b" $(c)')
    (bundle / "server/models.config").write_text('base_path: "/elsewhere"')
    (bundle / "server/tiny/+7").mkdir()
    with serving.run_tf_serving(bundle) as (endpoints, process):
        report = json.loads(urllib3.request("GET", endpoints.url).data)
    assert process.poll() is not None
    assert endpoints.grpc_url.endswith(f":{report['flags']['port']}")
    assert report["flags"]["enable_batching"] == "true"
    ((version, files),) = report["versions"].items()
    assert version == str(get_tiny_bundle().manifest.version)
    assert sorted(files) == ["assets.extra", "saved_model.pb"]


def test_run_tf_serving_rejects_older_version_outside_allowlist(install, tmp_path):
    install(STUB_SERVER)
    bundle = get_tiny_bundle().copy(tmp_path)
    older = shutil.copytree(get_tiny_bundle().manifest.saved_model, bundle / "server/tiny/5")
    with edit_graph(bundle, older) as meta_graph:
        meta_graph.graph_def.node.add(name="read", op="ReadFile")
    with pytest.raises(RennError, match="ReadFile"):
        serving.run_tf_serving(bundle).__enter__()


def test_run_tf_serving_names_missing_or_failing_program(install):
    with pytest.raises(RennError, match="not on the PATH"):
        serving.run_tf_serving(get_tiny_bundle().bundle).__enter__()
    install("raise SystemExit(3)")
    with pytest.raises(RennError, match="stopped with status 3"):
        serving.run_tf_serving(get_tiny_bundle().bundle).__enter__()
