"""The behavior of the development server beyond the contract that it shares with TF Serving."""

import gzip
import http.client
import json
import shutil
import socket
import time
import tracemalloc
import weakref
from contextlib import suppress

import grpc
import numpy as np
import psutil
import pytest
import urllib3

from renn_tf import export, facts
from renn_tf.client import Client, ServerError, protos, wire
from renn_tf.client.manifest import Manifest
from renn_tf.client.transport.rest import make_request_body
from renn_tf.errors import RennError
from renn_tf.export import serving
from renn_tf.export.serving import model_repository
from tests.server_helpers import build_tiny_model, edit_graph, edit_manifest, get_tiny_bundle, make_images

MAX_BODY_SIZE = 16 * 2**20


@pytest.fixture(scope="module")
def server():
    with serving.running(get_tiny_bundle().bundle, grpc_port=0) as endpoints:
        yield endpoints


def get_port(url):
    return int(url.rpartition(":")[2])


def post(server, body, **options):
    response = urllib3.request(
        "POST", server.url + get_tiny_bundle().get_route(), body=body, retries=False, **options
    )
    return response.status, json.loads(response.data)["error"]


def test_server_listens_only_on_loopback_and_releases_ports():
    def get_listening_ports():
        return {
            connection.laddr.port: connection.laddr.ip
            for connection in psutil.Process().net_connections()
            if connection.status == "LISTEN"
        }

    with serving.running(get_tiny_bundle().bundle, grpc_port=0) as server:
        ports = get_port(server.url), get_port(server.grpc_url)
        assert [get_listening_ports()[port].removeprefix("::ffff:") for port in ports] == ["127.0.0.1"] * 2
    assert not get_listening_ports().keys() & ports


@pytest.mark.parametrize("option", ["port", "grpc_port"])
def test_running_names_port_in_use(option):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(RennError, match=f"port {port}: it is already in use"):
            serving.running(get_tiny_bundle().bundle, **{option: port}).__enter__()


def test_rest_rejects_oversized_body_by_content_length(server):
    connection = http.client.HTTPConnection("127.0.0.1", get_port(server.url), timeout=30)
    connection.request(
        "POST", get_tiny_bundle().get_route(), headers={"Content-Length": str(MAX_BODY_SIZE + 1)}
    )
    response = connection.getresponse()
    assert response.status == 413
    assert str(MAX_BODY_SIZE) in json.loads(response.read())["error"]
    connection.close()


def test_rest_limits_chunked_and_compressed_bodies(server):
    assert post(server, iter([b" " * 2**20] * 17))[0] == 413
    assert (
        post(server, gzip.compress(bytes(2 * MAX_BODY_SIZE), 1), headers={"Content-Encoding": "gzip"})[0]
        == 413
    )
    assert post(server, b"not gzip", headers={"Content-Encoding": "gzip"})[0] == 400


def test_rest_rejects_small_body_with_large_cost(server):
    status, error = post(server, json.dumps({"signature_name": "bytes", "instances": [""] * 1000}))
    assert (status, error) == (400, "A request holds at most 32 rows. Received: rows=1000")
    for body in (
        b"[" * 10**5,
        b'{"inputs": ' + b"[" * 200 + b"]" * 200 + b"}",
        b'{"inputs": [1e9999]}',
        b"\xff",
    ):
        assert post(server, body)[0] == 400
    assert post(server, json.dumps({"inputs": [[[10**400] * 64] * 3]}))[0] == 400


@pytest.mark.parametrize(
    ("element", "name"), [(b"[[]]", "arrays"), (b"{}", "objects"), (b'"ab"', "strings"), (b"0.5", "values")]
)
def test_rest_rejects_too_many_elements_before_parsing(server, element, name):
    body = b'{"instances":[' + b",".join([element] * 500_000) + b"]}"
    tracemalloc.start()
    try:
        status, error = post(server, body)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert status == 400
    assert f"Received: {name}=" in error
    assert peak_bytes < 4 * len(body)


def test_rest_accepts_max_rows_of_json_numbers(server):
    instances = [{"features": row} for row in get_tiny_bundle().make_features(wire.MAX_ROWS).tolist()]
    reply = urllib3.request("POST", server.url + get_tiny_bundle().get_route(), json={"instances": instances})
    assert len(reply.json()["predictions"]) == wire.MAX_ROWS


def call_grpc(server, body):
    """Return the error for a message that the server must reject."""
    address = f"127.0.0.1:{get_port(server.grpc_url)}"
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.unary_unary(f"/{protos.SERVICE}/Predict")(body, timeout=30)
    return caught.value


