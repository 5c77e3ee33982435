"""An HTTP connection on which DNS, connecting, writing and reading share one deadline.

A socket timeout restarts with every byte, and urllib3's timeouts are socket timeouts. A server that sends its
response slowly, or reads a request slowly, could therefore block a caller indefinitely.
"""

import http.client
import io
import select
import socket
import ssl
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from renn_tf.client.transport.base import Deadline
from renn_tf.client.transport.endpoint import Address


class Response(NamedTuple):
    """An HTTP response. `body` is truncated to one byte more than the caller's `max_bytes`."""

    status: int
    reason: str
    retry_after: str
    body: bytes


class Connection:
    """One keep-alive connection, for one thread at a time. An expired deadline raises `TimeoutError`."""

    def __init__(self, address: Address, ssl_context: ssl.SSLContext | None, deadline: Deadline) -> None:
        host = address.host.strip("[]")
        if ssl_context is None:
            self._http = http.client.HTTPConnection(host, address.port, deadline.get_remaining_seconds())
        else:
            self._http = http.client.HTTPSConnection(
                host, address.port, timeout=deadline.get_remaining_seconds(), context=ssl_context
            )
        _connect(self._http, deadline)
        self._socket: socket.socket = self._http.sock
        self._closed = False

    def post(
        self, path: str, headers: dict[str, str], body: bytes, max_bytes: int, deadline: Deadline
    ) -> Response:
        """Send a request and read its response. The connection is closed unless it is reusable."""
        is_reusable = False
        self._http.sock = _DeadlineSocket(self._socket, deadline)
        try:
            # A server may reject a request and disconnect before reading it all. Its response is still
            # readable.
            with suppress(BrokenPipeError, ConnectionResetError):
                self._http.request("POST", path, body, headers)
            with self._http.getresponse() as response:
                response_body = response.read(max_bytes + 1)
                if response.length and len(response_body) <= max_bytes:
                    raise http.client.IncompleteRead(response_body, response.length)
                is_reusable = response.isclosed() and not response.will_close
            return Response(
                response.status, response.reason, response.headers.get("Retry-After", ""), response_body
            )
        finally:
            if not is_reusable:
                self.close()

    def is_idle(self) -> bool:
        """Return True if the connection is open, and the server has neither closed it nor sent more data."""
        if self._closed:
            return False
        if not hasattr(select, "poll"):  # Windows
            readable, _, _ = select.select([self._socket], [], [], 0)
            return not readable
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def close(self) -> None:
        """Close the socket."""
        self._closed = True
        self._socket.close()


def _connect(connection: http.client.HTTPConnection, deadline: Deadline) -> None:
    """Connect in a separate thread, because a DNS lookup has no timeout."""
    connected: Future[None] = Future()

    def connect() -> None:
        try:
            connection.connect()
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    threading.Thread(target=connect, name="renn-connect", daemon=True).start()
    try:
        connected.result(deadline.get_remaining_seconds())
    except BaseException:
        connected.add_done_callback(lambda _: connection.close())
        raise


class _DeadlineSocket:
    """The socket interface that `http.client` uses. Each send and receive gets the remaining time."""

    def __init__(self, raw_socket: socket.socket, deadline: Deadline) -> None:
        self._socket = raw_socket
        self._deadline = deadline

    def sendall(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            self._socket.settimeout(self._deadline.get_remaining_seconds())
            sent = self._socket.send(unsent)
            unsent = unsent[sent:]

    def recv_into(self, buffer: memoryview) -> int:
        self._socket.settimeout(self._deadline.get_remaining_seconds())
        return self._socket.recv_into(buffer)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_SocketReader(self))

    def close(self) -> None:
        """Do nothing: `http.client` calls this before it reads the last response."""


class _SocketReader(io.RawIOBase):
    def __init__(self, source: _DeadlineSocket) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        return self._source.recv_into(buffer)
