"""List the images of a directory that has one subdirectory for each class."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from renn_tf.data import exclusion_labels
from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.examples import TRAIN, FileListing, Labels, get_natural_sort_key
from renn_tf.data.readers.directory_layout import find_split_directories
from renn_tf.data.readers.directory_tree import Directory, is_image_file
from renn_tf.data.readers.table.file_index import FileIndex
from renn_tf.data.readers.table.label_columns import infer_column_roles
from renn_tf.data.readers.table.reader import TABLE_SUFFIXES, iter_entries
from renn_tf.data.readers.table.structure import UnrelatedTableError, read_table
from renn_tf.errors import RennError

log = logging.getLogger(__name__)


class _ImageFile(NamedTuple):
    path: str
    class_name: str
    split_id: int


def list_class_directories(root: Directory, selection: ClassSelection) -> FileListing:
    """List the images under `root`, each labeled with the name of its class directory."""
    parents = find_split_directories(root, selection)
    training_directories = [parent for split_id, parent in parents if split_id == TRAIN]
    training_classes = {
        directory.name for parent in training_directories for directory in parent.image_subdirectories
    }
    image_files: list[_ImageFile] = []
    for split_id, parent in parents:
        has_classes = split_id == TRAIN or any(
            directory.name in training_classes for directory in parent.image_subdirectories
        )
        table_files = [] if has_classes else _list_from_table(parent, split_id, training_classes, selection)
        image_files += table_files or _list_from_subdirectories(parent, split_id)
    if not image_files:
        raise RennError(
            f"{root} has no images in class directories. Arrange them as cats/1.jpg, dogs/2.jpg, or add a "
            "CSV file of file and label."
        )

    excluded_names = selection.find_excluded(image.class_name for image in image_files)
    included_files = [image for image in image_files if image.class_name not in excluded_names]
    names = sorted(training_classes - excluded_names, key=get_natural_sort_key)
    empty_names = [
        directory.name
        for parent in training_directories
        for directory in parent.subdirectories
        if _is_empty(directory)
    ]
    _check_classes(root, names, {image.class_name for image in included_files}, empty_names)
    exclusion_labels.warn_about_exclusions(len(image_files) - len(included_files), excluded_names)
    if empty_names:
        log.warning("These directories have no images, and so are not classes: %r", empty_names[:20])
    if root.skipped:
        log.info("Skipped %d hidden or unrelated file(s), such as %r.", len(root.skipped), root.skipped[0])

    index_by_name = {name: index for index, name in enumerate(names)}
    values = np.array([index_by_name[image.class_name] for image in included_files], np.int64)
    return FileListing(
        paths=[image.path for image in included_files],
        labels=Labels(values, names, ordered=False),
        split_ids=[image.split_id for image in included_files],
        lacks_marked=len(included_files) < len(image_files),
    )


def _list_from_subdirectories(parent: Directory, split_id: int) -> list[_ImageFile]:
    # Invalid UTF-8 bytes all decode to this character, so two distinct names can collide.
    names = [
        directory.name
        for directory in parent.image_subdirectories
        if "\N{REPLACEMENT CHARACTER}" in directory.name
    ]
    if len(set(names)) < len(names):
        raise RennError(
            f"Some directory names in {parent} are not UTF-8, and decode to the same text. Rename them."
        )
    image_files = []
    parent.skipped += parent.files
    for directory in parent.subdirectories:
        for path in directory.walk():
            if is_image_file(path):
                image_files.append(_ImageFile(path, directory.name, split_id))
            else:
                parent.skipped.append(path)
    return image_files


def _list_from_table(
    split: Directory, split_id: int, classes: set[str], selection: ClassSelection
) -> list[_ImageFile]:
    """List a split that has a label file instead of class directories, such as Tiny ImageNet's `val`."""
    paths = [Path(file) for file in split.files if file.lower().endswith(TABLE_SUFFIXES)]
    if not paths:
        return []
    index = FileIndex(split)
    for path in paths:
        try:
            columns = infer_column_roles(read_table(path, index, None), (), selection, classes)
        except UnrelatedTableError:
            continue
        if len(columns.labels) == 1:
            class_by_path = {
                entry.path: entry.cells[0] for entry in iter_entries(columns, index, TRAIN, split_id)
            }
            return [
                _ImageFile(file, class_by_path[file], split_id)
                for file in index.paths
                if file in class_by_path
            ]
    return []


def _is_empty(directory: Directory) -> bool:
    return not directory.has_images and not directory.is_output_directory


def _check_classes(
    root: Directory, names: list[str], observed_classes: set[str], empty_names: list[str]
) -> None:
    missing_classes = observed_classes - set(names)
    if missing_classes:
        raise RennError(
            f"{root} has no training images of the class {min(missing_classes)!r}. If that directory "
            "contains images with no labels, move its split out of the data, or add a CSV file of file and "
            "label to it."
        )
    if not names:
        raise RennError(f"{root} has only unlabeled images. Add a subdirectory for each class.")
    if len(names) == 1:
        reason = f", since {empty_names[0]!r} has no images" if empty_names else ""
        raise RennError(f"{root} has only the class {names[0]!r}{reason}. A model requires at least 2.")