def test_grpc_rejects_oversized_message_before_handler(server, monkeypatch):
    received_sizes = []
    monkeypatch.setattr(
        model_repository.ModelRepository, "check_size", lambda _, size: received_sizes.append(size)
    )
    assert call_grpc(server, bytes(MAX_BODY_SIZE + 1)).code().name == "RESOURCE_EXHAUSTED"
    assert not received_sizes


def test_grpc_rejects_too_many_nested_fields_before_parsing(server):
    request = protos.make_predict_request(
        "tiny", get_tiny_bundle().manifest.version, "bytes", "request", [b""]
    )
    for _ in range(2000):
        request.inputs["request"].tensor_shape.dim.add()
    assert "protobuf fields" in call_grpc(server, request.SerializeToString()).details()


def test_max_rows_defaults_to_production_limit(server):
    assert post(server, make_request_body([b"x"] * 33)) == (
        400,
        "A request holds at most 32 rows. Received: rows=33",
    )
    with serving.running(get_tiny_bundle().bundle, max_rows=40) as larger_server:
        reply = urllib3.request(
            "POST", larger_server.url + get_tiny_bundle().get_route(), body=make_request_body([b"x"] * 40)
        )
    assert len(reply.json()["predictions"]) == 40


def test_flat_parser_matches_json_parser(server):
    flat = make_request_body(
        wire.pack_rows(get_tiny_bundle().make_features(2), get_tiny_bundle().manifest.version)
    )
    bodies = [
        flat,
        flat.replace(b"/", b"\\/"),
        flat[:-30] + flat[-4:],
        flat + b'"}]}',
        make_request_body([b""]),
    ]
    bodies += [flat.replace(b"},{", b"}{"), flat.replace(b"bytes", b"serving_default"), flat[:47] + b"}]}"]
    statuses = []
    for body in bodies:
        fast, parsed = (
            urllib3.request("POST", server.url + get_tiny_bundle().get_route(), body=b)
            for b in (body, b" " + body)
        )
        assert fast.status == parsed.status and (fast.status != 200 or fast.data == parsed.data)
        statuses.append(fast.status)
    assert statuses == [200, 200, 400, 400, 200, 400, 400, 400]


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [
        ("http://127.0.0.1:8000", True),
        ("http://localhost:5173", True),
        ("https://[::1]", True),
        ("https://app.example", False),
        ("http://localhost.app.example", False),
        ("http://127.0.0.1.app.example", False),
        ("null", False),
    ],
)
def test_rest_allows_only_loopback_origins(server, origin, allowed):
    calls = [
        ("OPTIONS", get_tiny_bundle().get_route()),
        ("POST", get_tiny_bundle().get_route()),
        ("GET", "/v1/models/other"),
    ]
    body, headers = make_request_body([b""]), {"Origin": origin}
    replies = [
        urllib3.request(method, server.url + path, body=body, headers=headers) for method, path in calls
    ]
    assert [reply.status for reply in replies] == ([204, 200, 404] if allowed else [403] * 3)
    assert {reply.headers.get("Access-Control-Allow-Origin") for reply in replies} == {
        origin if allowed else None
    }
    assert ("Content-Type" in replies[0].headers.get("Access-Control-Allow-Headers", "")) == allowed


