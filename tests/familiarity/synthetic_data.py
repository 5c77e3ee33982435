"""Synthetic images: each class or identity is a fixed pattern, with noise."""

import numpy as np

from renn_tf import data
from renn_tf.familiarity.degradation import blur_images
from tests.models.factories import IMAGE_SHAPE


def make_pattern_images(first_pattern, pattern_count, images_per_pattern, seed=0):
    """Return noisy images of consecutive patterns from `first_pattern`, and their labels from 0."""
    blocks = [
        np.random.default_rng(first_pattern + label).integers(40, 215, (4, 4))
        for label in range(pattern_count)
    ]
    clean = np.kron(blocks, np.ones((3, 3))).reshape(pattern_count, *IMAGE_SHAPE)
    labels = np.tile(np.arange(pattern_count), images_per_pattern)
    noise = np.random.default_rng([seed, first_pattern]).normal(0, 6, (len(labels), *IMAGE_SHAPE))
    return (clean[labels] + noise).clip(0, 255).astype(np.uint8), labels


def make_pattern_dataset(class_count=4, images_per_class=100, **options):
    return data.from_arrays(*make_pattern_images(0, class_count, images_per_class), **options)


def make_ood_images(count=40):
    return make_pattern_images(5000, count, 1)[0]


def degrade_test_images(dataset):
    """Return blank, dark and blurred versions of 40 test images, by the name of the degradation."""
    images, _, _ = dataset.test.arrays(40)
    rng = np.random.default_rng(0)
    colors = rng.uniform(0, 255, (len(images), 1, 1, images.shape[3]))
    colors[0] = 0
    colors[1] = 255
    noise = rng.choice([0, 2, 5], (len(images), 1, 1, 1)) * rng.normal(size=images.shape)
    degraded = {"blank": colors + noise, "dark": 0.05 * images, "blurred": blur_images(images, 1 / 8)}
    return {name: values.round().clip(0, 255).astype(np.uint8) for name, values in degraded.items()}
