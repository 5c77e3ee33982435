import socket

import pytest


@pytest.fixture
def offline(monkeypatch):
    """Route every request to a loopback port that the test has bound, and that accepts no connection."""
    with socket.socket() as proxy_socket:
        proxy_socket.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy_socket.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield proxy_socket
