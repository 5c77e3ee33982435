"""The API that clients rely on, tested on the development server and on TF Serving if it is on the PATH.

Requests are built directly or with the official stubs, so a client bug cannot mask a server bug.
"""

import base64
import gzip
import json
import shutil

import grpc
import numpy as np
import pytest
import tensorflow as tf
import urllib3
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from renn_tf.client import Client, wire
from renn_tf.errors import RennError
from renn_tf.export import serving
from renn_tf.export.savedmodel import write_saved_model
from tests.server_helpers import build_tiny_model, edit_manifest, get_tiny_bundle, make_images, strip_receipts

SERVERS = ["development", *(["tf_serving"] if shutil.which("tensorflow_model_server") else [])]
NEWER_VERSION = 2**52


@pytest.fixture(scope="module")
def newer_model():
    return build_tiny_model(seed=1)


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory, newer_model):
    """Serves the bundle's version and a newer training of the same shape."""
    bundle = get_tiny_bundle().copy(tmp_path_factory.mktemp("contract"))
    write_saved_model(newer_model, bundle / "server", "tiny", NEWER_VERSION)
    if request.param == "development":
        with serving.running(bundle, grpc_port=0) as endpoints:
            yield endpoints
    else:
        with serving.run_tf_serving(bundle) as (endpoints, _):
            yield endpoints


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(
        server.grpc_url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]
    ) as channel:
        yield prediction_service_pb2_grpc.PredictionServiceStub(channel)


def send_request(server, path, body=None, **options):
    encoded_body = body if isinstance(body, bytes | None) else json.dumps(body)
    response = urllib3.request(
        "GET" if body is None else "POST", server.url + path, body=encoded_body, **options
    )
    return response.status, json.loads(response.data)


def assert_processed(result, features, model=None):
    expected = np.asarray((model or get_tiny_bundle().model).processor(features))
    np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())


def make_grpc_request(inputs, name="tiny", version=None, signature=""):
    spec = {
        "name": name,
        "version": {"value": version or get_tiny_bundle().manifest.version},
        "signature_name": signature,
    }
    return predict_pb2.PredictRequest(
        model_spec=spec, inputs={k: tf.make_tensor_proto(v) for k, v in inputs.items()}
    )


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda rows: {"instances": rows}, "predictions"),
        (lambda rows: {"instances": [{"features": row} for row in rows]}, "predictions"),
        (lambda rows: {"inputs": rows, "signature_name": "serving_default"}, "outputs"),
        (lambda rows: {"inputs": {"features": rows, "ignored": 1}}, "outputs"),
    ],
)
def test_rest_accepts_row_and_columnar_formats(server, wrap, key):
    features = get_tiny_bundle().make_features(2)
    status, reply = send_request(server, get_tiny_bundle().get_route(), wrap(features.tolist()))
    assert (status, list(reply)) == (200, [key])
    assert_processed(reply[key], features)


def test_rest_accepts_gzip_and_bare_nan(server):
    features = get_tiny_bundle().make_features(2)
    features[1] = np.nan
    body = gzip.compress(json.dumps({"instances": features.tolist()}).encode())
    _, reply = send_request(server, get_tiny_bundle().get_route(), body, headers={"Content-Encoding": "gzip"})
    assert_processed(reply["predictions"][:1], features[:1])
    assert np.isnan(reply["predictions"][1]).all()


@pytest.mark.parametrize(
    ("request_key", "response_key"), [("instances", "predictions"), ("inputs", "outputs")]
)
def test_rest_carries_base64_bytes_and_isolates_invalid_row(server, request_key, response_key):
    tiny = get_tiny_bundle()
    (row,) = wire.pack_rows(tiny.make_features(1), tiny.manifest.version)
    body = {"signature_name": "bytes", request_key: [{"b64": base64.b64encode(row).decode()}, "junk"]}
    good, bad = (
        base64.b64decode(row["b64"]) for row in send_request(server, tiny.get_route(), body)[1][response_key]
    )
    assert_processed(
        wire.unpack_rows(strip_receipts([good]), tiny.manifest.version, (3, 4)), tiny.make_features(1)
    )
    assert bad[3] == wire.Status.MALFORMED


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda row: b"{not json",
        lambda row: [row],
        lambda row: {},
        lambda row: {"instances": []},
        lambda row: {"instances": [row], "inputs": [row]},
        lambda row: {"instances": [row], "signature_name": "other"},
        lambda row: {"instances": [row], "signature_name": 5},
        lambda row: {"instances": [{"other": row}]},
        lambda row: {"instances": [row[:2]]},
        lambda row: {"instances": [row, row[:2]]},
        lambda row: {"instances": [[[*component[1:], "1"] for component in row]]},
        lambda row: {"instances": [[[*component[1:], None] for component in row]]},
        lambda row: {"instances": [row], "signature_name": "bytes"},
        lambda row: {"instances": [{"b64": "!"}], "signature_name": "bytes"},
    ],
)
def test_rest_returns_400_for_invalid_body(server, corrupt):
    status, reply = send_request(
        server, get_tiny_bundle().get_route(), corrupt(get_tiny_bundle().make_features(1)[0].tolist())
    )
    assert (status, list(reply)) == (400, ["error"])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/v1/models/other:predict", 404),
        ("/v1/models/tiny/versions/5:predict", 404),
        ("/v1/models/tiny/labels/stable:predict", 400),
        ("/v1/models/tiny:guess", 400),
    ],
)
def test_rest_rejects_unknown_model_version_or_method(server, path, expected):
    status, reply = send_request(server, path, {"instances": get_tiny_bundle().make_features(1).tolist()})
    assert (status, list(reply)) == (expected, ["error"])


