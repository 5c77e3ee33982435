"""Small models and seeded inputs for tests."""

import numpy as np

from renn_tf import zoo

IMAGE_SHAPE = (12, 12, 1)


def build_small_model(method="renn", **options):
    return zoo.build("lenet", IMAGE_SHAPE, 4, method, width=0.125, **options)


def make_seeded_entropy(rows, size, seed=1):
    return np.random.default_rng(seed).random((rows, size), np.float32)


def make_random_images(count, seed=0):
    return np.random.default_rng(seed).uniform(0, 255, (count, *IMAGE_SHAPE)).astype("float32")


def mark_trained(model):
    """Mark a model with random weights as trained, so that it can be exported."""
    model.needs_training = False
    return model
