"""The client's own gRPC messages, against a server made of TF Serving's official stubs."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from renn_tf.client import Client
from renn_tf.client.protos import serving_pb2
from renn_tf.errors import RennError
from tests.server_helpers import get_certificate_directory, get_tiny_bundle, make_images, reserve_closed_port


class ScriptedService(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, steps):
        self.steps, self.requests, self.metadata = list(steps), [], {}

    def Predict(self, request, context):
        self.requests.append(request)
        self.metadata = dict(context.invocation_metadata())
        if self.steps:
            return self.steps.pop(0)(context)
        return make_response(
            get_tiny_bundle().processor.exchange(tf.make_ndarray(request.inputs["request"]).tolist())
        )


def make_response(rows, name="reply_bytes"):
    return predict_pb2.PredictResponse(
        outputs={name: tf.make_tensor_proto(np.array(rows, object), tf.string)}
    )


def make_abort_step(code, text):
    return lambda context: context.abort(grpc.StatusCode[code], text)


@contextmanager
def run_official_server(*steps, tls=False):
    server, service = grpc.server(ThreadPoolExecutor(2)), ScriptedService(steps)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, server)
    if tls:
        key_pair = [(get_certificate_directory() / name).read_bytes() for name in ("tls.key", "tls.crt")]
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([key_pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    service.url = f"{'grpcs' if tls else 'grpc'}://127.0.0.1:{port}"
    server.start()
    try:
        yield service
    finally:
        server.stop(None).wait()


def test_grpc_request_pins_version_and_matches_local_scores():
    tiny = get_tiny_bundle()
    with run_official_server() as server, Client(tiny.bundle, server.url) as client:
        scores = client.predict(make_images(3), pack=True)
    spec = server.requests[0].model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("tiny", tiny.manifest.version, "bytes")
    np.testing.assert_allclose(scores, Client(tiny.bundle).predict(make_images(3), pack=True), atol=1e-4)


def test_grpc_retry_resends_identical_request():
    script = (
        make_abort_step("UNAVAILABLE", "busy"),
        make_abort_step("RESOURCE_EXHAUSTED", "slow down"),
        make_abort_step("NOT_FOUND", "loading"),
    )
    with run_official_server(*script) as server, Client(get_tiny_bundle().bundle, server.url) as client:
        client.predict(make_images(2))
    assert len(server.requests) == 4
    assert len({request.SerializeToString() for request in server.requests}) == 1


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (make_abort_step("INVALID_ARGUMENT", "Bad \x1b shape"), r"INVALID_ARGUMENT: Bad \\x1b shape"),
        (lambda _: make_response([b""], name="other"), "has no output 'reply_bytes'"),
        (lambda _: make_response([b"x" * 10**6]), "is too large"),
    ],
)
def test_grpc_permanent_error_is_reported_without_retry(step, expected):
    with run_official_server(step) as server, pytest.raises(RennError, match=expected):
        Client(get_tiny_bundle().bundle, server.url).predict(make_images(1))
    assert len(server.requests) == 1


def test_grpc_rejects_reordered_replies():
    def respond_in_reverse_order(_):
        rows = tf.make_ndarray(server.requests[-1].inputs["request"]).tolist()
        return make_response(get_tiny_bundle().processor.exchange(rows)[::-1])

    with (
        run_official_server(respond_in_reverse_order) as server,
        pytest.raises(RennError, match="is for another request"),
    ):
        Client(get_tiny_bundle().bundle, server.url, retries=0).predict(make_images(2))


def test_generated_code_matches_proto_file(tmp_path):
    root = Path(__file__).parents[3]
    arguments = [f"-I{root}", f"--descriptor_set_out={tmp_path / 'set'}", serving_pb2.DESCRIPTOR.name]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments], check=True)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    generated = descriptor_pb2.FileDescriptorProto.FromString(serving_pb2.DESCRIPTOR.serialized_pb)
    assert re.sub(r" *json_name: .*\n", "", str(compiled)) == str(generated)


def test_grpc_times_out_on_unresponsive_server():
    released = threading.Event()
    with run_official_server(lambda _: released.wait(60) and make_response([b""])) as server:
        with pytest.raises(RennError, match=r"did not respond within 0\.2 s"):
            Client(get_tiny_bundle().bundle, server.url, timeout=0.2, retries=0).predict(make_images(1))
        released.set()


def test_grpc_reports_unreachable_server():
    with reserve_closed_port() as port, pytest.raises(RennError, match=r"Cannot reach the server.*refused"):
        Client(get_tiny_bundle().bundle, f"grpc://127.0.0.1:{port}", retries=0).predict(make_images(1))


@pytest.mark.tools
def test_grpc_tls_verifies_certificate_and_sends_authorization():
    with run_official_server(tls=True) as server:
        with pytest.raises(RennError, match=r"TLS with .* failed"):
            Client(get_tiny_bundle().bundle, server.url).predict(make_images(1))
        assert not server.requests
        options = {"ca_file": get_certificate_directory() / "tls.crt", "authorization": "Bearer abc"}
        assert Client(get_tiny_bundle().bundle, server.url, **options).predict(make_images(1)).shape == (1, 4)
    assert server.metadata["authorization"] == "Bearer abc"
