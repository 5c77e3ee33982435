"""What the REST and gRPC transports share: the deadline, the interface and the error messages."""

import abc
import time

from renn_tf.client.errors import ServerError, sanitize_text
from renn_tf.client.manifest import Manifest
from renn_tf.client.transport.endpoint import Endpoint

_NOT_FOUND_DELAY_SECONDS = 1.0  # a server also returns "not found" while a version is loading
_ROW_OVERHEAD_BYTES = 256  # the JSON around a row
_ENVELOPE_BYTES = 65_536  # any envelope or error page


class Deadline:
    """The time at which a call times out, `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def can_wait(self, delay_seconds: float) -> bool:
        """Return True if the deadline is more than `delay_seconds` away."""
        return time.monotonic() + delay_seconds < self._end

    def get_remaining_seconds(self) -> float:
        """Return the remaining seconds, or raise `TimeoutError` if there are none."""
        remaining_seconds = self._end - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        return remaining_seconds


def get_max_reply_size(row_count: int, row_size: int) -> int:
    """Return the maximum size of a reply in bytes: its rows in base64, plus a margin."""
    return row_count * (3 * row_size // 2 + _ROW_OVERHEAD_BYTES) + _ENVELOPE_BYTES


class Transport(abc.ABC):
    """Sends request rows to one version of one model on one server, and returns the reply rows.

    It is thread-safe, and belongs to the process that created it. Connections open on first use.
    """

    def __init__(self, manifest: Manifest, endpoint: Endpoint, max_reply_row_size: int) -> None:
        self.manifest = manifest
        self.endpoint = endpoint
        self.address = endpoint.address
        self.max_reply_row_size = max_reply_row_size

    @abc.abstractmethod
    def serialize(self, rows: list[bytes], signature: str) -> bytes:
        """Return the body of a request."""

    @abc.abstractmethod
    def send(self, body: bytes, row_count: int, deadline: Deadline) -> list[bytes]:
        """Send `body`, which has `row_count` rows, once. Return the reply rows, or raise `ServerError`."""

    @abc.abstractmethod
    def drop_connections(self) -> None:
        """Close the pooled connections, if a stale reply on one could be read for another request."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close the connections."""

    def _make_refused_error(self, status: str, text: str, retry_after: float | None = None) -> ServerError:
        return ServerError(self._format_status(status, text), "refused", retry_after)

    def _make_not_found_error(self, status: str, text: str) -> ServerError:
        remedy = (
            f"This bundle works only with version {self.manifest.version} of {self.manifest.name}. "
            "Serve that version, or use the bundle that the server has."
        )
        return ServerError(
            f"{self._format_status(status, text)}\n{remedy}", "other_version", _NOT_FOUND_DELAY_SECONDS
        )

    def _format_status(self, status: str, text: str) -> str:
        return f"The server at {self.address} returned {status}: {sanitize_text(text)}"

    def _make_unreachable_error(self, cause: str) -> ServerError:
        return ServerError(
            f"Cannot reach the server at {self.address}: {sanitize_text(cause)} "
            "Check the address, or start one with `renn serve BUNDLE`.",
            "unreachable",
            retry_after=0.0,
        )

    def _make_tls_error(self, cause: str) -> ServerError:
        return ServerError(
            f"TLS with {self.address} failed: {sanitize_text(cause)} "
            "Check that the port uses TLS, and pass `ca_file` if the certificate is from a private CA.",
            "unreachable",
        )

    def _make_timeout_error(self, deadline: Deadline) -> ServerError:
        return ServerError(
            f"The server at {self.address} did not respond within {deadline.seconds:g} s, which is the "
            "timeout for all rounds and attempts together.",
            "timeout",
        )

    def _make_oversized_error(self, max_bytes: int) -> ServerError:
        return ServerError(
            f"The reply from {self.address} is too large: over {max_bytes} bytes.", "bad_reply"
        )

    def _make_malformed_error(self, cause: str) -> ServerError:
        return ServerError(
            f"The reply from {self.address} is malformed: {cause}. Is that a TF Serving endpoint?",
            "bad_reply",
        )
