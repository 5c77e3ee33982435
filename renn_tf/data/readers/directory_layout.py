"""Infer which directories are splits and which are classes, and reject an ambiguous layout."""

import logging
from collections import Counter

from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.examples import TEST, TRAIN, VALIDATION
from renn_tf.data.exclusion_labels import is_exclusion_label, is_unambiguous_exclusion
from renn_tf.data.readers.directory_tree import Directory, is_image_file
from renn_tf.data.readers.split_names import SPLIT_KEYWORDS, is_unambiguous_split_name, parse_split_name
from renn_tf.errors import RennError

_TABLE_REMEDY = "or provide a CSV file of file and label"

log = logging.getLogger(__name__)


def find_split_directories(root: Directory, selection: ClassSelection) -> list[tuple[int, Directory]]:
    """Return the directories that contain class directories, each with its split ID."""
    directories = root.image_subdirectories
    # An extracted archive often has an extra top-level directory.
    if len(directories) == 1 and directories[0].image_subdirectories:
        root.skipped += root.files
        return find_split_directories(directories[0], selection)

    split_ids = _parse_split_directories(directories)
    if _has_training_split(split_ids):
        if _is_train_class(directories, split_ids, selection):
            return [(TRAIN, root)]
        return _resolve_splits(root, split_ids)
    # As in `labeled/{cat,dog}` beside `unlabeled/`.
    regular_directories = [directory for directory in directories if not is_exclusion_label(directory.name)]
    flagged_directories = [directory for directory in directories if directory not in regular_directories]
    is_wrapper = len(regular_directories) == 1 and len(regular_directories[0].image_subdirectories) > 1
    if is_wrapper and all(_is_excluded_directory(directory, selection) for directory in flagged_directories):
        for directory in flagged_directories:
            log.warning("Excluded the images in %r, which have no labels.", directory)
        return find_split_directories(regular_directories[0], selection)

    _check_splits_have_classes(root, split_ids)
    _check_class_level_unambiguous(root)
    for directory, split_id in split_ids.items():
        if split_id == TRAIN and len(directory.image_subdirectories) >= max(2, len(directories) - 1):
            raise RennError(
                f"{directory} could be the training split or a class. Rename it to 'train' if it is the "
                f"split. If it is a class, move the images out of its subdirectories, {_TABLE_REMEDY}."
            )
    return [(TRAIN, root)]


def _is_excluded_directory(directory: Directory, selection: ClassSelection) -> bool:
    if selection.get_decision(directory.name) is None and is_unambiguous_exclusion(directory.name, set()):
        return True
    return selection.require_decision(directory.name)


def _is_train_class(
    directories: list[Directory], split_ids: dict[Directory, int], selection: ClassSelection
) -> bool:
    """Return True if `train/{steam,diesel}` is a class beside `bus` and `car`, and not the only split."""
    if [directory.name.lower() for directory in split_ids] != ["train"]:
        return False
    (train_directory,) = split_ids
    subdirectory_names = {child.name for child in train_directory.image_subdirectories}
    for directory in directories:
        has_same_classes = any(child.name in subdirectory_names for child in directory.image_subdirectories)
        if has_same_classes or is_exclusion_label(directory.name):
            continue
        alternative = f"a directory of unlabeled images beside the split {train_directory.name!r}"
        if not selection.require_decision(directory.name, alternative):
            return True
    return False


def _parse_split_directories(directories: list[Directory]) -> dict[Directory, int]:
    split_ids = {}
    for directory in directories:
        split_id = parse_split_name(directory.name)
        if split_id is not None:
            split_ids[directory] = split_id
    return split_ids


def _has_training_split(split_ids: dict[Directory, int]) -> bool:
    """Return True if one of the directories is the training split, and not a class with a similar name.

    It must contain image subdirectories. A name with additional words, such as `bullet_train`, counts only if
    a sibling split contains image subdirectories too.
    """
    nested_splits = {
        directory: split_id for directory, split_id in split_ids.items() if directory.image_subdirectories
    }
    has_other_splits = len(set(nested_splits.values())) > 1
    return any(
        split_id == TRAIN and (has_other_splits or is_unambiguous_split_name(directory.name))
        for directory, split_id in nested_splits.items()
    )


def _check_splits_have_classes(root: Directory, split_ids: dict[Directory, int]) -> None:
    """Reject `train/1.jpg` next to `test/2.jpg`, which would turn the splits into classes."""
    unambiguous_ids = {
        split_id for directory, split_id in split_ids.items() if is_unambiguous_split_name(directory.name)
    }
    has_training_and_another = TRAIN in unambiguous_ids and len(unambiguous_ids) > 1
    has_only_splits = len(split_ids) == len(root.image_subdirectories) and len(set(split_ids.values())) > 1
    if has_training_and_another or has_only_splits:
        raise RennError(
            f"{root} has the splits {_format_names(list(split_ids))}. It needs a train directory with a "
            "subdirectory for each class, or a CSV file of file and label."
        )


