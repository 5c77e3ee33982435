"""Build a `Data` from a reader's `Examples`.

The splits that the source lacks are sampled from its training images: seeded, stratified by class, and with
each set of duplicates in one split.
"""

import os
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from renn_tf.data.access_groups import assign_groups
from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.dataset import Data, Split
from renn_tf.data.duplicates import find_first_occurrences, warn_about_duplicates
from renn_tf.data.examples import TEST, TRAIN, VALIDATION, Examples
from renn_tf.data.split_hashes import HASH_DTYPE
from renn_tf.errors import RennError
from renn_tf.migrations.splits import drop_leaked_duplicates

# The fractions of the AutoGAN-DRP paper, which applies them to each identity.
TEST_FRACTION = 0.15
VALIDATION_FRACTION = 0.10
MAX_VALIDATION_IMAGES = 5000


def split_examples(
    examples: Examples,
    name: str,
    groups: int | str | os.PathLike[str] | None,
    seed: int,
    selection: ClassSelection,
) -> Data:
    """Keep the splits that the source defines, and sample the missing splits from its training images."""
    selection.check_arguments_applied(name)
    warn_about_duplicates(examples)
    # Stratifying by identity instead of by group gives every group count the same test images.
    strata = examples.labels.values
    if strata.ndim == 2:  # multi-label rows count as one class
        strata = np.zeros(len(strata), np.int64)
    if groups is not None:
        examples = assign_groups(examples, groups, seed)
    if len(examples.labels.names) < 2:
        raise RennError(
            f"{name} has only the class {examples.labels.names[0]!r}. A model requires at least 2."
        )
    source_split_ids = _get_source_splits(examples.split_ids)
    if TRAIN not in source_split_ids:
        raise RennError(f"{name} has no training images.")

    first_occurrences = find_first_occurrences(examples.fingerprints)
    split_ids = _sample_splits(source_split_ids, strata, first_occurrences, seed)
    if TEST not in split_ids:
        raise RennError(
            f"{name} has too few images for a test split. A class requires at least 2 distinct images."
        )
    sampled_splits = tuple(
        split_name
        for split_name, split_id in (("validation", VALIDATION), ("test", TEST))
        if split_id not in source_split_ids
    )
    # Arrays and TFDS sets with their own test split are benchmarks, whose splits are used as published.
    has_hashes = examples.paths is not None or "test" in sampled_splits
    hashes = examples.fingerprints.astype(HASH_DTYPE) if has_hashes else None
    data = Data(
        name=name,
        image_shape=examples.images.shape[1:],
        class_names=examples.labels.names,
        private_names=examples.private.names if examples.private else None,
        train=_make_split(examples, hashes, split_ids, TRAIN),
        validation=_make_split(examples, hashes, split_ids, VALIDATION),
        test=_make_split(examples, hashes, split_ids, TEST),
        split_seed=seed,
        groups=groups if isinstance(groups, int) else None,
        grouped=groups is not None,
        ordered=examples.labels.ordered,
        drawn=sampled_splits,
        fit=examples.fit,
        lacks_marked=examples.lacks_marked,
        excluded_classes=selection.excluded_classes,
        included_classes=selection.included_classes,
    )

    training_image_ids = first_occurrences[source_split_ids == TRAIN]
    if sampled_splits and len(np.unique(training_image_ids)) < len(training_image_ids):
        load_first_draw = partial(
            _make_legacy_data, data, examples, hashes, source_split_ids, strata, first_occurrences
        )
        data = replace(data, _load_first_draw=load_first_draw)
    if "test" in sampled_splits:
        # `first_draw` gets no checksum. A model of release 0.1 is identified by the missing checksum, and
        # must keep its split after further training.
        checksum_input = examples.fingerprints.tobytes() + strata.astype("<i8").tobytes()
        data = replace(data, pictures_checksum=zlib.crc32(checksum_input))
    return data


def _make_legacy_data(
    data: Data,
    examples: Examples,
    hashes: np.ndarray | None,
    source_split_ids: np.ndarray,
    strata: np.ndarray,
    first_occurrences: np.ndarray,
) -> Data:
    """Return `data` with the splits of release 0.1, which treated every image as unique."""
    split_ids = _sample_splits(source_split_ids, strata, np.arange(len(strata)), data.split_seed)
    split_ids = drop_leaked_duplicates(split_ids, source_split_ids, first_occurrences)
    return replace(
        data,
        train=_make_split(examples, hashes, split_ids, TRAIN),
        validation=_make_split(examples, hashes, split_ids, VALIDATION),
        test=_make_split(examples, hashes, split_ids, TEST),
    )


