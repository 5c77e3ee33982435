"""TF Serving's gRPC Predict call. It needs the `grpc` extra, and not TensorFlow."""

from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from renn_tf.client import protos, wire
from renn_tf.client.errors import ServerError
from renn_tf.client.manifest import Manifest
from renn_tf.client.transport.base import Deadline, Transport, get_max_reply_size
from renn_tf.client.transport.endpoint import Endpoint

_MAX_MESSAGE_BYTES = 2**31 - 1


class GrpcTransport(Transport):
    """One gRPC channel, with or without TLS."""

    def __init__(self, manifest: Manifest, endpoint: Endpoint, max_reply_row_size: int) -> None:
        super().__init__(manifest, endpoint, max_reply_row_size)
        self._max_reply_size = min(get_max_reply_size(wire.MAX_ROWS, max_reply_row_size), _MAX_MESSAGE_BYTES)
        # Without the scheme, gRPC would read a host named `unix` as the path of a socket.
        target = f"dns:///{self.address.host}:{self.address.port}"
        options = [
            ("grpc.max_receive_message_length", self._max_reply_size),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", 0),
            # By default channels share connections, so a forked child would take its parent's.
            ("grpc.use_local_subchannel_pool", 1),
            # A channel fails every call until it reconnects, by default for up to two minutes.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        if self.address.uses_tls:
            root_certificates = None if endpoint.ca_file is None else Path(endpoint.ca_file).read_bytes()
            self._channel = grpc.secure_channel(
                target, grpc.ssl_channel_credentials(root_certificates), options
            )
        else:
            self._channel = grpc.insecure_channel(target, options)
        self._predict = self._channel.unary_unary(f"/{protos.SERVICE}/Predict")
        self._metadata = [("authorization", endpoint.authorization)] if endpoint.authorization else None

    def serialize(self, rows: list[bytes], signature: str) -> bytes:
        request = protos.make_predict_request(
            self.manifest.name, self.manifest.version, signature, wire.INPUT, rows
        )
        return request.SerializeToString()

    def send(self, body: bytes, row_count: int, deadline: Deadline) -> list[bytes]:
        try:
            response_bytes = self._predict(
                body, timeout=deadline.get_remaining_seconds(), metadata=self._metadata
            )
            outputs = protos.PredictResponse.FromString(response_bytes).outputs
        except TimeoutError as error:
            raise self._make_timeout_error(deadline) from error
        except grpc.RpcError as error:
            raise self._make_status_error(error.code(), error.details() or "", deadline) from error
        except DecodeError as error:
            raise self._make_malformed_error("it is not a PredictResponse") from error
        if wire.OUTPUT not in outputs:
            raise self._make_malformed_error(f"it has no output {wire.OUTPUT!r}")
        return list(outputs[wire.OUTPUT].string_val)

    def drop_connections(self) -> None:
        """Do nothing. Each call has its own stream, so a reply cannot be read for another request."""

    def close(self) -> None:
        self._channel.close()

    def _make_status_error(self, code: grpc.StatusCode, details: str, deadline: Deadline) -> ServerError:
        """Translate a gRPC error. Local and remote failures share codes, so only `details` separates them."""
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._make_timeout_error(deadline)
        if code == grpc.StatusCode.NOT_FOUND:
            return self._make_not_found_error(code.name, details)
        if code == grpc.StatusCode.UNAVAILABLE:
            if "handshake fail" in details.lower():
                return self._make_tls_error(details)
            if "failed to connect" in details or "resolv" in details:
                return self._make_unreachable_error(details.rpartition("last error:")[2])
            return self._make_refused_error(code.name, details, retry_after=0.0)
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            if "larger than max" not in details:
                return self._make_refused_error(code.name, details, retry_after=0.0)
            if "CLIENT" in details:
                return self._make_oversized_error(self._max_reply_size)
        return self._make_refused_error(code.name, details)
