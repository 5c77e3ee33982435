import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from renn_tf import RennError
from renn_tf.client import Client
from renn_tf.export import serving
from tests.client import fork_worker
from tests.methods.masked import networks


@pytest.fixture(scope="module")
def servers():
    bundle = networks.get_export_report().path
    with serving.running(bundle, grpc_port=0) as first, serving.running(bundle, grpc_port=0) as second:
        yield first, second


def run_forked_children(state, urls):
    command = [sys.executable, fork_worker.__file__, networks.get_export_report().path, state, *urls]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "state"), [("url", "busy"), ("grpc_url", "unused"), ("grpc_url", "idle")]
)
def test_forked_children_get_own_predictions(servers, protocol, state):
    for child, scores in enumerate(
        run_forked_children(state, [getattr(server, protocol) for server in servers])
    ):
        expected = networks.get_source_model()(
            fork_worker.make_child_images(child, networks.IMAGE_SHAPE)[:, 0].astype("float32")
        )
        np.testing.assert_allclose(scores, expected, atol=0.01)


def test_local_processor_raises_in_forked_child(monkeypatch):
    client, child = Client(networks.get_export_report().path), os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(RennError, match="forked process"):
        client.predict(networks.make_images(1))


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_client_with_two_servers_is_thread_safe(servers, protocol):
    pixels, urls = networks.make_images(48), [getattr(server, protocol) for server in servers]
    with (
        Client(networks.get_export_report().path, urls, retries=0) as client,
        ThreadPoolExecutor(8) as executor,
    ):
        scores = np.concatenate(list(executor.map(client.predict, pixels[:, None])))
    np.testing.assert_allclose(scores, networks.get_source_model()(pixels), atol=0.01)
