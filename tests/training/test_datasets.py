from dataclasses import replace

import numpy as np
import pytest

from renn_tf import data
from renn_tf.errors import RennError
from renn_tf.training import Recipe
from renn_tf.training.datasets import TrainingDataset, ValidationDataset, apply_cutout, shift_images
from renn_tf.training.recipe import make_optimizer

IMAGES = np.random.default_rng(0).integers(0, 256, (230, 5, 7, 3), dtype=np.uint8)
DATA = data.from_arrays(IMAGES, IMAGES[:, 0, 0, 0] % 3)


def test_shift_images_matches_clipped_indexing():
    offsets = np.array([[0, 0], [2, -1], [-2, 2]])
    for image, shifted_image, (down, right) in zip(
        IMAGES, shift_images(IMAGES[:3], offsets), offsets, strict=False
    ):
        rows, columns = np.clip(np.arange(5) + down, 0, 4), np.clip(np.arange(7) + right, 0, 6)
        np.testing.assert_array_equal(shifted_image, image[rows][:, columns])


def test_training_dataset_yields_each_image_once_per_pass():
    dataset = TrainingDataset(DATA, Recipe(batch_size=16, steps_per_execution=5), seed=0)
    count = len(DATA.train)
    assert dataset.steps % dataset.steps_per_execution == 0 and count <= dataset.steps * 16 < count + 3 * 16
    batches = [dataset[index] for index in range(2 * dataset.steps)]
    assert {images.shape for images, _ in batches} == {(16, 5, 7, 3)}
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    np.testing.assert_array_equal(labels, images[:, 0, 0, 0] % 3)
    first, second = list(map(bytes, images[:count])), list(map(bytes, images[count : 2 * count]))
    assert first != second and sorted(first) == sorted(second) == sorted(map(bytes, DATA.train.arrays()[0]))


def test_training_dataset_flips_half_without_mutating_data():
    before = DATA.train.arrays()[0].copy()
    unflipped, flipped = (
        TrainingDataset(DATA, Recipe(batch_size=100, flip=flip), 0)[0][0] for flip in (False, True)
    )
    changed = (unflipped != flipped).any(axis=(1, 2, 3))
    assert 30 < changed.sum() < 70
    np.testing.assert_array_equal(flipped[changed], unflipped[changed, :, ::-1])
    np.testing.assert_array_equal(DATA.train.arrays()[0], before)


def test_apply_cutout_fills_clipped_square_with_image_mean():
    images = IMAGES[:3].copy()
    apply_cutout(images, centers=np.array([[2, 3], [0, 0], [4, 6]]), size=3)
    expected = IMAGES[:3].copy()
    expected[0, 1:4, 2:5] = IMAGES[0].mean()
    expected[1, :2, :2] = IMAGES[1].mean()
    expected[2, 3:, 5:] = IMAGES[2].mean()
    np.testing.assert_array_equal(images, expected)


def test_training_dataset_applies_cutout_without_mutating_data():
    before = DATA.train.arrays()[0].copy()
    full_batch, cutout_batch = (
        TrainingDataset(DATA, Recipe(batch_size=200, cutout=cutout), 0)[0][0] for cutout in (0, 0.6)
    )
    changed = (full_batch != cutout_batch).any(axis=3)
    assert set(changed.sum(axis=(1, 2))) == {4, 6, 9}  # in a corner, at an edge, and inside
    assert changed.any(axis=0).all()
    np.testing.assert_array_equal(DATA.train.arrays()[0], before)


def test_get_batch_slices_same_batch_for_each_replica():
    recipe = Recipe(batch_size=9, shift=0.4, flip=True, cutout=0.5, label_smoothing=0.1)
    dataset = TrainingDataset(DATA, recipe, seed=4)
    for full_batch, replica_rows in zip(dataset[3], dataset.get_batch(3, slice(1, None, 2)), strict=True):
        np.testing.assert_array_equal(replica_rows, full_batch[1::2])


def test_validation_dataset_has_equal_batches_within_limit():
    dataset = ValidationDataset(DATA, Recipe(batch_size=8, validation_limit=20))
    batches = [dataset[index][0] for index in range(dataset.steps)]
    assert [len(images) for images in batches] == [6, 6, 6]
    assert set(map(bytes, np.concatenate(batches))) < set(map(bytes, DATA.validation.arrays()[0]))


@pytest.mark.parametrize(("warmup", "peak"), [(0.1, 10), (0, 0)])
def test_make_optimizer_warms_up_and_decays_to_zero(warmup, peak):
    optimizer = make_optimizer(Recipe(learning_rate=0.5, warmup=warmup), steps=100)
    rates = []
    for step in range(101):
        optimizer.iterations.assign(step)
        rates.append(float(optimizer.learning_rate))
    assert rates[0] > 0 and np.argmax(rates) == peak
    assert (rates[peak], rates[100]) == pytest.approx((0.5, 0))


@pytest.mark.parametrize(
    "change",
    [{"epochs": 0}, {"learning_rate": float("nan")}, {"shift": 4}, {"cutout": 8}, {"optimizer": "adan"}],
)
def test_recipe_names_invalid_field(change):
    with pytest.raises(RennError, match=next(iter(change))):
        replace(Recipe(), **change)
