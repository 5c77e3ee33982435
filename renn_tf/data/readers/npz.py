"""Read a NumPy `.npz` file, with pickle disabled."""

import logging
import math
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from renn_tf._utils.files import verify_zip
from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.examples import TRAIN, Examples
from renn_tf.data.readers.arrays import MAX_BYTES, Arrays, read_arrays
from renn_tf.data.readers.split_names import SPLIT_KEYWORDS
from renn_tf.errors import RennError
from renn_tf.facts import ImageFit

# The role of an array, by the word in its key.
_ROLE_BY_WORD = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data"), "x"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "y"),
    "private": "private",
}
_METADATA_KEYS = ("class_names", "private_names", "multi_label")
_ROLE_PATTERN = "|".join(_ROLE_BY_WORD)
_SPLIT_PATTERN = "|".join(SPLIT_KEYWORDS)
_ROLE_FIRST_KEY = re.compile(f"(?P<role>{_ROLE_PATTERN})(_?(?P<split>{_SPLIT_PATTERN}))?")
_SPLIT_FIRST_KEY = re.compile(f"(?P<split>{_SPLIT_PATTERN})_?(set_)?(?P<role>{_ROLE_PATTERN})")

log = logging.getLogger(__name__)


def read_npz(
    path: Path, image_shape: Sequence[int] | None, fit: ImageFit, selection: ClassSelection
) -> Examples:
    """Read `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y`, or their common aliases."""
    quoted_path = repr(str(path))
    try:
        _check_archive(path)
        arrays = _load_arrays(path)
        try:
            return read_arrays(arrays, image_shape, fit, selection)
        except RennError as error:
            raise RennError(f"{quoted_path}: {error}") from None
    except RennError:
        raise
    except MemoryError:
        raise RennError(
            f"{quoted_path} is too large to load into memory (the limit is {MAX_BYTES >> 30} GiB). Use an "
            "image directory, which is streamed."
        ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError) as error:
        if "allow_pickle" in str(error):
            raise RennError(
                f"{quoted_path} contains pickled Python objects, and loading those could run code. Save "
                "plain arrays: images of one size, and names as array.astype(str)."
            ) from None
        raise RennError(
            f"{quoted_path} is corrupt, or is not an .npz file ({error}). A table's name must end in .csv, "
            ".tsv or .txt."
        ) from None


def _load_arrays(path: Path) -> Arrays:
    arrays_by_role: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    with np.load(path, allow_pickle=False) as archive:
        for (role, split_id), key in sorted(_choose_keys(repr(str(path)), archive.files).items()):
            arrays_by_role[role][split_id] = archive[key]
        metadata = {key.lower(): archive[key] for key in archive.files if key.lower() in _METADATA_KEYS}
    return Arrays(
        images=arrays_by_role["x"],
        labels=arrays_by_role["y"],
        private=arrays_by_role["private"],
        class_names=metadata.get("class_names"),
        private_names=metadata.get("private_names"),
        multi_label=bool(metadata.get("multi_label", False)),
    )


def _check_archive(path: Path) -> None:
    """Reject an archive that has no arrays, is corrupt, or declares more than its size or `MAX_BYTES`."""
    wrong_archive_error = RennError(
        f"{str(path)!r} is an archive of files, not of NumPy arrays. Extract it and pass the directory. A "
        "spreadsheet must be saved as CSV."
    )
    if not zipfile.is_zipfile(path) and tarfile.is_tarfile(path):
        raise wrong_archive_error
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not members:
            raise wrong_archive_error
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise MemoryError
        verify_zip(archive)
        for member in members:
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
                raise ValueError(f"{member.filename!r} declares the shape {shape}, but is too short for it")


def _choose_keys(quoted_path: str, stored_keys: list[str]) -> dict[tuple[str, int], str]:
    """Return the key of each array, by its role (x, y or private) and its split ID."""
    candidates: dict[tuple[str, int], list[tuple[int, str]]] = defaultdict(list)
    for key in stored_keys:
        match = _ROLE_FIRST_KEY.fullmatch(key.lower()) or _SPLIT_FIRST_KEY.fullmatch(key.lower())
        if match:
            slot = _ROLE_BY_WORD[match["role"]], SPLIT_KEYWORDS.get(match["split"], TRAIN)
            candidates[slot].append((_rank_key(match), key))
    if ("x", TRAIN) not in candidates or ("y", TRAIN) not in candidates:
        raise RennError(
            f"{quoted_path} must contain x_train, y_train, x_test and y_test, or x and y. Received: "
            f"keys={stored_keys[:12]}"
        )

    keys = {}
    for slot, ranked_keys in candidates.items():
        best_rank = min(ranked_keys)[0]
        best_keys = sorted(key for rank, key in ranked_keys if rank == best_rank)
        if len(best_keys) > 1:
            raise RennError(
                f"{quoted_path} contains both {best_keys[0]} and {best_keys[1]}. Keep one of them."
            )
        keys[slot] = best_keys[0]
    unused_keys = [
        key for key in stored_keys if key not in keys.values() and key.lower() not in _METADATA_KEYS
    ]
    if unused_keys:
        log.warning("Ignored these arrays of %s: %r", quoted_path, unused_keys[:12])
    return keys


def _rank_key(match: re.Match[str]) -> int:
    """Return a key's priority, lowest first: `x` and `x_train`, then `train_images`, then `images`."""
    if match["role"] in _ROLE_BY_WORD.values():
        return 0
    return 1 if match["split"] else 2
