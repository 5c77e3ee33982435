"""The server side of `renn_tf.client.wire` and `renn_tf.client.receipts`, in TensorFlow ops.

TF Serving batches the rows of different callers, and one failed op fails the whole batch. So no row content
can make an op fail here: an invalid row gets an error status. A row of the wrong size is never decoded or
processed, so it costs no more than its bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from renn_tf.client import receipts, wire
from renn_tf.client.encodings import get_encoding
from renn_tf.client.wire import Status
from renn_tf.facts import Encoding

_MAX_BATCH_ROWS = 4096  # per call, for a server with no limit of its own; later rows count as malformed

_DTYPES = [tf.as_dtype(dtype) for dtype in wire.PAYLOADS.values()]
# Byte offsets of the fields of `wire.HEADER`.
_CODE_OFFSET = 2
_SCALE_SLICE = slice(4, 8)
_VERSION_SLICE = slice(8, 16)


@dataclass(frozen=True)
class ServedRound:
    """One server's computation in one round.

    Attributes:
        process: Maps a batch of `request_shape` to a batch of `reply_shape` and the weights' fingerprint.
    """

    process: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
    request_shape: tuple[int, int]
    reply_shape: tuple[int, int]
    index: int
    version: int
    encoding: Encoding

    def get_row_sizes(self, shape: tuple[int, int]) -> dict[int, int]:
        """Return the byte size of a row of `shape`, for each payload code that this round accepts."""
        return get_encoding(self.encoding).get_row_sizes(math.prod(shape))

    def pack_header(self, code: int, status: Status) -> bytes:
        """Return the header of a reply with a scale of 1."""
        return wire.HEADER.pack(wire.MAGIC, code, status, 1.0, self.version)

    def process_flat(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Call `process` on flattened requests, and return flattened replies with the fingerprint."""
        result, fingerprint = self.process(tf.reshape(features, (-1, *self.request_shape)))
        return tf.reshape(result, (-1, math.prod(self.reply_shape))), fingerprint


def process_rows(rows: tf.Tensor, served_round: ServedRound) -> tf.Tensor:
    """Map `(batch,)` request rows to reply rows."""
    sizes = served_round.get_row_sizes(served_round.request_shape)
    header = tf.io.decode_raw(rows, tf.uint8, fixed_length=wire.HEADER.size)
    length = tf.strings.length(rows)
    size_for_code = [sizes.get(code, -1) for code in range(256)]
    has_header = tf.equal(tf.strings.substr(rows, 0, len(wire.MAGIC)), wire.MAGIC) & (
        length >= wire.HEADER.size
    )
    has_other_version = tf.not_equal(tf.bitcast(header[:, _VERSION_SLICE], tf.int64), served_round.version)
    has_valid_length = tf.equal(length, tf.gather(size_for_code, tf.cast(header[:, _CODE_OFFSET], tf.int32)))
    accepted = (
        has_header & ~has_other_version & has_valid_length & (tf.range(tf.size(rows)) < _MAX_BATCH_ROWS)
    )

    accepted_indices = tf.reshape(tf.where(accepted), (-1,))
    requests = tf.gather(rows, accepted_indices)
    if served_round.encoding == "shares":
        replies, fingerprint = _process_shares(requests, served_round)
    else:
        replies, fingerprint = _process_floats(requests, tf.gather(header, accepted_indices), served_round)
    replies += _make_receipts(requests, replies, fingerprint, served_round)

    # Each row gathers its reply from a list that starts with the two error replies.
    error_replies = [
        served_round.pack_header(min(sizes), status) for status in (Status.MALFORMED, Status.OTHER_VERSION)
    ]
    error_indices = tf.cast(has_header & has_other_version, tf.int32)
    reply_indices = len(error_replies) + tf.cumsum(tf.cast(accepted, tf.int32), exclusive=True)
    return tf.gather(
        tf.concat([error_replies, replies], axis=0), tf.where(accepted, reply_indices, error_indices)
    )


def _process_shares(requests: tf.Tensor, served_round: ServedRound) -> tuple[tf.Tensor, tf.Tensor]:
    size = wire.SHARE_BYTES * math.prod(served_round.request_shape)
    payload = tf.strings.substr(requests, wire.HEADER.size, size)
    share_bytes = tf.reshape(tf.io.decode_raw(payload, tf.uint8, fixed_length=size), (-1, wire.SHARE_BYTES))
    # Decode as unsigned, which is equal modulo 2^24. Every partial sum is exact in float32.
    shares = tf.matmul(tf.cast(share_bytes, tf.float32), [[1.0], [2.0**8], [2.0**16]])
    result, fingerprint = served_round.process_flat(shares)

    low_bytes = tf.bitcast(tf.cast(result, tf.int32), tf.uint8)[:, :, : wire.SHARE_BYTES]
    payload_bytes = tf.reshape(low_bytes, (-1, wire.SHARE_BYTES * result.shape[1]))
    lengths = tf.fill(tf.shape(requests), payload_bytes.shape[1])
    header = served_round.pack_header(wire.SHARE_CODE, Status.OK)
    return tf.add(header, _to_strings(payload_bytes, 0, lengths)), fingerprint


