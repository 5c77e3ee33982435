"""The receipt: an integrity trailer that binds each reply to its request, its round and the weights.

A request has no extra field for it: no identifier and no checksum. So a server or an observer learns nothing
new, and whether a receipt is valid depends only on bytes that its own server has seen.
"""

import functools
import struct

import numpy as np

from renn_tf.client.errors import ServerError

# The round, the weights' fingerprint, the checksum of the request, and the checksum of the reply.
RECEIPT = struct.Struct("<I8s8s8s")


def compute_checksum(row: bytes | memoryview) -> bytes:
    """Return two uint32: the sum of the row's 16-bit words, and the sum of each times its position.

    Unlike a CRC, this takes only a few built-in TensorFlow ops.

    Example:
        >>> checksum(bytes([1, 2, 3, 4, 5])).hex(" ")
        '09 06 00 00 16 0a 00 00'
    """
    if len(row) % 2:
        row = bytes(row) + b"\0"
    words = np.frombuffer(row, "<u2").astype(np.uint32)
    word_sum = np.add.reduce(words, dtype=np.uint32)
    words *= _get_positions(len(words))
    weighted_sum = np.add.reduce(words, dtype=np.uint32)
    return struct.pack("<II", word_sum, weighted_sum)


def check_receipt(request: bytes, reply: bytes, round_index: int, fingerprint: str) -> None:
    """Raise `ServerError` unless the receipt at the end of `reply` is valid for `request`."""
    reply_body = memoryview(reply)[: -RECEIPT.size]
    served_round, served_fingerprint, request_checksum, reply_checksum = RECEIPT.unpack_from(
        reply, len(reply_body)
    )
    if reply_checksum != compute_checksum(reply_body):
        raise _make_mismatch_error("The reply was corrupted in transit.")
    if served_round != round_index:
        raise _make_mismatch_error(
            f"The reply is for round {served_round}, and the request was for round {round_index}."
        )
    if request_checksum != compute_checksum(request):
        raise _make_mismatch_error(
            "The reply is for another request, or the request was corrupted in transit."
        )
    if served_fingerprint.hex() != fingerprint:
        raise ServerError(
            f"The server's weights are not this bundle's: their fingerprint is {served_fingerprint.hex()} "
            f"instead of {fingerprint}. Copy the bundle's server/ directory to the server again.",
            "other_weights",
        )


def _make_mismatch_error(cause: str) -> ServerError:
    message = f"{cause} If this persists, check any proxies and caches."
    return ServerError(message, "mismatch", retry_after=0.0)


@functools.lru_cache(maxsize=32)
def _get_positions(word_count: int) -> np.ndarray:
    return np.arange(1, word_count + 1, dtype=np.uint32)
