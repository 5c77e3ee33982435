"""A bundle's servers, local or remote. Each gets only its own components of a round."""

import random
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from renn_tf.client import wire
from renn_tf.client.codec import Codec
from renn_tf.client.errors import ServerError
from renn_tf.client.manifest import Manifest
from renn_tf.client.process_local import ProcessLocal
from renn_tf.client.transport.base import Deadline, Transport
from renn_tf.client.transport.endpoint import Endpoint
from renn_tf.client.transport.rest import RestTransport
from renn_tf.errors import RennError

_MAX_CONCURRENT_CALLS = 32
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
_MAX_DOUBLINGS = 10


class LocalServers:
    """Runs every server in this process, with the same serialization and checks. It loads TensorFlow."""

    def __init__(self, manifest: Manifest, codecs: list[Codec]) -> None:
        from renn_tf.client.local_processor import LocalProcessor

        self._server_count = manifest.servers
        self._codecs = codecs
        self._processor = LocalProcessor(manifest.root)

    def process(self, features: np.ndarray, round_index: int, deadline: Deadline) -> np.ndarray:
        """Turn a round's features `(batch, d, n)` into its replies `(batch, d, m)`."""
        codec = self._codecs[round_index]
        replies = []
        for components in np.split(features, self._server_count, axis=1):
            rows = codec.pack(components)
            replies.append(codec.read(rows, self._processor.exchange(rows, round_index)))
        return np.concatenate(replies, axis=1)

    def close(self) -> None:
        """Do nothing, since there is no connection."""


class RemoteServers:
    """Calls the servers concurrently. Server j gets only component group j, and there is no failover."""

    def __init__(
        self, manifest: Manifest, codecs: list[Codec], endpoints: list[Endpoint], retries: int
    ) -> None:
        self._codecs = codecs
        self._retries = retries
        transport_classes = [_get_transport_class(endpoint) for endpoint in endpoints]
        max_reply_row_size = max((codec.reply_size for codec in codecs), default=0)

        def create_transports() -> list[Transport]:
            pairs = zip(transport_classes, endpoints, strict=True)
            return [
                transport_class(manifest, endpoint, max_reply_row_size) for transport_class, endpoint in pairs
            ]

        self._transports = ProcessLocal(create_transports)
        self._executor = ProcessLocal(lambda: ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "renn-client"))

    def process(self, features: np.ndarray, round_index: int, deadline: Deadline) -> np.ndarray:
        """Send a round's features `(batch, d, n)`, and return the validated replies `(batch, d, m)`."""
        codec = self._codecs[round_index]
        transports = self._transports.get()
        # Serialize every request before sending any, so that one invalid share blocks all of them.
        requests = [codec.pack(components) for components in np.split(features, len(transports), axis=1)]

        def call_server(server_index: int) -> np.ndarray:
            return self._send_with_retries(transports[server_index], codec, requests[server_index], deadline)

        futures = [
            self._executor.get().submit(call_server, server_index)
            for server_index in range(1, len(transports))
        ]
        try:
            replies = [call_server(0), *(future.result() for future in futures)]
        except Exception:
            wait(futures)  # so that nothing is still being sent once the call has failed
            raise
        return np.concatenate(replies, axis=1)

    def close(self) -> None:
        """Close this process's connections."""
        executor = self._executor.take()
        if executor is not None:
            executor.shutdown()
        for transport in self._transports.take() or []:
            transport.close()

    def _send_with_retries(
        self, transport: Transport, codec: Codec, rows: list[bytes], deadline: Deadline
    ) -> np.ndarray:
        """Retry until a reply is valid. Every attempt sends the same bytes, so it leaks nothing new."""
        body = transport.serialize(rows, wire.get_signature_name(codec.round_index))
        attempt_count = 0
        while True:
            attempt_count += 1
            try:
                replies = transport.send(body, len(rows), deadline)
                return _read_replies(transport, codec, rows, replies)
            except ServerError as error:
                if error.retry_after is None:
                    raise
                delay = _compute_backoff(attempt_count, error.retry_after)
                if attempt_count > self._retries or not deadline.can_wait(delay):
                    summary = f" Tried {attempt_count} times." if attempt_count > 1 else ""
                    raise ServerError(f"{error}{summary}", error.reason, error.retry_after) from error
                time.sleep(delay)


def _read_replies(
    transport: Transport, codec: Codec, requests: list[bytes], replies: list[bytes]
) -> np.ndarray:
    try:
        return codec.read(requests, replies)
    except ServerError as error:
        transport.drop_connections()
        message = f"{transport.address}: {error}"
        raise ServerError(message, error.reason, error.retry_after, error.indices) from None


def _compute_backoff(attempt_count: int, retry_after: float) -> float:
    """Return the delay in seconds: exponential, with jitter so that clients do not retry together."""
    max_backoff = _INITIAL_BACKOFF_SECONDS * 2 ** min(attempt_count - 1, _MAX_DOUBLINGS)
    backoff = max_backoff * random.SystemRandom().uniform(0.5, 1)
    return min(max(backoff, retry_after), _MAX_BACKOFF_SECONDS)


def _get_transport_class(endpoint: Endpoint) -> type[Transport]:
    if not endpoint.address.is_grpc:
        return RestTransport
    try:
        from renn_tf.client.transport.grpc import GrpcTransport
    except ModuleNotFoundError as error:
        raise RennError("gRPC needs an extra: pip install 'renn-tf[grpc]'.") from error
    return GrpcTransport
