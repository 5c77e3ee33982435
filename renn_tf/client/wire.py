"""The wire format between a device and a server, with the names and limits that both must use.

One row is one `(d, n)` feature: a 16-byte little-endian header, then the values in row-major order.

    "R1" | payload code (1 byte) | status (1 byte) | scale (float32) | version (int64) | values

A feature is its stored value times the row's scale. A row is self-describing, so a server can batch the rows
of different callers, and return an error status for an invalid one without failing the rest. A reply also
ends with a receipt, which `renn_tf.client.receipts` handles.
"""

import enum
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from renn_tf.client.errors import ServerError
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.modular import HALF_MODULUS

SIGNATURE = "bytes"
INPUT = "request"
OUTPUT = "reply_bytes"  # TF Serving base64-encodes a string output only if its name ends in `_bytes`

MAGIC = b"R1"
HEADER = struct.Struct("<2sBBfq")
# A payload's code is its index here.
PAYLOADS: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "int8": np.dtype("i1"),
}
SHARE_CODE = 3  # the payload code of a share: integers modulo 2^24, at a scale of 1
SHARE_BYTES = 3
QUANTIZED_MAX = 127.0  # a row's largest magnitude is scaled to this, in float16 and int8
MIN_SCALE = 1e-30  # for a row of zeros

MAX_ROWS = 32  # of a client's request, and of a batch on the server
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")

_DTYPES = list(PAYLOADS.values())


class Status(enum.IntEnum):
    """The status in a reply's header. Only an `OK` reply has values."""

    OK = 0
    MALFORMED = 1
    OTHER_VERSION = 2
    NOT_FINITE = 3


class Header(NamedTuple):
    """The 16-byte header of a row."""

    magic: bytes
    code: int
    status: int
    scale: float
    version: int


_STATUS_MESSAGES: dict[int, str] = {
    Status.MALFORMED: "The server's model rejected the request as malformed: it expects another size.",
    Status.NOT_FINITE: "The server's model found NaN or infinity in the features or in its result.",
}


def get_signature_name(round_index: int, numeric: bool = False) -> str:
    """Return the name of a round's signature for rows of bytes, or with `numeric` for float32 tensors.

    Example:
        >>> signature(0), signature(2), signature(2, numeric=True)
        ('bytes', 'bytes_2', 'round_2')
    """
    if numeric:
        return f"round_{round_index}" if round_index else "serving_default"
    return f"{SIGNATURE}_{round_index}" if round_index else SIGNATURE


def is_bytes_signature(name: str) -> bool:
    """Return True if a signature takes rows of bytes."""
    return name.startswith(SIGNATURE)


def check_name(name: object) -> str:
    """Return a model's name if it is safe unquoted in a path, a URL, a config and a command."""
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise RennError(
            "`name` must be 1 to 63 ASCII letters, digits, '_' or '-', and start with a letter or a digit. "
            f"Received: name={name!r:.80}"
        )
    return name


def check_version(version: object) -> int:
    """Return a version if it is an integer that TF Serving and JavaScript both represent exactly."""
    if not isinstance(version, int) or isinstance(version, bool) or not 0 < version < 2**53:
        raise RennError(
            f"`version` must be an integer from 1 to 2**53 - 1. Received: version={version!r:.80}"
        )
    return version


def get_payload_code(payload: str) -> int:
    """Return the code of a payload, or raise `RennError` if the format has no such payload."""
    if payload not in PAYLOADS:
        raise make_unknown_name_error("payload", payload, PAYLOADS)
    return list(PAYLOADS).index(payload)


def get_row_size(value_count: int, payload: str) -> int:
    """Return the bytes in a row of `value_count` values, before any receipt or base64."""
    return HEADER.size + value_count * PAYLOADS[payload].itemsize


def get_share_row_size(value_count: int) -> int:
    """Return the bytes in a share's row of `value_count` values, before any receipt or base64."""
    return HEADER.size + value_count * SHARE_BYTES


def get_max_body_size(value_count: int) -> int:
    """Return a server's maximum request size: 16 MiB, or enough for one row as JSON numbers."""
    return max(16 * 2**20, 32 * value_count)


def pack_rows(features: np.ndarray, version: int, payload: str = "float32") -> list[bytes]:
    """Serialize features `(batch, d, n)` as one request row each, for the processor of `version`."""
    code = get_payload_code(payload)
    rows = []
    for values in np.asarray(features, np.float32):
        max_magnitude = float(np.abs(values).max())
        if not np.isfinite(max_magnitude):
            raise RennError("The features contain NaN or infinity, so they were not sent. Check the image.")
        scale = np.float32(1)
        if payload != "float32":
            scale = np.float32(max(max_magnitude / QUANTIZED_MAX, MIN_SCALE))
            values = values / scale
        if payload == "int8":
            np.rint(values, out=values)
        header = HEADER.pack(MAGIC, code, Status.OK, scale, version)
        rows.append(header + np.ascontiguousarray(values, PAYLOADS[payload]).data)
    return rows


