"""Checksums of weights and files. Saved models, runs and bundles store these values."""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import keras


def compute_weights_checksum(
    weights: Iterable[keras.Variable], *, dtype: str | None = None, prefix: bytes = b""
) -> int:
    """Return the CRC-32 of `prefix` followed by the bytes of each weight, cast to `dtype` if that is set."""
    checksum = zlib.crc32(prefix)
    for weight in weights:
        checksum = zlib.crc32(np.asarray(weight.numpy(), dtype).tobytes(), checksum)
    return checksum


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file, without reading all of it into memory."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