def test_repository_loads_completed_version_and_frees_deleted_version(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(model_repository, "_POLL_SECONDS", 0.01)
    manifest = Manifest.load(get_tiny_bundle().copy(tmp_path))
    versions, graph_bytes = (
        model_repository.ModelRepository(manifest),
        (manifest.saved_model / "saved_model.pb").read_bytes(),
    )
    (directory := manifest.saved_model.with_name("5")).mkdir()
    for file_bytes in (graph_bytes[:1000], graph_bytes[:-1]):
        (directory / "saved_model.pb").write_bytes(file_bytes)
        for _ in range(2):
            with pytest.raises(model_repository.RequestError, match="not found"):
                versions.find_version("tiny", 5)
    assert caplog.text.count("Not serving version 5") == 2
    (directory / "saved_model.pb").write_bytes(graph_bytes)
    graph = weakref.ref(versions.find_version("tiny", 5).servable._session.graph)

    shutil.rmtree(directory)
    deadline = time.monotonic() + 60
    with versions.poll_in_background():
        while graph() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
    assert graph() is None


def wait_for_prediction(client, pixels):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(ServerError):
            return client.predict(pixels, pack=False)
        time.sleep(0.05)
    pytest.fail("The server did not respond within 60 s.")


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_max_body_size_grows_with_larger_version(protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "get_max_body_size", lambda values: 32 * values)  # without its floor of 16 MiB
    small, large = get_tiny_bundle(multi_label=True), get_tiny_bundle()
    bundle = small.copy(tmp_path)
    rows = 4  # 3 kB of float32, where the small model's limit is 2 kB
    with (
        serving.running(bundle, grpc_port=0) as server,
        Client(large.bundle, getattr(server, protocol), retries=0) as client,
    ):
        with pytest.raises(RennError, match=r"larger than .*2048"):
            client.predict(make_images(rows), pack=False)
        shutil.copytree(large.manifest.saved_model, bundle / "server/tiny" / str(large.manifest.version))
        if protocol == "grpc_url":  # its limit rises only once the new version has loaded
            wait_for_prediction(client, make_images(rows))
        assert client.predict(make_images(rows), pack=False).shape == (rows, 4)


def test_grpc_rejects_oversized_or_malformed_message(server):
    def make_request(values):
        return protos.make_predict_request(
            "tiny", get_tiny_bundle().manifest.version, "bytes", "request", values
        )

    short = make_request([b"", b""])
    short.inputs["request"].string_val.pop()
    bodies = [
        make_request([bytes(MAX_BODY_SIZE)]).SerializeToString(),
        short.SerializeToString(),
        b"\xff\xff",
        b"",
    ]
    codes = [call_grpc(server, body).code().name for body in bodies]
    assert codes == ["RESOURCE_EXHAUSTED", *["INVALID_ARGUMENT"] * 3]


def test_max_body_size_fits_one_row_of_any_model():
    values = 16 * 56 * 56 * 256
    assert wire.get_max_body_size(values) > len("-1.2345678901234567e-10, ") * values


@pytest.mark.slow
def test_server_keeps_old_version_until_deleted(tmp_path):
    bundle, pixels = get_tiny_bundle().copy(tmp_path), make_images(3)
    with serving.running(bundle) as server, Client(bundle, server.url) as old:
        before = old.predict(pixels, pack=True)
        export.save_bundle(build_tiny_model(seed=1), bundle, trust_server=True)
        after = Client(bundle, server.url).predict(pixels, pack=True)
        np.testing.assert_allclose(old.predict(pixels, pack=True), before, atol=1e-4)
        shutil.rmtree(old.manifest.saved_model)
        with pytest.raises(RennError, match="Servable not found"):
            old.predict(pixels)
    np.testing.assert_allclose(after, Client(bundle).predict(pixels, pack=True), atol=1e-4)
    assert np.abs(after - before).max() > 0.05


def test_client_rejects_processor_under_other_version_number(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    directory = Manifest.load(bundle).saved_model
    shutil.copytree(directory, directory.with_name("5"))
    with serving.running(bundle) as server:
        edit_manifest(bundle, version=5)
        with pytest.raises(
            RennError, match=f"is version 5, but the server returned version {directory.name}"
        ):
            Client(bundle, server.url).predict(make_images(1))


def test_server_applies_allowlist_to_all_versions(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    directory = Manifest.load(bundle).saved_model
    with serving.running(bundle) as server:
        with edit_graph(bundle, shutil.copytree(directory, directory.with_name("5"))) as meta_graph:
            meta_graph.graph_def.node.add(name="read", op="ReadFile")
        listed = urllib3.request("GET", f"{server.url}/v1/models/tiny").json()["model_version_status"]
        assert [(entry["version"], entry["state"]) for entry in listed] == [
            (directory.name, "AVAILABLE"),
            ("5", "END"),
        ]
    with pytest.raises(RennError, match="ReadFile"):
        serving.running(bundle).__enter__()


def test_server_serves_only_web_directory_without_device_files(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    shutil.rmtree(bundle / "device")
    (bundle / "web").mkdir()
    (bundle / "web/index.html").write_text("<p>page")
    (bundle / "web/runtime.wasm").write_bytes(b"\0asm")
    (bundle / "web/link").symlink_to(bundle / "manifest.json")

    def get(path):
        connection = http.client.HTTPConnection("127.0.0.1", get_port(server.url), timeout=30)
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.headers["Content-Type"], response.read()

    with serving.running(bundle) as server:
        assert get("/") == (200, "text/html", b"<p>page")
        assert get("/runtime.wasm")[1] == "application/wasm"
        for path in (
            "/link",
            "/../manifest.json",
            "/%2e%2e/manifest.json",
            f"/{bundle}/manifest.json",
            "/%00",
        ):
            assert get(path)[0] == 404


def test_server_separates_web_client_port_for_bounded_model(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    with pytest.raises(RennError, match="this bundle has none"):
        serving.running(bundle, page_port=0).__enter__()
    (bundle / "web").mkdir()
    (bundle / "web/index.html").write_text("<p>page")
    edit_manifest(bundle, guarantee=facts.make_noisy_channel_guarantee(8, 4, 15))
    with serving.running(bundle) as server:
        assert urllib3.request("GET", server.page_url).data == b"<p>page"
        assert urllib3.request("GET", server.url).status == 404
        assert urllib3.request("GET", f"{server.page_url}v1/models/tiny").status == 404
