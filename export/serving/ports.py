"""Bind loopback ports, and describe a server's endpoints."""

import errno
import os
import socket
from dataclasses import dataclass

from renn_tf.errors import RennError

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Endpoints:
    """The server URLs for a `Client`, and the URL of the web client if one is served."""

    url: str
    grpc_url: str | None
    page_url: str | None

    @classmethod
    def from_ports(cls, port: int, grpc_port: int | None, page_port: int | None = None) -> Endpoints:
        """Return the loopback URLs of these ports."""
        return cls(
            url=f"http://{HOST}:{port}",
            grpc_url=None if grpc_port is None else f"grpc://{HOST}:{grpc_port}",
            page_url=None if page_port is None else f"http://{HOST}:{page_port}/",
        )


def get_port(listener: socket.socket) -> int:
    """Return the port that a socket listens on."""
    _, port = listener.getsockname()
    return port


def listen(port: int) -> socket.socket:
    """Return a socket that listens on loopback. Port 0 takes any free port."""
    if not 0 <= port <= 65_535:
        raise RennError(f"A port must be in [0, 65535]. Received: port={port}")
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = "it is already in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise RennError(f"Cannot listen on port {port}: {cause}. Choose another, or 0 for any.") from error
