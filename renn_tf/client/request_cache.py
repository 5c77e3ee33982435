"""Cache the requests that have no prediction yet, so that a retry of an image sends the same bytes.

A new encoding would give the server a second view. Two rotated requests intersect in the image's feature,
and two noisy codes leak twice the bits.
"""

import hashlib
import threading
from collections.abc import Iterable

import numpy as np

from renn_tf.client.encodings import Tensors
from renn_tf.errors import RennError

MAX_CACHE_BYTES = 256 * 2**20

# The identifiers of the images in one row of a request: one, or d for a pack.
type Row = tuple[bytes, ...]


def compute_image_id(image: np.ndarray) -> bytes:
    """Return the SHA-256 of the nearest 8-bit image, which never leaves the device.

    It does not depend on the dtype, the byte order or the strides, nor on the rounding error of a cast.
    """
    if image.dtype != np.uint8:
        image = np.rint(image.astype(np.float32)).clip(0, 255)
    return hashlib.sha256(np.ascontiguousarray(image, np.uint8).data).digest()


class RequestCache:
    """The first stage's outputs for each pending row, in memory only. It is thread-safe.

    Past `MAX_CACHE_BYTES` the oldest outputs are evicted. Their images stay pending, so that a retry of one
    is an error and not a second view.
    """

    def __init__(self) -> None:
        self._rows: dict[bytes, Row] = {}
        self._outputs: dict[Row, Tensors] = {}
        self._byte_count = 0
        self._lock = threading.Lock()

    def find_pending(self, image_ids: Iterable[bytes]) -> dict[Row, Tensors]:
        """Return each pending row that contains one of these images, with its outputs."""
        with self._lock:
            rows = [self._rows[image_id] for image_id in image_ids if image_id in self._rows]
            evicted_count = sum(row not in self._outputs for row in rows)
            if evicted_count:
                raise RennError(
                    f"The pending requests for {evicted_count} of these images were evicted from the "
                    f"cache of {MAX_CACHE_BYTES // 2**20} MiB, and a new encoding would give the server a "
                    "second view of them. To accept that, create a new Client. To avoid it, use smaller "
                    "batches, and retry a failed one before the next."
                )
            return {row: self._outputs[row] for row in rows}

    def add_row(self, row: Row, outputs: Tensors) -> Tensors:
        """Return the outputs to send for `row`, which are another thread's if that added the row first."""
        with self._lock:
            if row in self._outputs:
                return self._outputs[row]
            while self._outputs and self._byte_count + _count_bytes(outputs) > MAX_CACHE_BYTES:
                self._evict_row(next(iter(self._outputs)))
            self._rows.update(dict.fromkeys(row, row))
            self._outputs[row] = outputs
            self._byte_count += _count_bytes(outputs)
            return outputs

    def release_images(self, image_ids: Iterable[bytes]) -> None:
        """Remove the images that have a prediction. A pack stays cached until all of its images have one."""
        with self._lock:
            for image_id in image_ids:
                row = self._rows.pop(image_id, None)
                if row is not None and not any(self._rows.get(member) == row for member in row):
                    self._evict_row(row)

    def _evict_row(self, row: Row) -> None:
        self._byte_count -= _count_bytes(self._outputs.pop(row, {}))


def _count_bytes(outputs: Tensors) -> int:
    return sum(values.nbytes for values in outputs.values())
