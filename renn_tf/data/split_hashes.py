"""Record the split of each image by its hash, and put an image back into that split after the data changes.

A random split depends on every image of the dataset, so adding one image reassigns most of the others.
"""

import base64
from collections.abc import Sequence

import numpy as np

from renn_tf.data.examples import TEST, TRAIN, VALIDATION

# For each split's name, the sorted hashes of its images, concatenated and in base64.
type SplitHashes = dict[str, str]

# With 48 bits, a new image matches one of a million recorded images with probability 4e-9.
HASH_DTYPE = np.dtype("S6")
SPLIT_NAMES = {TRAIN: "train", VALIDATION: "validation", TEST: "test"}
UNRECORDED = -1


def encode_hashes(hashes_by_split: Sequence[np.ndarray], inherited: SplitHashes | None = None) -> SplitHashes:
    """Return the record of three splits, merged with that of a previous training run.

    An image that occurs in several splits is recorded in the first: training, then validation, then test.
    """
    record = {}
    recorded_hashes = np.empty(0, HASH_DTYPE)
    for split, hashes in zip(SPLIT_NAMES, hashes_by_split, strict=True):
        merged_hashes = np.concatenate([hashes, decode_hashes(inherited or {}, split)])
        new_hashes = np.setdiff1d(merged_hashes, recorded_hashes)
        record[SPLIT_NAMES[split]] = base64.b64encode(new_hashes.tobytes()).decode()
        recorded_hashes = np.concatenate([recorded_hashes, new_hashes])
    return record


def decode_hashes(record: SplitHashes, split: int) -> np.ndarray:
    """Return the hashes that `record` holds for one split."""
    return np.frombuffer(base64.b64decode(record.get(SPLIT_NAMES[split], "")), HASH_DTYPE)


def find_recorded_splits(hashes: np.ndarray, record: SplitHashes) -> np.ndarray:
    """Return the split that `record` gives each hash, or `UNRECORDED`."""
    splits = np.full(len(hashes), UNRECORDED)
    for split in SPLIT_NAMES:
        splits[np.isin(hashes, decode_hashes(record, split))] = split
    return splits
