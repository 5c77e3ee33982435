"""`renn serve` in a subprocess, so that its memory use under load can be measured."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import urllib3

from renn_tf.client import protos, wire
from renn_tf.client.transport.rest import make_request_body
from tests.server_helpers import get_tiny_bundle, parse_request_rows, strip_receipts

CLIENT_COUNT, REQUEST_COUNT, ROUND_COUNT = 32, 10_000, 5


@pytest.fixture
def server():
    command = [
        sys.executable,
        "-m",
        "renn_tf.cli",
        "serve",
        get_tiny_bundle().bundle,
        "--port=0",
        "--grpc-port=0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            process.url, process.target = re.fullmatch(
                r"Serving tiny .* at (\S+) and grpc://(\S+)\n", line
            ).groups()
            yield process
        finally:
            process.kill()


class LoadClient:
    """One client with its own connection. It never retries, so that no failure is hidden."""

    def __init__(self, server, use_grpc):
        self.pool = urllib3.connection_from_url(server.url, retries=False, timeout=120)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(server.target, options) if use_grpc else None

    def send_row(self, row, truncate_to=None):
        """Return the reply's row, or None if the request, truncated to `truncate_to` bytes, is rejected."""
        if self.channel is None:
            response = self.pool.request(
                "POST", get_tiny_bundle().get_route(), body=make_request_body([row])[:truncate_to]
            )
            if response.status == 400:
                return None
            return parse_request_rows(json.dumps({"instances": response.json()["predictions"]}))[0]
        request = protos.make_predict_request(
            "tiny", get_tiny_bundle().manifest.version, "bytes", "request", [row]
        )
        predict = self.channel.unary_unary(f"/{protos.SERVICE}/Predict")
        try:
            reply = predict(request.SerializeToString()[:truncate_to], timeout=120)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            return None
        return protos.PredictResponse.FromString(reply).outputs["reply_bytes"].string_val[0]


@pytest.mark.slow
def test_serve_under_load_answers_each_request_without_memory_growth(server):
    tiny_bundle = get_tiny_bundle()
    features = tiny_bundle.make_features(REQUEST_COUNT)
    rows = wire.pack_rows(features, tiny_bundle.manifest.version)
    clients = [LoadClient(server, use_grpc=index % 4 == 0) for index in range(CLIENT_COUNT)]
    replies, rss_samples = {}, []

    def send_requests(client, indices):
        for index in indices:
            if index % 10 == 3:
                assert client.send_row(rows[index], truncate_to=50 + index % 500) is None
            elif index % 10 == 7:
                assert client.send_row(rows[index][: index % 700])[3] == wire.Status.MALFORMED
            else:
                replies[index] = client.send_row(rows[index])

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        for indices in np.split(np.arange(REQUEST_COUNT), ROUND_COUNT):
            list(executor.map(send_requests, clients, np.array_split(indices, CLIENT_COUNT)))
            rss_samples.append(psutil.Process(server.pid).memory_info().rss)

    assert len(replies) == 0.8 * REQUEST_COUNT
    expected = tiny_bundle.processor(features[list(replies)])
    received = wire.unpack_rows(strip_receipts(replies.values()), tiny_bundle.manifest.version, (3, 4))
    np.testing.assert_allclose(received, expected, atol=1e-4 * np.abs(expected).max())
    # Retaining each request's body alone would add 7 MB over these four rounds.
    assert rss_samples[-1] - rss_samples[0] < 4 * 2**20

    server.terminate()
    output, log = server.communicate(timeout=60)
    assert (server.returncode, output) == (0, "")
    assert log.startswith("This is a development server")
    assert len(log.splitlines()) == 1
