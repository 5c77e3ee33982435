"""TF Serving's REST predict call, with base64 rows."""

import collections
import http.client
import re
import ssl
from contextlib import suppress

import msgspec
import pybase64

from renn_tf.client import wire
from renn_tf.client.errors import ServerError
from renn_tf.client.manifest import Manifest
from renn_tf.client.transport.base import Deadline, Transport, get_max_reply_size
from renn_tf.client.transport.endpoint import Endpoint
from renn_tf.client.transport.http_connection import Connection, Response

_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
_MAX_POOLED_CONNECTIONS = 32
_MAX_ERROR_BODY_BYTES = 4096


class _Row(msgspec.Struct):
    b64: str


class _Reply(msgspec.Struct):
    predictions: list[_Row]


class _ErrorResponse(msgspec.Struct):
    error: str


def make_request_body(rows: list[bytes], signature: str = wire.SIGNATURE) -> bytes:
    """Return the JSON of a request. Base64 needs no escaping, so no JSON encoder has to scan it.

    Example:
        >>> request_body([b"row"])
        b'{"signature_name":"bytes","instances":[{"b64":"cm93"}]}'
    """
    instances = b'"},{"b64":"'.join(map(pybase64.b64encode, rows))
    return b'{"signature_name":"%s","instances":[{"b64":"%s"}]}' % (signature.encode(), instances)


class RestTransport(Transport):
    """HTTP or HTTPS over pooled connections. It follows no redirects, so features reach only this server."""

    def __init__(self, manifest: Manifest, endpoint: Endpoint, max_reply_row_size: int) -> None:
        super().__init__(manifest, endpoint, max_reply_row_size)
        self._path = f"{self.address.prefix}/v1/models/{manifest.name}/versions/{manifest.version}:predict"
        self._headers = {"Content-Type": "application/json"}
        if endpoint.authorization is not None:
            self._headers["Authorization"] = endpoint.authorization
        self._ssl_context = (
            ssl.create_default_context(cafile=endpoint.ca_file) if self.address.uses_tls else None
        )
        self._pool: collections.deque[Connection] = collections.deque()

    def serialize(self, rows: list[bytes], signature: str) -> bytes:
        return make_request_body(rows, signature)

    def send(self, body: bytes, row_count: int, deadline: Deadline) -> list[bytes]:
        max_bytes = get_max_reply_size(row_count, self.max_reply_row_size)
        response = self._post(body, max_bytes, deadline)
        if response.status != 200:
            raise self._make_status_error(response)
        if len(response.body) > max_bytes:
            raise self._make_oversized_error(max_bytes)
        try:
            reply = msgspec.json.decode(response.body, type=_Reply)
            return [pybase64.b64decode(row.b64, validate=True) for row in reply.predictions]
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise self._make_malformed_error("it is not JSON with a list of base64 predictions") from error

    def drop_connections(self) -> None:
        while connection := self._pop_idle_connection():
            connection.close()

    def close(self) -> None:
        self.drop_connections()

    def _post(self, body: bytes, max_bytes: int, deadline: Deadline) -> Response:
        try:
            connection = self._pop_idle_connection() or Connection(self.address, self._ssl_context, deadline)
            response = connection.post(self._path, self._headers, body, max_bytes, deadline)
        except TimeoutError as error:
            # Our deadline's timeout has no errno. The OS's timeout has one, and means a lost connection.
            if error.errno is None:
                raise self._make_timeout_error(deadline) from error
            raise self._make_unreachable_error(str(error.strerror)) from error
        except ssl.SSLEOFError as error:
            raise self._make_unreachable_error("the connection was interrupted") from error
        except ssl.SSLError as error:
            raise self._make_tls_error(getattr(error, "verify_message", None) or str(error)) from error
        except (http.client.HTTPException, ValueError) as error:
            raise self._make_unreachable_error(
                "the connection was interrupted, or the port does not serve HTTP"
            ) from error
        except OSError as error:
            raise self._make_unreachable_error(error.strerror or str(error)) from error
        if len(self._pool) < _MAX_POOLED_CONNECTIONS:
            self._pool.append(connection)
        else:
            connection.close()
        return response

    def _pop_idle_connection(self) -> Connection | None:
        with suppress(IndexError):  # the pool is empty
            while True:
                connection = self._pool.pop()
                if connection.is_idle():
                    return connection
                connection.close()
        return None

    def _make_status_error(self, response: Response) -> ServerError:
        status = str(response.status)
        text = _parse_error_text(response.body).strip() or response.reason
        if response.status == 404:
            return self._make_not_found_error(status, text)
        if response.status not in _TRANSIENT_STATUSES:
            return self._make_refused_error(status, text)
        retry_after = float(response.retry_after) if response.retry_after.isdecimal() else 0.0
        return self._make_refused_error(status, text, retry_after=retry_after)


def _parse_error_text(body: bytes) -> str:
    """Return TF Serving's message, or the text of a proxy's HTML error page."""
    try:
        return msgspec.json.decode(body, type=_ErrorResponse).error
    except msgspec.DecodeError, ValueError, RecursionError:
        html = body[:_MAX_ERROR_BODY_BYTES].decode(errors="replace")
        return re.sub(r"<[^<>]*>", " ", html)
