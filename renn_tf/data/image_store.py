"""Array-like access to encoded images, which are decoded on demand and cached on disk."""

import logging
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from renn_tf._utils.progress import track_progress
from renn_tf.errors import DiskFullError
from renn_tf.facts import STRETCH, ImageFit
from renn_tf.images import ImageSource, read_image

MAX_CACHE_BYTES = 4 * 2**30
DEFAULT_IMAGE_SIZE = 64
MAX_NATIVE_IMAGE_SIZE = 256

log = logging.getLogger(__name__)


def choose_image_shape(
    requested_shape: Sequence[int] | None, stored_shapes: Iterable[Sequence[int]]
) -> tuple[int, ...]:
    """Return (height, width, channels), taking what `requested_shape` omits from `stored_shapes`.

    Small images of a uniform size keep that size. The result is grayscale only if every image is.
    """
    shapes = list(stored_shapes)
    sizes = {tuple(shape[:2]) for shape in shapes}
    channels = max(shape[2] for shape in shapes)
    if requested_shape is not None:
        return tuple(requested_shape) if len(requested_shape) == 3 else (*requested_shape, channels)
    if len(sizes) == 1 and max(shapes[0][:2]) <= MAX_NATIVE_IMAGE_SIZE:
        return (*shapes[0][:2], channels)
    log.info(
        "Resizing the images to %d x %d. Set `image_shape` for another size.",
        DEFAULT_IMAGE_SIZE,
        DEFAULT_IMAGE_SIZE,
    )
    return (DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE, channels)


class DiskCache:
    """Byte strings by integer key, in an anonymous temporary file that is deleted with the process."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._extents: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def __setitem__(self, key: int, value: bytes) -> None:
        with self._lock:
            try:
                if self._file is None:
                    # Unbuffered, so that a full disk raises here instead of in a later read or at exit.
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                start = self._file.seek(0, os.SEEK_END)
                written_count = 0
                while written_count < len(value):
                    written_count += self._file.write(value[written_count:])
            except OSError as error:
                raise DiskFullError(
                    f"Cannot write to the temporary directory: {error.strerror}. Set TMPDIR to a directory "
                    "with more disk space."
                ) from error
            self._extents[key] = (start, written_count)

    def __getitem__(self, key: int) -> bytes:
        with self._lock:
            start, length = self._extents[key]
            assert self._file is not None
            self._file.seek(start)
            return self._file.read(length)

    def clear(self) -> None:
        """Remove all entries and release their disk space."""
        with self._lock:
            self._extents.clear()
            if self._file is not None:
                self._file.truncate(0)


class ImageStore:
    """`count` images, decoded at `image_shape` from the path or bytes that `get_source(row)` returns.

    Decoding an image costs more than a training step on it, so the first `MAX_CACHE_BYTES` of results are
    cached on disk.
    """

    def __init__(
        self,
        get_source: Callable[[int], ImageSource],
        count: int,
        image_shape: Sequence[int],
        fit: ImageFit = STRETCH,
    ) -> None:
        self.fit = fit
        self.shape = (count, *image_shape)
        self._get_source = get_source
        self._cache = DiskCache()
        self._cache_lock = threading.Lock()
        self._max_cached_rows = MAX_CACHE_BYTES // math.prod(image_shape)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape[1:]), np.uint8)

        def fill_position(position: int) -> None:
            images[position] = self._read_row(int(rows[position]))

        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, 8)) as pool:
            list(pool.map(fill_position, range(len(rows))))
        return images

    def with_fit(self, fit: ImageFit) -> ImageStore:
        """Return a store of the same images and shape, resized according to `fit`."""
        return ImageStore(self._get_source, self.shape[0], self.shape[1:], fit)

    def read_encoded(self, row: int) -> bytes:
        """Return the encoded bytes of an image."""
        source = self._get_source(row)
        return source if isinstance(source, bytes) else Path(source).read_bytes()

    def check(self, rows: np.ndarray) -> None:
        """Decode `rows` in batches. Raises `RennError` at the first corrupt image."""
        for start in track_progress(range(0, len(rows), 64), "Reading images"):
            self[rows[start : start + 64]]

    def _read_row(self, row: int) -> np.ndarray:
        with suppress(KeyError):
            return np.frombuffer(self._cache[row], np.uint8).reshape(self.shape[1:])
        # The value range of 16-bit images was checked over the whole dataset when it was listed.
        image = read_image(self._get_source(row), self.shape[1:], self.fit, may_be_dark=True)
        with self._cache_lock:
            try:
                if row < self._max_cached_rows:
                    self._cache[row] = image.tobytes()
            except DiskFullError as error:  # the cache is optional, and a checkpoint needs the space
                log.warning("%s Continuing without the cache, so each epoch decodes the images again.", error)
                self._max_cached_rows = 0
                self._cache.clear()
        return image
