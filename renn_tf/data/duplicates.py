"""Detect duplicate images, and warn about duplicates that bias the evaluation."""

import hashlib
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from renn_tf.data.examples import Examples
from renn_tf.errors import RennError
from renn_tf.images import open_image

# Up to this many pixels, decoding an image costs little more than opening its file.
_MAX_DECODED_PIXELS = 256 * 256
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}  # EXIF, color profiles, comments and similar segments

log = logging.getLogger(__name__)


def compute_fingerprints(image_contents: Iterable[bytes]) -> np.ndarray:
    """Return a 128-bit hash of each image's bytes."""
    return np.array([hashlib.sha256(image_bytes).digest()[:16] for image_bytes in image_contents], "S16")


def read_canonical_bytes(path: str, pixel_count: int) -> bytes:
    """Return bytes that are equal for an image file and its duplicates.

    These are a JPEG without its metadata, the decoded pixels of any other small image, or else the file's
    bytes. `pixel_count` is the image's height times its width.
    """
    file_bytes = Path(path).read_bytes()
    if file_bytes.startswith(_JPEG_SIGNATURE):
        return _strip_jpeg_metadata(file_bytes)
    if pixel_count <= _MAX_DECODED_PIXELS:
        with suppress(RennError), open_image(file_bytes) as image:  # a corrupt file raises on first use
            has_high_bit_depth = image.mode == "F" or image.mode.startswith("I")
            decoded = image if has_high_bit_depth else image.convert("RGBA")
            return repr(image.size).encode() + decoded.tobytes()
    return file_bytes


def _strip_jpeg_metadata(jpeg: bytes) -> bytes:
    start = len(_JPEG_SIGNATURE)
    while start + 4 <= len(jpeg) and jpeg[start] == 0xFF and jpeg[start + 1] in _JPEG_METADATA_MARKERS:
        # A segment is a two-byte marker followed by its length, which excludes the marker.
        length = int.from_bytes(jpeg[start + 2 : start + 4], "big")
        start += 2 + length
    return jpeg[start:]


def find_first_occurrences(fingerprints: np.ndarray) -> np.ndarray:
    """Return, for each fingerprint, the first row that has it. A unique image maps to its own row."""
    _, first_rows, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    return first_rows[inverse]


def warn_about_duplicates(examples: Examples) -> None:
    """Warn about duplicates to which the source assigns different splits or different labels."""
    first_occurrences = find_first_occurrences(examples.fingerprints)
    leaked_rows = np.flatnonzero(examples.split_ids != examples.split_ids[first_occurrences])
    if len(leaked_rows):
        log.warning(
            "%d image(s) have a duplicate in another split of the source, which inflates the accuracy and "
            "the audit. Remove those duplicates: %s.",
            len(leaked_rows),
            _format_pairs(examples, leaked_rows, first_occurrences),
        )
    labels = examples.labels.values.reshape(len(first_occurrences), -1)
    conflicting_rows = np.flatnonzero((labels != labels[first_occurrences]).any(axis=1))
    if len(conflicting_rows):
        log.warning(
            "%d image(s) have a duplicate with a different label, so one of the labels is wrong: %s.",
            len(conflicting_rows),
            _format_pairs(examples, conflicting_rows, first_occurrences),
        )


def _format_pairs(examples: Examples, rows: np.ndarray, first_occurrences: np.ndarray) -> str:
    pairs = [
        f"{examples.describe_row(row)} is {examples.describe_row(first_occurrences[row])}" for row in rows[:3]
    ]
    if len(rows) > len(pairs):
        pairs.append("and so on")
    return ", ".join(pairs)