def pack_shares(shares: np.ndarray, version: int) -> list[bytes]:
    """Serialize one server's shares `(batch, 1, n)` as one request row each. Every header is the same."""
    with np.errstate(invalid="ignore"):
        integers = shares.astype("<i4", order="C")
    is_integer = np.array_equal(integers, shares)
    if not is_integer or integers.min(initial=0) < -HALF_MODULUS or integers.max(initial=0) >= HALF_MODULUS:
        raise RennError("The device's step returned an invalid share, so nothing was sent.")
    header = HEADER.pack(MAGIC, SHARE_CODE, Status.OK, 1.0, version)
    return [header + _to_int24_bytes(row) for row in integers]


def unpack_rows(rows: Sequence[bytes], version: int, shape: tuple[int, int]) -> np.ndarray:
    """Parse rows without receipts as features `(batch, d, m)`, or raise `ServerError`."""
    value_count = shape[0] * shape[1]
    sizes = {code: get_row_size(value_count, payload) for code, payload in enumerate(PAYLOADS)}
    features = np.empty((len(rows), value_count), np.float32)
    for row, values in zip(rows, features, strict=True):
        header = read_header(row, version, sizes)
        _check_scale(header)
        stored_values = np.frombuffer(row, _DTYPES[header.code], offset=HEADER.size)
        with np.errstate(all="ignore"):
            np.multiply(stored_values, np.float32(header.scale), out=values)
    if not np.isfinite(features).all():
        raise ServerError("The server's reply contains NaN or infinity.", "bad_reply")
    return features.reshape(len(rows), *shape)


def unpack_shares(rows: Sequence[bytes], version: int, shape: tuple[int, int]) -> np.ndarray:
    """Parse one server's rows without receipts as its shares `(batch, 1, m)`."""
    value_count = shape[0] * shape[1]
    shares = np.empty((len(rows), value_count), np.float32)
    for row, values in zip(rows, shares, strict=True):
        _check_scale(read_header(row, version, {SHARE_CODE: get_share_row_size(value_count)}))
        # Each value is read with the preceding byte, which the arithmetic shift drops while sign-extending.
        words = np.ndarray(value_count, "<i4", buffer=row, offset=HEADER.size - 1, strides=SHARE_BYTES)
        values[:] = words >> 8
    return shares.reshape(len(rows), *shape)


def read_header(row: bytes, version: int, sizes: dict[int, int]) -> Header:
    """Validate and return the header of an `OK` row. `sizes` maps each allowed code to the row's size."""
    if len(row) < HEADER.size or not row.startswith(MAGIC):
        raise make_malformed_error("a row has no valid header")
    header = Header(*HEADER.unpack_from(row))
    if header.version != version:
        raise ServerError(
            f"The bundle is version {version}, but the server returned version {header.version} of the "
            "model. Serve this bundle's version too, or use the bundle that the server has.",
            "other_version",
        )
    if header.status != Status.OK:
        default_message = f"The server's model rejected the request (status {header.status})."
        raise ServerError(_STATUS_MESSAGES.get(header.status, default_message), "refused")
    if header.code not in sizes:
        raise make_malformed_error(f"a row has payload {header.code}, which was not requested")
    if len(row) != sizes[header.code]:
        raise make_malformed_error(f"a row has {len(row)} bytes, not {sizes[header.code]}")
    return header


def check_finite_statuses(rows: Sequence[bytes], version: int) -> None:
    """Raise `ServerError`, with their `indices`, if some of the reply rows have the status `NOT_FINITE`."""
    indices = []
    for index, row in enumerate(rows):
        if len(row) >= HEADER.size:
            header = Header(*HEADER.unpack_from(row))
            if (header.magic, header.status, header.version) == (MAGIC, Status.NOT_FINITE, version):
                indices.append(index)
    if indices:
        raise ServerError(_STATUS_MESSAGES[Status.NOT_FINITE], "refused", indices=indices)


def make_malformed_error(cause: str) -> ServerError:
    """Return the error for a reply that does not follow the format."""
    return ServerError(f"The server's reply is malformed: {cause}.", "bad_reply")


def _check_scale(header: Header) -> None:
    if header.code in (get_payload_code("float32"), SHARE_CODE) and header.scale != 1:
        raise make_malformed_error(f"a row has the scale {header.scale:g}, not 1")


def _to_int24_bytes(integers: np.ndarray) -> bytes:
    """Return little-endian int32 values without the high byte of each."""
    return np.ndarray(integers.size, f"V{SHARE_BYTES}", buffer=integers, strides=4).tobytes()
