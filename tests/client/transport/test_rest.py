import socket
import struct
import threading
import types

import numpy as np
import pytest

from renn_tf.client import Client
from renn_tf.client.transport import server_pool
from renn_tf.client.transport.base import Deadline
from renn_tf.client.transport.endpoint import Address
from renn_tf.client.transport.http_connection import Connection
from renn_tf.errors import RennError
from tests.server_helpers import (
    get_tiny_bundle,
    make_images,
    make_reply_body,
    reserve_closed_port,
    run_scripted_server,
)


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Record the backoff delays, and skip them."""
    recorded_delays = []
    monkeypatch.setattr(server_pool, "time", types.SimpleNamespace(sleep=recorded_delays.append))
    return recorded_delays


def get_error_message(server, **options):
    with (
        Client(get_tiny_bundle().bundle, server.url, **options) as client,
        pytest.raises(RennError) as caught,
    ):
        client.predict(make_images(2))
    message = str(caught.value)
    assert len(message.splitlines()) <= 2
    assert len(message) < 600
    return message


def disconnect(handler):
    handler.close_connection = True


def send_truncated_body(handler):
    handler.reply(200, b'{"predictions"', {"Content-Length": 500})
    disconnect(handler)


def test_retry_resends_identical_bytes_with_backoff(delays):
    script = [
        (503, b""),
        disconnect,
        send_truncated_body,
        (429, b"", {"Retry-After": 2}),
        (502, b"", {"Retry-After": 9999}),
    ]
    with (
        run_scripted_server(*script) as server,
        Client(get_tiny_bundle().bundle, server.url, retries=5) as client,
    ):
        assert client.predict(make_images(2)).shape == (2, 4)
    assert len(server.requests) == 6
    assert len({request["body"] for request in server.requests}) == 1
    assert delays[0] <= delays[1] <= delays[2] < 1
    assert delays[3:] == [2, 5]


def test_not_found_is_retried_with_same_bytes():
    missing = (404, b'{"error": "Servable not found"}')
    with run_scripted_server(missing, missing) as server:
        assert "works only with version" in get_error_message(server, retries=0)
        Client(get_tiny_bundle().bundle, server.url).predict(make_images(1))
    assert server.requests[1]["body"] == server.requests[2]["body"]


def test_retries_are_bounded():
    with run_scripted_server(*[(503, b'{"error": "The queue is full"}')] * 9) as server:
        assert "503: The queue is full. Tried 3 times." in get_error_message(server, retries=2)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ((400, b'{"error": "Bad shape [3]"}'), "400: Bad shape [3]."),
        ((403, b"<html><h1>Go\r\naway</h1></html>"), "403: Go away."),
        ((400, b""), "400: Bad Request."),
        ((500, b'{"error": "\\u001b[2Jgone"}'), r"500: \x1b[2Jgone."),
        ((500, b"\xff" + b"x" * 10**6), "xxx..."),
        ((307, b"", {"Location": "/elsewhere"}), "307"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_permanent_error_quotes_server_and_is_not_retried(step, expected):
    with run_scripted_server(step) as server:
        assert expected in get_error_message(server)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "body",
    [b"", b"<html>", b"[]", b"[" * 60_000, b'{"predictions": [[1.5]]}', b'{"predictions": [{"b64": "!"}]}'],
    ids=range(6),
)
def test_malformed_response_body_is_rejected(body):
    with run_scripted_server((200, body)) as server:
        assert "is malformed" in get_error_message(server)


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda rows: rows[:1], "1 rows for 2 sent"),
        (lambda rows: [row[:-4] for row in rows], "a row has 88 bytes, not 92"),
        (lambda rows: [b"XX" + row[2:] for row in rows], "no valid header"),
        (lambda rows: [row[:-4] + struct.pack("<f", np.nan) for row in rows], "corrupted"),
        (lambda rows: [row[:4] + struct.pack("<f", np.inf) + row[8:] for row in rows], "corrupted"),
        (lambda rows: [row[:8] + struct.pack("<q", 7) + row[16:] for row in rows], "returned version 7"),
        (lambda rows: [row[:3] + b"\x09" + row[4:16] for row in rows], "status 9"),
    ],
)
def test_invalid_reply_row_is_rejected(corrupt, expected):
    with run_scripted_server(
        lambda handler: handler.reply(200, make_reply_body(corrupt(handler.compute_correct_rows())))
    ) as server:
        assert expected in get_error_message(server, retries=0)


def test_oversized_response_is_rejected_and_client_recovers():
    def send_endless_body(handler):
        handler.reply(200, b"", {"Content-Length": 10**12})
        disconnect(handler)
        while True:
            handler.wfile.write(b" " * 65_536)

    with (
        run_scripted_server(send_endless_body) as server,
        Client(get_tiny_bundle().bundle, server.url) as client,
    ):
        with pytest.raises(RennError, match="too large"):
            client.predict(make_images(1))
        assert client.predict(make_images(1)).shape == (1, 4)


def test_unreachable_error_names_address():
    with reserve_closed_port() as port:
        message = get_error_message(types.SimpleNamespace(url=f"http://127.0.0.1:{port}"))
    assert message.startswith(f"Cannot reach the server at http://127.0.0.1:{port}: Connection refused.")


def test_request_has_authorization_and_path_prefix():
    with run_scripted_server() as server:
        Client(get_tiny_bundle().bundle, f"{server.url}/team/", authorization="Bearer abc").predict(
            make_images(1)
        )
    assert server.requests[0]["headers"]["Authorization"] == "Bearer abc"
    assert server.requests[0]["path"] == f"/team{get_tiny_bundle().get_route()}"


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        ("127.0.0.1:{}", {}, "form http://HOST:PORT"),
        ("ftp://127.0.0.1:{}", {}, "must have the form"),
        ("http://127.0.0.1:{}999999", {}, "must have the form"),
        ("http://127.0.0.1:{}/v1/models/tiny:predict", {}, "without the model's route"),
        ("http://me:secret@127.0.0.1:{}", {}, "must not contain a user"),
        ("http://127.0.0.1:{}", {"authorization": "secret\r\nX: y"}, "one line of ASCII"),
        ("http://127.0.0.1:{}", {"ca_file": __file__}, "has no TLS"),
        ("https://127.0.0.1:{}", {"ca_file": __file__}, "Cannot read PEM certificates"),
        ("http://127.0.0.1:{}", {"timeout": float("nan")}, "`timeout` must be"),
        ("http://127.0.0.1:{}", {"retries": -1}, "retries"),
        ("http://127.0.0.1:{}", {"payload": "int9"}, "Did you mean 'int8'"),
    ],
)
def test_client_rejects_invalid_settings_without_leaking_credentials(url, options, expected):
    with reserve_closed_port() as port, pytest.raises(RennError, match=expected) as caught:
        Client(get_tiny_bundle().bundle, url.format(port), **options)
    assert "secret" not in str(caught.value)


def test_connection_write_times_out_at_deadline():
    with socket.create_server(("127.0.0.1", 0)) as listener:  # it accepts, and never reads
        address = Address.parse(f"http://127.0.0.1:{listener.getsockname()[1]}")
        connection = Connection(address, None, Deadline(60))
        with pytest.raises(TimeoutError):
            connection.post("/", {}, bytes(32 * 2**20), 100, Deadline(0.2))
    assert not connection.is_idle()


def test_dns_lookup_times_out_at_deadline(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: released.wait(60) and [])
    with reserve_closed_port() as port:
        message = get_error_message(types.SimpleNamespace(url=f"http://localhost:{port}"), timeout=0.2)
    released.set()
    assert "did not respond within 0.2 s" in message


def test_pooled_connection_closed_by_server_consumes_no_retry():
    closed = threading.Event()

    def respond_and_disconnect(handler):
        handler.reply(200, make_reply_body(handler.compute_correct_rows()))
        handler.connection.shutdown(socket.SHUT_RDWR)
        closed.set()

    with (
        run_scripted_server(respond_and_disconnect) as server,
        Client(get_tiny_bundle().bundle, server.url, retries=0) as client,
    ):
        client.predict(make_images(1))
        closed.wait(60)
        assert client.predict(make_images(1)).shape == (1, 4)


def test_connection_is_dropped_after_mismatched_reply():
    def respond_in_reverse_order(handler):
        handler.reply(200, make_reply_body(handler.compute_correct_rows()[::-1]))

    with (
        run_scripted_server(respond_in_reverse_order) as server,
        Client(get_tiny_bundle().bundle, server.url) as client,
    ):
        client.predict(make_images(2))
    assert len({request["peer"] for request in server.requests}) == 2