def _make_split(examples: Examples, hashes: np.ndarray | None, split_ids: np.ndarray, split_id: int) -> Split:
    rows = np.flatnonzero(split_ids == split_id)
    private_labels = examples.private.values[rows] if examples.private else None
    return Split(examples.images, rows, examples.labels.values[rows], private_labels, hashes)


def _get_source_splits(split_ids: np.ndarray) -> np.ndarray:
    """Return the source's split IDs. Without a test split, its validation split is used as the test split."""
    if TEST in split_ids:
        return split_ids
    return np.where(split_ids == VALIDATION, TEST, split_ids)


def _sample_splits(
    source_split_ids: np.ndarray, strata: np.ndarray, first_occurrences: np.ndarray, seed: int
) -> np.ndarray:
    """Return the split ID of each image, after sampling the missing splits from the training images.

    Args:
        strata: The class of each image.
        first_occurrences: For each image, the first row with identical content.
    """
    sampler = _SplitSampler(source_split_ids, strata, first_occurrences, seed)
    if TEST not in source_split_ids:
        sampler.move_fraction(TEST, TEST_FRACTION, min_count=1)
    if VALIDATION not in source_split_ids:
        fraction = min(
            VALIDATION_FRACTION, MAX_VALIDATION_IMAGES / np.count_nonzero(source_split_ids == TRAIN)
        )
        sampler.move_fraction(VALIDATION, fraction, min_count=0)
    return sampler.split_ids


class _SplitSampler:
    """Moves training images to other splits. Stored models depend on its exact sequence of RNG calls."""

    def __init__(
        self, source_split_ids: np.ndarray, strata: np.ndarray, first_occurrences: np.ndarray, seed: int
    ) -> None:
        self.split_ids = source_split_ids.copy()
        self._strata = strata
        self._first_occurrences = first_occurrences
        self._generator = np.random.default_rng(seed)
        self._rows_by_stratum: dict[int, list[int]] = defaultdict(list)
        self._duplicate_rows: dict[int, list[int]] = defaultdict(list)
        for row in np.flatnonzero(source_split_ids == TRAIN).tolist():
            self._rows_by_stratum[int(strata[row])].append(row)
            self._duplicate_rows[int(first_occurrences[row])].append(row)
        self._training_counts = {stratum: len(rows) for stratum, rows in self._rows_by_stratum.items()}

    def move_fraction(self, split_id: int, fraction: float, min_count: int) -> None:
        """Move `fraction` of each class to `split_id`: at least `min_count` images, but never the last one.

        The rounding error of one class carries over to the next: 15% of 40 classes of 10 images is 60, not
        80.
        """
        remainder = 0.0
        for stratum in self._generator.permutation(sorted(self._rows_by_stratum)).tolist():
            class_rows = np.array(self._rows_by_stratum[stratum])
            training_rows = class_rows[self.split_ids[class_rows] == TRAIN]
            remainder += fraction * len(class_rows)
            target_count = min(max(round(remainder), min_count), len(training_rows) - 1)
            remainder -= self._move_rows(
                self._generator.permutation(training_rows).tolist(), target_count, split_id
            )

    def _move_rows(self, candidates: list[int], target_count: int, split_id: int) -> int:
        """Move about `target_count` images, with their duplicates, to `split_id`. Return the count."""
        moved_count = 0
        for row in candidates:
            if moved_count >= target_count:
                break
            duplicate_rows = self._duplicate_rows[int(self._first_occurrences[row])]
            # Only the first occurrence is eligible, so duplicates do not raise an image's probability.
            if row != duplicate_rows[0] or (moved_count and moved_count + len(duplicate_rows) > target_count):
                continue
            strata = self._strata[duplicate_rows].tolist()
            if any(strata.count(stratum) >= self._training_counts[stratum] for stratum in set(strata)):
                continue
            self.split_ids[duplicate_rows] = split_id
            for stratum in strata:
                self._training_counts[stratum] -= 1
            moved_count += len(duplicate_rows)
        return moved_count
