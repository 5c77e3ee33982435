"""Reproduce the random splits of release 0.1, which could put duplicate images in different splits."""

from collections.abc import Mapping

import numpy as np

DROPPED = -1


def has_legacy_split(provenance: Mapping[str, object]) -> bool:
    """Return True if a model's data provenance has neither of the keys that release 0.1 did not record."""
    return "copies_together" not in provenance and "pictures_checksum" not in provenance


def drop_leaked_duplicates(
    split_ids: np.ndarray, source_split_ids: np.ndarray, first_occurrences: np.ndarray
) -> np.ndarray:
    """Return `split_ids` with `DROPPED` for each held-out image that has a duplicate in a preceding split.

    The training split, and every split that the source defines, stay complete.

    Args:
        split_ids: The split of each image, sampled without regard to duplicates. Training precedes
            validation, and validation precedes test.
        source_split_ids: The split of each image in the source.
        first_occurrences: For each image, the first row with identical content.
    """
    min_split_ids = split_ids.copy()
    np.minimum.at(min_split_ids, first_occurrences, split_ids)
    is_sampled = split_ids != source_split_ids
    return np.where(is_sampled & (min_split_ids[first_occurrences] < split_ids), DROPPED, split_ids)