def _resolve_splits(root: Directory, split_ids: dict[Directory, int]) -> list[tuple[int, Directory]]:
    for directory in split_ids:
        # Next to another validation directory, `eval` is the test split.
        if "eval" in directory.name.lower() and list(split_ids.values()).count(VALIDATION) > 1:
            split_ids[directory] = VALIDATION if TEST in split_ids.values() else TEST
    for split_id in set(split_ids.values()):
        candidates = [directory for directory in split_ids if split_ids[directory] == split_id]
        if len(candidates) > 1 and any(
            directory.name.lower() not in SPLIT_KEYWORDS for directory in candidates
        ):
            raise RennError(
                f"In {root}, {_format_names(candidates)} name the same split. Merge them, or move one out."
            )

    training_directories = [
        _unwrap_directory(directory, set()) for directory in split_ids if split_ids[directory] == TRAIN
    ]
    classes = {child.name for directory in training_directories for child in directory.image_subdirectories}
    splits = [(split_id, _unwrap_directory(directory, classes)) for directory, split_id in split_ids.items()]
    for _, directory in splits:
        if not directory.image_subdirectories:
            raise RennError(
                f"The split {directory} has no class directories. Put its images in a subdirectory for each "
                f"class, move that split out of the data, {_TABLE_REMEDY}."
            )
    for directory in root.subdirectories:
        if directory not in split_ids:
            _exclude_directory(directory, training_directories[0], classes)
    root.skipped += root.files
    return splits


def _exclude_directory(directory: Directory, training_directory: Directory, classes: set[str]) -> None:
    """Warn about a sibling of the split directories, or raise `RennError` if it may be a split itself."""
    if not directory.has_images:
        if is_unambiguous_split_name(directory.name):
            log.warning("Excluded the split %r, which has no images.", directory)
        return
    child_names = {child.name for child in _unwrap_directory(directory, classes).image_subdirectories}
    if classes & child_names and not is_exclusion_label(directory.name):
        raise RennError(
            f"{directory} contains the same classes as {training_directory}, but its name is not a split "
            "name. Put train, val or test in its name, or move it out of the data."
        )
    log.warning("Excluded the images in %r: its name is not a split name.", directory)


def _unwrap_directory(split: Directory, classes: set[str]) -> Directory:
    """Descend through wrapper directories, as in `train/train/CLASS` or `train/images/CLASS`."""
    while len(split.image_subdirectories) == 1:
        child = split.image_subdirectories[0]
        is_wrapper = (
            child.image_subdirectories or child.name == split.name or is_unambiguous_split_name(child.name)
        )
        if child.name in classes or not is_wrapper:
            break
        split = child
    return split


def _check_class_level_unambiguous(root: Directory) -> None:
    """Reject `2023/{cat,dog}` next to `2024/{cat,dog}` or `{cat,dog}`: either level could be the classes."""
    directories = [
        directory for directory in root.image_subdirectories if not is_exclusion_label(directory.name)
    ]
    child_names = {
        directory: {child.name for child in directory.image_subdirectories} for directory in directories
    }
    counts = Counter(name for names in child_names.values() for name in names)
    parallel_directories = []
    for directory, names in child_names.items():
        shared_names = [name for name in names if counts[name] > 1]
        has_direct_images = any(map(is_image_file, directory.files))
        half_are_shared = 2 * len(shared_names) >= len(names)
        if names and half_are_shared and not has_direct_images:
            parallel_directories.append(directory)
    most_are_parallel = len(parallel_directories) >= max(2, len(child_names) / 2)
    if most_are_parallel and any(len(child_names[directory]) > 1 for directory in parallel_directories):
        children = [child for child in parallel_directories[0].image_subdirectories if counts[child.name] > 1]
        raise RennError(
            f"In {root}, {_format_names(parallel_directories)} contain the same subdirectories "
            f"({_format_names(children)}), so either level could be the classes. Arrange the images as "
            f"CLASS/1.jpg or train/CLASS/1.jpg, {_TABLE_REMEDY}."
        )
    siblings = {directory.name for directory in child_names}
    for directory, names in child_names.items():
        if len((names & siblings) - {directory.name}) > 1:
            raise RennError(
                f"{directory} contains the same classes as its parent. Move one of the two copies out."
            )


def _format_names(directories: list[Directory]) -> str:
    names = [repr(directory.name) for directory in directories[:4]]
    if len(directories) > len(names):
        names.append("...")
    return ", ".join(names)