def _process_floats(
    requests: tf.Tensor, header: tf.Tensor, served_round: ServedRound
) -> tuple[tf.Tensor, tf.Tensor]:
    code = tf.cast(header[:, _CODE_OFFSET], tf.int32)
    scale = tf.bitcast(header[:, _SCALE_SLICE], tf.float32)
    features = _decode_floats(requests, code, math.prod(served_round.request_shape)) * scale[:, None]
    finite = _is_finite(features)
    result, fingerprint = served_round.process_flat(tf.where(finite[:, None], features, 0.0))
    failed = ~(finite & _is_finite(result))
    return _encode_floats(result, code, failed, served_round), fingerprint


def _is_finite(matrix: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(matrix), axis=1)


def _decode_floats(rows: tf.Tensor, code: tf.Tensor, value_count: int) -> tf.Tensor:
    """Return `(batch, value_count)` unscaled values. A row decodes as zeros in the other payloads."""
    starts = tf.fill(tf.shape(rows), wire.HEADER.size)
    decoded = []
    for index, dtype in enumerate(_DTYPES):
        size = value_count * dtype.size
        payload = tf.strings.substr(rows, starts, tf.where(tf.equal(code, index), size, 0))
        # The padding decoder has no float16 kernel.
        values = tf.io.decode_raw(payload, tf.int16 if dtype == tf.float16 else dtype, fixed_length=size)
        decoded.append(tf.cast(tf.bitcast(values, dtype), tf.float32))
    return tf.add_n(decoded)


def _encode_floats(
    result: tf.Tensor, code: tf.Tensor, failed: tf.Tensor, served_round: ServedRound
) -> tf.Tensor:
    """Encode each row of `result` in all three payloads, and slice out the one that its request used."""
    sizes = list(served_round.get_row_sizes(served_round.reply_shape).values())
    result = tf.where(failed[:, None], 0.0, result)
    peak = tf.reduce_max(tf.abs(result), axis=1, keepdims=True)
    scale = tf.maximum(peak / wire.QUANTIZED_MAX, wire.MIN_SCALE)
    scaled = result / scale
    header_scale = tf.where(tf.equal(code, wire.get_payload_code("float32"))[:, None], 1.0, scale)

    ok_headers = tf.constant(
        [list(served_round.pack_header(payload_code, Status.OK)) for payload_code in range(len(sizes))],
        tf.uint8,
    )
    error_headers = tf.constant(
        [
            list(served_round.pack_header(payload_code, Status.NOT_FINITE))
            for payload_code in range(len(sizes))
        ],
        tf.uint8,
    )
    header = tf.where(failed[:, None], tf.gather(error_headers, code), tf.gather(ok_headers, code))
    header = tf.concat(
        [header[:, : _SCALE_SLICE.start], _to_bytes(header_scale), header[:, _SCALE_SLICE.stop :]], axis=1
    )

    segments = []
    for dtype, values in zip(_DTYPES, (result, scaled, tf.round(scaled)), strict=True):
        segments += [header, _to_bytes(tf.cast(values, dtype))]
    offsets = tf.gather([sum(sizes[:index]) for index in range(len(sizes))], code)
    lengths = tf.where(failed, wire.HEADER.size, tf.gather(sizes, code))
    return _to_strings(tf.concat(segments, axis=1), offsets, lengths)


def _make_receipts(
    requests: tf.Tensor, replies: tf.Tensor, fingerprint: tf.Tensor, served_round: ServedRound
) -> tf.Tensor:
    """Return the receipt that is appended to each reply."""
    batch = tf.shape(requests)
    first_half, second_half = tf.unstack(tf.bitcast(tf.reshape(fingerprint, (2, 4)), tf.int32))
    columns = [
        *(tf.fill(batch, value) for value in (served_round.index, first_half, second_half)),
        *_compute_checksum(requests, max(served_round.get_row_sizes(served_round.request_shape).values())),
        *_compute_checksum(replies, max(served_round.get_row_sizes(served_round.reply_shape).values())),
    ]
    return _to_strings(_to_bytes(tf.stack(columns, axis=1)), 0, tf.fill(batch, receipts.RECEIPT.size))


def _compute_checksum(rows: tf.Tensor, max_row_size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the two sums of a receipt's checksum. int32 wraps around, and zero padding adds nothing."""
    word_count = math.ceil(max_row_size / 2)
    words = tf.cast(tf.io.decode_raw(rows, tf.uint16, fixed_length=2 * word_count), tf.int32)
    return tf.reduce_sum(words, axis=1), tf.reduce_sum(words * tf.range(1, word_count + 1), axis=1)


def _to_bytes(matrix: tf.Tensor) -> tf.Tensor:
    """Return the little-endian bytes of each row of `matrix`, as a uint8 matrix."""
    return tf.reshape(tf.bitcast(matrix, tf.uint8), (-1, matrix.shape[1] * matrix.dtype.size))


def _to_strings(table: tf.Tensor, offsets: tf.Tensor | int, lengths: tf.Tensor) -> tf.Tensor:
    """Return one string per row of the uint8 matrix `table`: `lengths` bytes, starting at `offsets`.

    TensorFlow has no op for this, but a serialized tensor ends with its raw bytes, which can be sliced.
    """
    serialized = tf.io.serialize_tensor(table)
    remaining_rows = tf.range(tf.size(lengths), 0, -1)
    starts = tf.strings.length(serialized) - remaining_rows * table.shape[1] + offsets
    return tf.strings.substr(serialized[None], starts, lengths)
