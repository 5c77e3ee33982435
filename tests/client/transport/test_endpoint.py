"""Server settings that are rejected before any connection, and per-server certificates."""

import ssl
from contextlib import ExitStack

import pytest

from renn_tf import RennError
from renn_tf.client import Client
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.transport.endpoint import Address, parse_endpoints, parse_servers
from tests.conformance.mock_server import run_mock_server
from tests.methods.masked import networks
from tests.server_helpers import get_certificate_directory, get_tiny_bundle, make_images, reserve_closed_port


@pytest.mark.parametrize("scheme", ["http", "grpc"])
@pytest.mark.parametrize("host", ["a.example", "192.0.2.1", "[2001:db8::1]", "0.0.0.0", "localhost.example"])
def test_parse_servers_rejects_plaintext_except_on_loopback(scheme, host):
    with pytest.raises(RennError, match="has no TLS"):
        parse_servers(f"{scheme}://{host}:8501", 1)  # this only parses the URL
    assert parse_servers(f"{scheme}s://{host}:8501", 1)[0].uses_tls


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]"])
def test_address_recognizes_loopback_spellings(host):
    assert parse_servers(f"http://{host}:8501", 1)[0].is_loopback


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_client_rejects_plaintext_except_on_loopback(scheme, monkeypatch):
    monkeypatch.setattr(Address, "is_loopback", False)
    with reserve_closed_port() as port, pytest.raises(RennError, match="has no TLS"):
        Client(get_tiny_bundle().bundle, f"{scheme}://127.0.0.1:{port}").predict(make_images(1))


def test_endpoint_repr_omits_authorization():
    assert "secret" not in repr(parse_endpoints("http://127.0.0.1:1", 1, "Bearer secret", None))


@pytest.mark.tools
def test_client_verifies_each_server_against_its_own_ca():
    report = networks.get_export_report()
    processor = LocalProcessor(report.path)
    first, second = (get_certificate_directory(owner) / "tls.crt" for owner in ("first", "second"))
    with ExitStack() as stack:
        urls = []
        for file in (first, second):
            ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            ssl_context.load_cert_chain(file, file.with_suffix(".key"))
            urls.append(stack.enter_context(run_mock_server(report.manifest, processor, [], ssl_context)).url)

        def predict(ca_file):
            with Client(report.path, urls, ca_file=ca_file) as client:
                return client.predict(networks.make_images(1))

        assert predict([first, second]).shape == (1, 4)
        for wrong_ca_file in ([second, first], first, [first, None]):
            with pytest.raises(RennError, match=r"TLS with .* failed"):
                predict(wrong_ca_file)
        with pytest.raises(RennError, match=r"one for each of the 2\. Received: 3"):
            predict([first, second, first])
