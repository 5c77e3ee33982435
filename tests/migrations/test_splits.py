"""The random splits of release 0.1. Its models must never be tested on their training images."""

import json
from pathlib import Path

import numpy as np
import pytest

from renn_tf import data
from renn_tf.data.split_restoration import restore_training_splits
from renn_tf.errors import RennError

*CASES_WITHOUT_DUPLICATES, CASE_WITH_DUPLICATES = json.loads(
    (Path(__file__).parents[1] / "fixtures/1db9ac0/data/splits.json").read_text()
)


def load_case(case):
    images = (np.array(case["pictures"]) + 0x8000).astype("<u2").view(np.uint8).reshape(-1, 1, 2, 1)
    return data.from_arrays(images, case["labels"], split_seed=case["origin"]["split_seed"])


def get_image_ids(split):
    return (split.arrays()[0].reshape(-1, 2).view("<u2").ravel() - 0x8000).tolist()


@pytest.mark.parametrize("case", CASES_WITHOUT_DUPLICATES)
def test_split_without_duplicates_matches_release_0_1(case):
    loaded = load_case(case)
    for name in ("train", "validation", "test"):
        assert get_image_ids(getattr(loaded, name)) == case[name]
    assert loaded.without_hashes().origin() == case["origin"]


def test_legacy_split_keeps_training_set_and_excludes_its_duplicates():
    train_ids, validation_ids, test_ids = (
        [CASE_WITH_DUPLICATES["pictures"][row] for row in CASE_WITH_DUPLICATES[name]]
        for name in ("train", "validation", "test")
    )
    loaded = load_case(CASE_WITH_DUPLICATES)
    assert set(get_image_ids(loaded.test)) & set(train_ids) and set(test_ids) & set(train_ids)

    legacy_data = restore_training_splits(loaded, CASE_WITH_DUPLICATES["origin"])
    assert (
        get_image_ids(legacy_data.train) == train_ids
        and legacy_data.without_hashes().origin() == CASE_WITH_DUPLICATES["origin"]
    )
    assert get_image_ids(legacy_data.test) == [
        image_id for image_id in test_ids if image_id not in train_ids + validation_ids
    ]
    assert restore_training_splits(loaded, loaded.origin()) is loaded


def test_legacy_model_with_unlabeled_class_rejects_new_split():
    images = np.random.default_rng(0).integers(0, 256, (30, 4, 4))
    loaded = data.from_arrays(images, ["cat", "dog", "unlabeled"] * 10, name="pets")
    with pytest.raises(RennError, match="Train the model again"):
        restore_training_splits(loaded, {"name": "pets", "split_seed": 0, "groups": None})
    for origin in (loaded.origin(), {"name": "other", "split_seed": 0, "groups": None}):
        assert restore_training_splits(loaded, origin) is loaded
