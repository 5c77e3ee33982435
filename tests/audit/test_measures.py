import numpy as np
import pytest
import tensorflow as tf

from renn_tf.audit import measures


@pytest.mark.parametrize("channels", [1, 3])
def test_ssim_and_psnr_match_tensorflow(channels):
    rng = np.random.default_rng(0)
    images = rng.random((4, 20, 24, channels), dtype=np.float32)
    reconstructions = (0.7 * images + 0.3 * rng.random(images.shape)).astype(np.float32)
    np.testing.assert_allclose(
        measures.compute_ssim(reconstructions, images), tf.image.ssim(reconstructions, images, 1), atol=1e-4
    )
    np.testing.assert_allclose(
        measures.rmse_to_psnr(measures.compute_rmse(reconstructions, images)),
        tf.image.psnr(reconstructions, images, 1),
        atol=1e-3,
    )


def test_ssim_accepts_images_smaller_than_window():
    images = np.random.default_rng(0).random((2, 4, 6, 1))
    assert measures.compute_ssim(images, images) == pytest.approx(1)


def test_top_k_probability_breaks_ties_uniformly():
    assert measures.compute_top_k_probability(np.zeros((4, 10)), 3) == pytest.approx(0.3)
    scores = np.array([[2.0, 3.0, 1.0], [5.0, 5.0, 0.0]])
    assert measures.compute_top_k_probability(scores, 1).tolist() == [0, 0.5]
    assert measures.compute_top_k_probability(scores, 2).tolist() == [1, 1]


def test_sample_accuracy_averages_multi_label_columns():
    assert measures.compute_sample_accuracy(
        np.array([[0.9, 0.6, 0.1, 0.2]]), np.array([[1.0, 0, 0, 0]])
    ).tolist() == [0.75]


def test_impostor_count_skips_excluded_indices():
    scores, rng = np.array([[2.0, 3.0, 4.0, 1.0], [0.0, 5.0, 5.0, 9.0]]), np.random.default_rng(0)
    assert measures.count_higher_ranked_impostors(scores, np.array([[1], [2]]), rng).tolist() == [1, 1]
    assert measures.count_higher_ranked_impostors(
        np.zeros((400, 401)), np.empty((400, 0), int), rng
    ).mean() == pytest.approx(200, abs=20)