def test_status_lists_all_versions(server):
    def make_available_state(version):
        return {
            "version": str(version),
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }

    states = send_request(server, "/v1/models/tiny")[1]["model_version_status"]
    assert sorted(states, key=lambda entry: int(entry["version"])) == [
        make_available_state(get_tiny_bundle().manifest.version),
        make_available_state(NEWER_VERSION),
    ]
    assert send_request(server, f"/v1/models/tiny/versions/{NEWER_VERSION}")[1] == {
        "model_version_status": [make_available_state(NEWER_VERSION)]
    }
    assert (
        send_request(server, "/v1/models/other")[0]
        == send_request(server, "/v1/models/tiny/versions/5")[0]
        == 404
    )


def test_metadata_describes_signatures(server):
    _, reply = send_request(server, get_tiny_bundle().get_route("/metadata"))
    assert reply["model_spec"]["version"] == str(get_tiny_bundle().manifest.version)
    signatures = reply["metadata"]["signature_def"]["signature_def"]
    features = signatures["serving_default"]["inputs"]["features"]
    assert features["dtype"] == "DT_FLOAT"
    assert [dim["size"] for dim in features["tensor_shape"]["dim"]] == ["-1", "3", "64"]
    assert signatures["bytes"]["outputs"]["reply_bytes"]["dtype"] == "DT_STRING"


def test_rest_defaults_to_newest_version_and_rejects_older_row(server, newer_model):
    tiny = get_tiny_bundle()
    _, reply = send_request(server, "/v1/models/tiny:predict", {"instances": tiny.make_features(1).tolist()})
    assert_processed(reply["predictions"], tiny.make_features(1), newer_model)

    (row,) = wire.pack_rows(tiny.make_features(1), tiny.manifest.version)
    body = {"signature_name": "bytes", "instances": [{"b64": base64.b64encode(row).decode()}]}
    (reply,) = send_request(server, "/v1/models/tiny:predict", body)[1]["predictions"]
    assert base64.b64decode(reply["b64"]) == wire.HEADER.pack(
        b"R1", 0, wire.Status.OTHER_VERSION, 1, NEWER_VERSION
    )


@pytest.mark.parametrize("repeated_field", [False, True])
def test_grpc_accepts_both_float_encodings(stub, repeated_field):
    features = get_tiny_bundle().make_features(2)
    request = make_grpc_request({"features": features})
    if repeated_field:
        request.inputs["features"].ClearField("tensor_content")
        request.inputs["features"].float_val.extend(features.ravel())
    response = stub.Predict(request, timeout=30)
    assert response.model_spec.version.value == get_tiny_bundle().manifest.version
    assert_processed(tf.make_ndarray(response.outputs["features"]), features)


def test_grpc_carries_bytes(stub):
    tiny = get_tiny_bundle()
    rows = np.array(wire.pack_rows(tiny.make_features(2), tiny.manifest.version), object)
    response = stub.Predict(make_grpc_request({"request": rows}, signature="bytes"), timeout=30)
    replies = tf.make_ndarray(response.outputs["reply_bytes"])
    assert_processed(
        wire.unpack_rows(strip_receipts(replies), tiny.manifest.version, (3, 4)), tiny.make_features(2)
    )


@pytest.mark.parametrize(
    ("corrupt", "code"),
    [
        (lambda x: make_grpc_request({"features": x}, name="other"), "NOT_FOUND"),
        (lambda x: make_grpc_request({"features": x}, version=5), "NOT_FOUND"),
        (lambda x: make_grpc_request({"features": x}, signature="other"), "FAILED_PRECONDITION"),
        (lambda x: make_grpc_request({}), "INVALID_ARGUMENT"),
        (lambda x: make_grpc_request({"features": x, "extra": x}), "INVALID_ARGUMENT"),
        (lambda x: make_grpc_request({"features": x[:, :2]}), "INVALID_ARGUMENT"),
        (lambda x: make_grpc_request({"features": x.astype("int32")}), "INVALID_ARGUMENT"),
    ],
)
def test_grpc_errors_match_tf_serving_codes(stub, corrupt, code):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Predict(corrupt(get_tiny_bundle().make_features(1)), timeout=30)
    assert caught.value.code().name == code


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_client_pins_its_version(server, protocol, tmp_path):
    url, pixels = getattr(server, protocol), make_images(3 * 40)
    with Client(get_tiny_bundle().bundle, url) as client:
        scores = client.predict(pixels, pack=True)
    np.testing.assert_allclose(scores, Client(get_tiny_bundle().bundle).predict(pixels, pack=True), atol=1e-4)

    retired = get_tiny_bundle().copy(tmp_path)
    edit_manifest(retired, version=5)
    with pytest.raises(RennError, match="works only with version 5 of tiny"):
        Client(retired, url).predict(pixels)
