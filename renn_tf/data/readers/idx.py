"""Read a directory of IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.examples import TEST, TRAIN, Examples
from renn_tf.data.readers.arrays import MAX_BYTES, Arrays, read_arrays
from renn_tf.errors import RennError
from renn_tf.facts import ImageFit

FASHION_MNIST_CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)

# IDX files contain no class names, and Fashion-MNIST uses MNIST's filenames. The checksum of its test labels
# identifies it.
_FASHION_TEST_LABELS_CRC = 0x242BC73F
_FILENAME = re.compile(r"(?!\.)(.*?)(images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
_GZIP_SIGNATURE = b"\x1f\x8b"
_DTYPE_BY_CODE = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find_idx_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that are named like `train-images-idx3-ubyte[.gz]`."""
    return sorted(path for path in directory.iterdir() if _FILENAME.fullmatch(path.name) and path.is_file())


def read_idx(
    directory: Path, image_shape: Sequence[int] | None, fit: ImageFit, selection: ClassSelection
) -> Examples:
    """Read the training images and labels, and the files named `t10k` or `test` as the test split."""
    paths: dict[str, dict[int, Path]] = {"images": {}, "labels": {}}
    prefixes: dict[int, str] = {}
    for path in find_idx_files(directory):
        prefix, role, _ = _FILENAME.findall(path.name.lower())[0]
        split_id = TEST if re.search("t10k|test", prefix) else TRAIN
        if prefixes.setdefault(split_id, prefix) != prefix:
            raise RennError(
                f"{str(directory)!r} contains IDX files of several datasets. Use one directory for each."
            )
        paths[role].setdefault(split_id, path)
    for split_id, prefix in prefixes.items():
        for role in paths:
            if split_id not in paths[role]:
                raise RennError(f"{str(directory)!r} lacks the IDX file whose name starts {prefix + role!r}.")

    images = {split_id: _read_array(paths["images"][split_id]) for split_id in sorted(prefixes)}
    labels = {split_id: _read_array(paths["labels"][split_id]) for split_id in sorted(prefixes)}
    is_fashion = TEST in labels and zlib.crc32(labels[TEST].tobytes()) == _FASHION_TEST_LABELS_CRC
    arrays = Arrays(
        images=images, labels=labels, class_names=FASHION_MNIST_CLASS_NAMES if is_fashion else None
    )
    return read_arrays(arrays, image_shape, fit, selection)


def _read_array(path: Path) -> np.ndarray:
    # Browsers may decompress a download and keep its name, so detect gzip by its signature.
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == _GZIP_SIGNATURE else open
    try:
        with opener(path, "rb") as file:
            reserved, dtype_code, rank = struct.unpack(">HBB", file.read(4))
            if reserved or dtype_code not in _DTYPE_BY_CODE:
                raise ValueError("its header is invalid")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape) * np.dtype(_DTYPE_BY_CODE[dtype_code]).itemsize
            if size > MAX_BYTES:
                raise ValueError(f"it declares more than the limit of {MAX_BYTES >> 30} GiB")
            payload = file.read(size + 1)
            if len(payload) != size:
                raise ValueError("its length does not match its header")
            return np.frombuffer(payload, _DTYPE_BY_CODE[dtype_code]).reshape(shape)
    except (struct.error, zlib.error, gzip.BadGzipFile, EOFError, ValueError, MemoryError) as error:
        raise RennError(f"{str(path)!r} is not a valid IDX file: {error}. Download it again.") from None
