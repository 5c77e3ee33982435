"""The exported nginx.conf under a real nginx. Only its ports and directories are changed."""

import getpass
import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import pytest

from renn_tf._utils.files import write_text
from renn_tf.client import Client, wire
from renn_tf.client.transport.rest import make_request_body
from renn_tf.errors import RennError
from renn_tf.export import serving
from renn_tf.export.deploy import write_deployment
from tests.methods.masked import networks as masked
from tests.server_helpers import (
    get_certificate_directory,
    get_tiny_bundle,
    make_images,
    reserve_closed_port,
    run_scripted_server,
)

pytestmark = pytest.mark.tools

FLAT_BODY = make_request_body([b"row"])


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def edit_nginx_config(bundle, old, new):
    """Change nginx.conf as editors do: by renaming another file over it."""
    text = (bundle / "deploy/nginx.conf").read_text()
    assert old in text
    write_text(bundle / "deploy/nginx.conf", text.replace(old, new))


@contextmanager
def run_nginx(bundle, upstream, **environment):
    """Start nginx as the containers do, through run-nginx.sh."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    assert shutil.which("nginx", path=path), "These tests need nginx: apt-get install nginx"
    shutil.copytree(get_certificate_directory(), bundle / "deploy/tls")
    with reserve_closed_port() as port:
        edit_nginx_config(bundle, "/tmp/", f"{bundle}/")
    edit_nginx_config(bundle, "listen 8443", f"listen 127.0.0.1:{port}")
    edit_nginx_config(bundle, "127.0.0.1:8501", upstream.removeprefix("http://"))
    edit_nginx_config(bundle, "worker_processes auto;", f"worker_processes 2; user {getpass.getuser()};")
    if (bundle / "web").exists():
        edit_nginx_config(bundle, "/srv/web", f"{bundle}/web")
    environment |= {"PATH": path, "TMPDIR": str(bundle), "WATCH_SECONDS": "0.1"}
    with subprocess.Popen(["sh", bundle / "deploy/run-nginx.sh"], env=environment) as process:
        try:
            wait_until(lambda: process.poll() is not None or (bundle / "nginx.pid").exists())
            assert process.poll() is None
            yield port
        finally:
            process.terminate()


@pytest.fixture
def bundle(tmp_path):
    return get_tiny_bundle().copy(tmp_path)


def connect(port):
    context = ssl.create_default_context(cafile=get_certificate_directory() / "tls.crt")
    return http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)


def send_request(connection, method, path, body=None, **headers):
    connection.request(method, path, body, {name.replace("_", "-"): v for name, v in headers.items()})
    response = connection.getresponse()
    response.content = response.read()
    return response


def test_client_predicts_through_tls_and_verifies_certificate(bundle):
    with serving.running(bundle) as server, run_nginx(bundle, server.url) as port:
        url = f"https://127.0.0.1:{port}"
        with Client(bundle, url, ca_file=get_certificate_directory() / "tls.crt") as client:
            scores = client.predict(make_images(3), pack=True)
        with pytest.raises(RennError, match=r"TLS with .* failed: self.signed certificate"):
            Client(bundle, url).predict(make_images(1))
        with pytest.raises(RennError, match="plain HTTP request was sent to HTTPS port"):
            Client(bundle, f"http://127.0.0.1:{port}").predict(make_images(1))
    np.testing.assert_allclose(scores, Client(bundle).predict(make_images(3), pack=True), atol=1e-4)


def test_nginx_serves_masked_rounds_without_web_client(tmp_path):
    report, pixels = masked.get_export_report(), masked.make_images(2)
    with ExitStack() as stack:
        ports = []
        for operator in "ab":
            bundle = shutil.copytree(report.path, tmp_path / operator)
            (bundle / "web").mkdir()
            write_deployment(bundle, report.manifest, "https://app.example")
            shutil.rmtree(bundle / "web")
            ports.append(
                stack.enter_context(run_nginx(bundle, stack.enter_context(serving.running(bundle)).url))
            )
        urls = [f"https://127.0.0.1:{port}" for port in ports]
        with Client(report.path, urls, ca_file=get_certificate_directory() / "tls.crt", retries=0) as client:
            np.testing.assert_allclose(client.predict(pixels), Client(report.path).predict(pixels), atol=1e-6)
    texts = {file.name: file.read_text() for file in (bundle / "deploy").glob("*.*")}
    assert not any("/srv/web" in text for text in texts.values())
    assert "must not share a host, a CDN, a load balancer or logs" in texts["README.md"]
    assert f"rate={50 * report.manifest.rounds}r/s" in texts["nginx.conf"]


def test_nginx_forwards_only_predict_and_status(bundle):
    forwarded = [
        ("GET", "/v1/models/tiny"),
        ("GET", "/v1/models/tiny/versions/12"),
        ("POST", "/v1/models/tiny:predict"),
        ("POST", "/v1/models/tiny/versions/12:predict"),
        ("POST", "/monitoring/../v1/models/tiny:predict?x=1"),
    ]
    rejected = {
        ("GET", "/"): 404,
        ("GET", "/v1/models/tiny/metadata"): 404,
        ("GET", "/v1/models/other"): 404,
        ("GET", "/v1/models/tiny%0A"): 404,
        ("GET", "/monitoring/prometheus/metrics"): 404,
        ("GET", "/errors/413"): 404,
        ("GET", "/nowhere"): 404,
        ("OPTIONS", "/v1/models/tiny:predict"): 405,
        ("POST", "/v1/models/tiny:classify"): 404,
        ("POST", "/v1/models/tiny/labels/x:predict"): 404,
        ("GET", "/v1/models/tiny:predict"): 405,
        ("DELETE", "/v1/models/tiny"): 405,
    }
    with run_scripted_server(*[(200, b"{}")] * 20) as server, run_nginx(bundle, server.url) as port:
        connection = connect(port)
        assert {call: send_request(connection, *call).status for call in rejected} == rejected
        assert send_request(connection, *forwarded[2], b"x", Content_Encoding="gzip").status == 415
        assert not server.requests
        for method, path in forwarded:
            body = FLAT_BODY if method == "POST" else None
            assert send_request(connection, method, path, body, Authorization="Bearer abc").status == 200
    paths = [path for _, path in forwarded[:4]]
    assert [request["path"] for request in server.requests] == [*paths, paths[2]]
    assert not any("Authorization" in request["headers"] for request in server.requests)


def test_nginx_rejects_oversized_body_by_content_length(bundle):
    limit = wire.get_max_body_size(3 * get_tiny_bundle().manifest.feature_size)
    largest = FLAT_BODY.replace(b"cm93", b"A" * (limit - len(FLAT_BODY) + 4))
    with run_scripted_server((200, b"{}")) as server, run_nginx(bundle, server.url) as port:
        response = send_request(
            connect(port), "POST", get_tiny_bundle().get_route(), Content_Length=limit + 1
        )
        assert send_request(connect(port), "POST", get_tiny_bundle().get_route(), largest).status == 200
    assert server.requests[0]["body"] == largest
    assert response.status == 413
    assert str(limit) in json.loads(response.content)["error"]


def test_nginx_forwards_only_flat_base64_body(bundle):
    rows = [{"b64": "ab/+cd=="}] * wire.MAX_ROWS
    forwarded = [
        FLAT_BODY,
        FLAT_BODY.replace(b"bytes", b"bytes_12"),
        FLAT_BODY.replace(b"cm93", b"a\\/b\\u003d"),
        json.dumps({"instances": rows, "signature_name": "bytes"}, indent=2).encode(),
        json.dumps({"signature_name": "bytes", "inputs": rows}).encode(),
    ]
    deep = b"[" * 10**6
    rejected = [
        b"",
        b'{"instances":' + deep,
        FLAT_BODY + deep,
        FLAT_BODY + b"\n" + deep,
        deep + b"\n" + FLAT_BODY,
        FLAT_BODY[:-1] + b',"more":' + deep,
        FLAT_BODY.replace(b"cm93", b'\\"},{"b64":"'),
        FLAT_BODY.replace(b"cm93", b"[["),
        FLAT_BODY.replace(b"bytes", b"serving_default"),
        make_request_body([b"row"] * (wire.MAX_ROWS + 1)),
    ]
    with run_scripted_server(*[(200, b"{}")] * 20) as server, run_nginx(bundle, server.url) as port:
        connection = connect(port)
        for body in rejected:
            for sent in (body, iter([body])):  # with a length, and in chunks
                reply = send_request(connection, "POST", get_tiny_bundle().get_route(), sent)
                assert reply.status == 400 and "flat form" in json.loads(reply.content)["error"]
        assert send_request(connect(port), "GET", "/v1/models/tiny", deep[:1000]).status == 413
        for body in (*forwarded, iter([FLAT_BODY[:9], FLAT_BODY[9:]])):
            assert send_request(connection, "POST", get_tiny_bundle().get_route(), body).status == 200
    assert [request["body"] for request in server.requests] == [*forwarded, FLAT_BODY]


def test_run_nginx_reloads_edited_config(bundle):
    def get_status():
        with suppress(
            ConnectionError, ssl.SSLError
        ):  # a worker that is being replaced may close the connection
            return send_request(
                connect(port), "POST", get_tiny_bundle().get_route(), b'{"instances": [[1]]}'
            ).status

    with run_scripted_server(*[(200, b"{}")] * 10**4) as server, run_nginx(bundle, server.url) as port:
        assert get_status() == 400
        text = (bundle / "deploy/nginx.conf").read_text()
        edit_nginx_config(bundle, re.search(r"delete this block.*\n(.*\n.*\n.*\n)", text)[1], "")
        wait_until(lambda: get_status() == 200)
        edit_nginx_config(
            bundle, "ssl_protocols", 'auth_basic "closed"; auth_basic_user_file /dev/null; ssl_protocols'
        )
        wait_until(lambda: get_status() == 401)


def test_run_nginx_resolves_serving_host_and_survives_restart(bundle):
    with socket.socket() as listener:
        listener.bind(("127.0.0.2", 0))
        with run_nginx(bundle, f"127.0.0.1:{listener.getsockname()[1]}", SERVING_HOST="127.0.0.2") as port:
            assert send_request(connect(port), "GET", "/v1/models/tiny").status == 503
            listener.listen()
            listener.settimeout(30)
            (connection := connect(port)).request("GET", "/v1/models/tiny")
            with listener.accept()[0] as upstream:
                upstream.recv(4096)
                upstream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
                assert connection.getresponse().status == 200


def test_nginx_sheds_overload_with_503(bundle):
    edit_nginx_config(bundle, "max_conns=64", "max_conns=3")
    released = threading.Event()

    def reply_when_released(handler):
        released.wait(60)
        handler.reply(200, b"{}")

    def call():
        return send_request(connect(port), "POST", get_tiny_bundle().get_route(), FLAT_BODY)

    with (
        run_scripted_server(*[reply_when_released] * 4) as server,
        run_nginx(bundle, server.url) as port,
        ThreadPoolExecutor(3) as pool,
    ):
        pending = [pool.submit(call) for _ in range(3)]
        wait_until(lambda: len(server.requests) == 3)
        shed = call()
        released.set()
        assert [reply.result().status for reply in pending] + [call().status] == [200] * 4
    assert (shed.status, shed.headers["Retry-After"], len(server.requests)) == (503, "1", 4)


def test_nginx_limits_large_bodies_per_address(bundle):
    with (
        run_scripted_server((200, b"{}")) as server,
        run_nginx(bundle, server.url) as port,
        ExitStack() as stack,
    ):
        statuses = []
        for _ in range(17):
            connection = stack.enter_context(closing(connect(port)))
            connection.request(
                "POST",
                get_tiny_bundle().get_route(),
                headers={"Content-Length": 10**7, "Expect": "100-continue"},
            )
            statuses.append(int(connection.sock.recv(4096).split()[1]))
        assert statuses == [100] * 16 + [429]
        assert send_request(connect(port), "POST", get_tiny_bundle().get_route(), FLAT_BODY).status == 200


def test_nginx_adds_cors_headers_to_replies_and_errors(bundle):
    write_deployment(bundle, get_tiny_bundle().manifest, "https://App.example:443/")
    with run_scripted_server((200, b"{}"), (404, b"{}")) as server, run_nginx(bundle, server.url) as port:
        calls = [("OPTIONS", None), ("POST", FLAT_BODY), ("POST", FLAT_BODY), ("POST", b"[]"), ("GET", None)]
        replies = [
            send_request(
                connect(port), method, get_tiny_bundle().get_route(), body, Origin="https://other.example"
            )
            for method, body in calls
        ]
    assert [reply.status for reply in replies] == [204, 200, 404, 400, 405]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {"https://app.example"}
    assert "Content-Type" in replies[0].headers["Access-Control-Allow-Headers"]


def test_nginx_limits_request_rate(bundle):
    # A slow machine might never reach the real rate, so this lowers it and leaves the burst.
    edit_nginx_config(bundle, "rate=50r/s", "rate=1r/m")
    with run_scripted_server(*[(200, b"{}")] * 120) as server, run_nginx(bundle, server.url) as port:
        connection = connect(port)
        connection.connect()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = [send_request(connection, "GET", "/v1/models/tiny") for _ in range(120)]
    assert [reply.status for reply in replies[:100] + replies[-1:]] == [200] * 100 + [429]
    assert replies[-1].headers["Retry-After"] == "1"


def test_nginx_serves_only_web_directory(bundle):
    (bundle / "web").mkdir()
    (bundle / "web/index.html").write_text("<p>page")
    (bundle / "web/runtime.wasm").write_bytes(b"\0asm")
    (bundle / "web/link").symlink_to(bundle / "manifest.json")
    write_deployment(bundle, get_tiny_bundle().manifest)
    with run_scripted_server((200, b"{}")) as server, run_nginx(bundle, server.url) as port:
        assert send_request(connect(port), "GET", "/").content == b"<p>page"
        assert (
            send_request(connect(port), "GET", "/runtime.wasm").headers["Content-Type"] == "application/wasm"
        )
        assert send_request(connect(port), "POST", get_tiny_bundle().get_route(), FLAT_BODY).status == 200
        for path in ("/link", "/../manifest.json", "/v1/models/tiny/metadata"):
            assert send_request(connect(port), "GET", path).status >= 400
