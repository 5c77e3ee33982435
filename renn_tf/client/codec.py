"""Serialize one server's features in one round as request rows, and validate and parse its replies."""

import numpy as np

from renn_tf.client import receipts, wire
from renn_tf.client.manifest import Manifest
from renn_tf.errors import RennError


def check_payload(manifest: Manifest, payload: str) -> None:
    """Raise `RennError` unless the bundle's features can be sent as `payload`."""
    wire.get_payload_code(payload)
    if payload == "float32":
        return
    if not manifest.rounds:
        raise RennError(f"This bundle sends nothing, so omit `payload`. Received: payload={payload}")
    manifest.feature_encoding.get_payload_code(payload)


class Codec:
    """The serializer and parser of the rows of one round, for one server.

    Attributes:
        request_size: The bytes in a request row, before base64.
        reply_size: The bytes in a reply row, with its receipt.

    Example:
        >>> codec = Codec(Manifest.load("bounded-bundle"), 0, "int8")
        >>> requests = codec.pack(np.ones((2, codec.manifest.d, codec.manifest.feature_size)))
        >>> len(requests[0]) == codec.request_size
        True
    """

    def __init__(self, manifest: Manifest, round_index: int, payload: str = "float32") -> None:
        check_payload(manifest, payload)
        self.manifest = manifest
        self.round_index = round_index
        self._payload = payload
        self._encoding = manifest.feature_encoding
        self._payload_code = self._encoding.get_payload_code(payload)
        # The server of a legacy format sends no receipt.
        self._fingerprint = None if manifest.fingerprints is None else manifest.fingerprints[round_index]

        shapes = manifest.round_shapes[round_index]
        component_count = manifest.d // manifest.servers
        self._reply_shape = (component_count, shapes["processed"][2])
        self.request_size = self._get_row_size(component_count * shapes["features"][2])
        self._reply_body_size = self._get_row_size(component_count * shapes["processed"][2])
        self.reply_size = self._reply_body_size + (receipts.RECEIPT.size if self._fingerprint else 0)

    def pack(self, features: np.ndarray) -> list[bytes]:
        """Serialize one server's features `(batch, d / servers, n)` as request rows."""
        return self._encoding.pack(features, self.manifest.version, self._payload)

    def read(self, requests: list[bytes], replies: list[bytes]) -> np.ndarray:
        """Return `(batch, d / servers, m)`, or raise `ServerError` unless each reply matches its request."""
        if len(replies) != len(requests):
            raise wire.make_malformed_error(f"{len(replies)} rows for {len(requests)} sent")
        self._encoding.check_row_statuses(replies, self.manifest.version)
        for request, reply in zip(requests, replies, strict=True):
            wire.read_header(reply, self.manifest.version, {self._payload_code: self.reply_size})
            if self._fingerprint:
                receipts.check_receipt(request, reply, self.round_index, self._fingerprint)
        reply_bodies = [reply[: self._reply_body_size] for reply in replies]
        return self._encoding.unpack(reply_bodies, self.manifest.version, self._reply_shape)

    def _get_row_size(self, value_count: int) -> int:
        return self._encoding.get_row_sizes(value_count)[self._payload_code]
