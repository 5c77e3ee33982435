"""Restore the splits that a model was trained with, so that no training image enters the test split."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from renn_tf.data.dataset import Data, select_rows
from renn_tf.data.examples import TEST, TRAIN, VALIDATION
from renn_tf.data.provenance import DataProvenance
from renn_tf.data.split_hashes import (
    SPLIT_NAMES,
    UNRECORDED,
    SplitHashes,
    decode_hashes,
    find_recorded_splits,
)
from renn_tf.errors import RennError
from renn_tf.migrations.splits import has_legacy_split

_REMEDY = (
    "Use the original data, or divide it into train/ and test/ directories. To score images that are all "
    "new, use `renn evaluate --split all`."
)

log = logging.getLogger(__name__)


def restore_training_splits(data: Data, provenance: DataProvenance, *, uses_test_split: bool = True) -> Data:
    """Return `data` with the splits of the model's training run, or raise `RennError` if that is impossible.

    Different splits would leak training images into the test split, and inflate every metric.

    Args:
        provenance: The model's `metadata["data"]`. It is empty for a model that renn-tf did not train.
        uses_test_split: False if the caller scores every image or none, so that `check_test_split` is
            skipped.
    """
    if not provenance:
        return data
    _check_seed_and_identities(data, provenance)
    if legacy_data := _load_with_backups(data, provenance):
        legacy_split = restore_training_splits(legacy_data, provenance, uses_test_split=uses_test_split)
        if uses_test_split:
            return legacy_split
        # Further training must not read the backups, but every other image keeps its split.
        data = apply_split_hashes(data, legacy_split.origin())
        return replace(
            data,
            pictures_checksum=legacy_data.pictures_checksum,
            _load_first_draw=None,
            load_with_backups=None,
        )

    _check_images_unchanged(data, provenance)
    if has_legacy_split(provenance) and data.first_draw is not None:
        data = _validate_legacy_split(data.first_draw)
    if _has_split_hashes(provenance):
        data = apply_split_hashes(data, provenance)
    if uses_test_split:
        check_test_split(data, provenance)
    return data


def apply_split_hashes(data: Data, provenance: DataProvenance) -> Data:
    """Return `data` without duplicates across splits, and with each image in its recorded split.

    An image moves only among the training split and the random splits. It is removed from a validation or
    test split that the source defines if it is recorded in a preceding split.
    """
    record = provenance.get("split_hashes")
    if not data.has_hashes:
        return replace(data, inherited_hashes=record) if record else data
    data = _apply_record(data, data.origin()["split_hashes"], may_move=False)
    if record is None or record == data.origin()["split_hashes"]:
        return data
    restored = _apply_record(data, record, may_move=True)
    return replace(
        restored, inherited_hashes=record, split_restored=data.split_restored or restored is not data
    )


def check_test_split(data: Data, provenance: DataProvenance) -> None:
    """Raise `RennError` if the test split, after `apply_split_hashes`, may contain training images."""
    if "split_hashes" in provenance:
        if data.has_hashes:
            _check_recorded_test_split(data, provenance)
        return
    if data.pictures_checksum is None or "pictures_checksum" not in provenance:
        return
    if data.pictures_checksum != provenance["pictures_checksum"] or provenance.get("split_restored"):
        raise RennError(
            f"The test split of {data.name} is random and differs from the split that the model was trained "
            "with, so it may contain training images. Only a .keras model that records `split_hashes` can "
            f"identify them, and a bundle never does. {_REMEDY}"
        )


def check_fine_tuning_data(data: Data, provenance: DataProvenance, class_names: Sequence[str]) -> None:
    """Apply `check_test_split` for the model that a new run starts from, unless the task is unrelated."""
    if "split_hashes" in provenance or not set(class_names).isdisjoint(data.class_names):
        check_test_split(data, provenance)


def _has_split_hashes(provenance: DataProvenance) -> bool:
    return "split_hashes" in provenance or "omits_split_hashes" in provenance


def _has_same_name(data: Data, provenance: DataProvenance) -> bool:
    return "name_checksum" in provenance and provenance["name_checksum"] == data.origin().get("name_checksum")


def _load_with_backups(data: Data, provenance: DataProvenance) -> Data | None:
    """Return `data` with files such as `a.jpg.bak`, if the model was trained on those."""
    if data.load_with_backups is None or _has_split_hashes(provenance):
        return None
    if "pictures_checksum" in provenance:
        legacy_data = data.load_with_backups()
        return legacy_data if legacy_data.pictures_checksum == provenance["pictures_checksum"] else None
    # A manifest has no name, so any data with a random test split could be its training data.
    may_be_training_data = provenance["name"] == data.name if "name" in provenance else "test" in data.drawn
    return data.load_with_backups() if may_be_training_data else None


def _apply_record(data: Data, record: SplitHashes, *, may_move: bool) -> Data:
    current_ids = np.repeat(list(SPLIT_NAMES), [len(split) for split in data.splits])
    recorded_ids = find_recorded_splits(np.concatenate([split.get_hashes() for split in data.splits]), record)
    movable_ids = [TRAIN, *(split for split, name in SPLIT_NAMES.items() if name in data.drawn)]
    is_moved = (
        may_move
        & np.isin(current_ids, movable_ids)
        & np.isin(recorded_ids, movable_ids)
        & (recorded_ids != current_ids)
    )
    is_removed = ~is_moved & (recorded_ids != UNRECORDED) & (recorded_ids < current_ids)
    if not is_moved.any() and not is_removed.any():
        return data
    if is_moved.any():
        log.info("%s has changed. Each image that the model has seen keeps its split.", data.name)
    if is_removed.any():
        log.warning(
            "Excluded %d validation or test image(s) that are duplicates of training or validation images.",
            np.count_nonzero(is_removed),
        )
    assigned_ids = np.where(is_moved, recorded_ids, current_ids)
    train, validation, test = (
        select_rows(data.splits, (assigned_ids == split) & ~is_removed) for split in SPLIT_NAMES
    )
    return replace(data, train=train, validation=validation, test=test)


def _check_recorded_test_split(data: Data, provenance: DataProvenance) -> None:
    if not len(data.test):
        raise RennError(f"The model was trained or validated on every test image of {data.name}. {_REMEDY}")
    record = provenance["split_hashes"]
    if "test" not in data.drawn or (find_recorded_splits(data.test.get_hashes(), record) == TEST).all():
        return
    # An edited image has a new hash, so it looks like one removed image and one added image.
    seen_hashes = np.concatenate([decode_hashes(record, TRAIN), decode_hashes(record, VALIDATION)])
    is_present = np.isin(seen_hashes, np.concatenate([split.get_hashes() for split in data.splits]))
    if not is_present.all() and (is_present.any() or _has_same_name(data, provenance)):
        raise RennError(
            f"The images of {data.name} have changed since the model was trained: "
            f"{np.count_nonzero(~is_present)} that it has seen are missing, and the new images in the random "
            f"test split could be edited versions of them. {_REMEDY}"
        )


def _check_seed_and_identities(data: Data, provenance: DataProvenance) -> None:
    seed = provenance.get("split_seed", data.split_seed)
    if seed != data.split_seed and (data.drawn or data.groups):
        raise RennError(
            f"`split_seed` must be {seed}, the seed that the model was trained with, or the test split of "
            f"{data.name} would contain training images. Load the data with `split_seed={seed}`. Received: "
            f"split_seed={data.split_seed}"
        )
    if data.groups and "people" in provenance and provenance["people"] != data.origin()["people"]:
        raise RennError(
            f"The model's random groups were assigned to other identities than those in {data.name}. Use the "
            "training data, or set `groups` to a CSV file of person and group."
        )


def _check_images_unchanged(data: Data, provenance: DataProvenance) -> None:
    """Raise `RennError` if the test split is random and the images have changed since training."""
    if data.pictures_checksum is None or "split_hashes" in provenance:
        return
    if "pictures_checksum" in provenance:
        if _has_same_name(data, provenance) and provenance["pictures_checksum"] != data.pictures_checksum:
            raise RennError(
                f"The images or labels of {data.name} have changed since the model was trained. Its test "
                "split is random, so it would now contain training images. Use the original data, or divide "
                "it into train/ and test/ directories."
            )
    elif (
        data.lacks_marked
        and not _has_split_hashes(provenance)
        and provenance.get("name", data.name) == data.name
    ):
        raise RennError(
            f"{data.name} has unlabeled or rejected images, which release 0.1 trained on and which are now "
            "excluded. Its test split has therefore changed, and may contain the model's training images. "
            "Train the model again, or test it on labeled images that are all new."
        )


def _validate_legacy_split(data: Data) -> Data:
    if not len(data.test):
        raise RennError(
            f"Every test image of {data.name} is a duplicate of a training image. Train the model again, "
            "which keeps duplicates in one split, or test it on other images."
        )
    log.info(
        "%s is split as in the model's training run, without the duplicates of training images.", data.name
    )
    return data
