from dataclasses import replace

import numpy as np

from renn_tf.audit.attack_models.inverter import FeatureImagePairs, fit_inverter
from renn_tf.audit.measures import compute_rmse, normalize_pixels
from renn_tf.audit.simulation.budget import BUDGETS


def test_fit_inverter_learns_short_codes_deterministically(clothes):
    images = clothes.train.arrays(700)[0]
    codes = normalize_pixels(images).reshape(700, -1) @ np.random.default_rng(0).standard_normal(
        (784, 12), np.float32
    )
    pairs = FeatureImagePairs(codes[:500], images[:500]), FeatureImagePairs(codes[500:600], images[500:600])
    effort = replace(BUDGETS["tiny"], width=16, inverter_steps=100)
    first, second = (fit_inverter(*pairs, effort, np.random.default_rng(1))(codes[600:]) for _ in range(2))
    true_images = normalize_pixels(images[600:])
    assert (
        compute_rmse(first, true_images).mean()
        < 0.75 * compute_rmse(normalize_pixels(images[:500]).mean(axis=0), true_images).mean()
    )
    np.testing.assert_allclose(first, second, atol=1e-4)
