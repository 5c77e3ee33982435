"""Read a directory of images that is labeled by class subdirectories or by tables of file and label."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from renn_tf._utils.progress import track_progress
from renn_tf.data.class_selection import AmbiguousClassError, ClassSelection
from renn_tf.data.duplicates import compute_fingerprints, read_canonical_bytes
from renn_tf.data.examples import Examples, FileListing
from renn_tf.data.image_store import ImageStore, choose_image_shape
from renn_tf.data.readers.class_directories import list_class_directories
from renn_tf.data.readers.directory_tree import Directory
from renn_tf.data.readers.table.file_index import FileIndex
from renn_tf.data.readers.table.reader import (
    CSV_SUFFIXES,
    TABLE_SUFFIXES,
    check_directories_match_table,
    find_tables,
    read_label_tables,
)
from renn_tf.data.readers.table.structure import AUTO_COLUMNS, ColumnNames, UnrelatedTableError
from renn_tf.errors import RennError
from renn_tf.images import UnscaledImageError, get_image_shape, has_16_bits, open_image, read_image

_MAX_COMPARED_TABLES = 3  # some datasets have a table of notes in every class directory
_BIT_DEPTH_SAMPLE_SIZE = 100
_MAX_DARK_FRACTION = 0.2  # of the 16-bit images. A larger fraction indicates a lower bit depth

log = logging.getLogger(__name__)


def read_image_directory(
    tree: Directory, image_shape: Sequence[int] | None, column_names: ColumnNames, selection: ClassSelection
) -> Examples:
    """List the images under `tree`. They are decoded and resized to `image_shape` on demand."""
    if column_names != AUTO_COLUMNS:
        tables = _find_label_tables(tree)
        if not tables:
            raise RennError(
                f"`file_column` and `label_column` apply only to a table, but {tree} contains none."
            )
        listing = read_label_tables(
            FileIndex(tree), tables, column_names, selection, infer_split_from_filename=True
        )
        return _make_examples(listing, image_shape)
    try:
        listing = list_class_directories(tree, selection)
    except AmbiguousClassError:
        raise
    except RennError as error:
        return _make_examples(_list_from_tables(tree, error, selection), image_shape)
    return _make_examples(_reconcile_with_tables(tree, listing, selection), image_shape)


def read_image_table(
    table: Path,
    tree: Directory,
    image_shape: Sequence[int] | None,
    column_names: ColumnNames,
    selection: ClassSelection,
) -> Examples:
    """List the images that `table` references. `tree` is the directory that contains the table."""
    listing = read_label_tables(
        FileIndex(tree), [table], column_names, selection, infer_split_from_filename=False
    )
    return _make_examples(listing, image_shape)


def _find_label_tables(tree: Directory) -> list[Path]:
    return find_tables(tree, CSV_SUFFIXES) or find_tables(tree, TABLE_SUFFIXES)


def _list_from_tables(tree: Directory, layout_error: RennError, selection: ClassSelection) -> FileListing:
    tables = _find_label_tables(tree)
    if not tables:
        raise layout_error
    try:
        return read_label_tables(
            FileIndex(tree), tables, AUTO_COLUMNS, selection, infer_split_from_filename=True
        )
    except RennError as error:
        # A text file is often unrelated to the labels, in which case the layout is the error to fix.
        if isinstance(error, UnrelatedTableError) or tables[0].suffix.lower() not in CSV_SUFFIXES:
            raise RennError(f"{layout_error}\n{error}") from None
        raise


def _reconcile_with_tables(tree: Directory, listing: FileListing, selection: ClassSelection) -> FileListing:
    """Check the class directories against any tables next to them, and drop the images that those reject."""
    tables = find_tables(tree, CSV_SUFFIXES)[:_MAX_COMPARED_TABLES]
    if not tables:
        return listing
    index = FileIndex(tree)
    class_by_path = dict(zip(listing.paths, listing.labels.values.tolist(), strict=True))
    rejected_paths: set[str] = set()
    for table in tables:
        rejected_paths |= check_directories_match_table(index, table, class_by_path, selection)
    if not rejected_paths:
        return listing
    rows = [row for row, path in enumerate(listing.paths) if path not in rejected_paths]
    if not rows:
        raise RennError(f"A table in {tree} flags every image as rejected or unlabeled.")
    log.warning(
        "Excluded %d image(s) that a table rejects, such as %r.", len(rejected_paths), min(rejected_paths)
    )
    return FileListing(
        paths=[listing.paths[row] for row in rows],
        labels=replace(listing.labels, values=listing.labels.values[rows]),
        split_ids=[listing.split_ids[row] for row in rows],
        lacks_marked=True,
    )


def _make_examples(listing: FileListing, image_shape: Sequence[int] | None) -> Examples:
    paths = listing.paths
    shapes = []
    paths_16_bit = []
    for path in track_progress(paths, "Listing images"):
        with open_image(path) as image:
            shapes.append(get_image_shape(image))
            if has_16_bits(image):
                paths_16_bit.append(path)
            image.verify()  # Pillow does not check a PNG's CRC-32 of the pixel data when it decodes
    _check_bit_depth(paths_16_bit)

    rows = track_progress(range(len(paths)), "Finding duplicate images")
    pixel_counts = [shape[0] * shape[1] for shape in shapes]
    fingerprints = compute_fingerprints(read_canonical_bytes(paths[row], pixel_counts[row]) for row in rows)
    image_store = ImageStore(paths.__getitem__, len(paths), choose_image_shape(image_shape, shapes))
    return Examples(
        images=image_store,
        labels=listing.labels,
        split_ids=np.array(listing.split_ids),
        fingerprints=fingerprints,
        fit=image_store.fit,
        paths=paths,
        lacks_marked=listing.lacks_marked,
    )


def _check_bit_depth(paths_16_bit: list[str]) -> None:
    """Reject 16-bit files that contain 10-bit or 12-bit data. A few dark frames are accepted."""
    stride = max(1, len(paths_16_bit) // _BIT_DEPTH_SAMPLE_SIZE)
    sampled_paths = paths_16_bit[::stride]
    errors = []
    for path in sampled_paths:
        try:
            read_image(path, (1, 1, 1))
        except UnscaledImageError as error:
            errors.append(error)
        if len(errors) > _MAX_DARK_FRACTION * len(sampled_paths):
            raise errors[0]
