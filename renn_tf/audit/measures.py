"""Per-sample metrics that compare an attack's predictions with the ground truth."""

import numpy as np
from scipy import ndimage

from renn_tf.scoring import compute_correctness


def normalize_pixels(images: np.ndarray) -> np.ndarray:
    """Scale images from 0..255 to float32 in [0, 1]."""
    return np.divide(images, 255, dtype=np.float32)


def compute_rmse(reconstructions: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Return the root mean squared error over the last three axes, for pixels in [0, 1]."""
    return np.sqrt(np.mean(np.square(reconstructions - images), axis=(-3, -2, -1)))


def rmse_to_psnr(errors: np.ndarray) -> np.ndarray:
    """Return the peak signal-to-noise ratio in dB, at most 100, for each root mean squared error."""
    return -20 * np.log10(np.maximum(errors, 1e-5))


def compute_ssim(reconstructions: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Return each image's structural similarity, as `tf.image.ssim` does, but on every Keras backend."""
    radius = min(5, (min(images.shape[1:3]) - 1) // 2)

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        blurred = ndimage.gaussian_filter(values, sigma=1.5, radius=radius, axes=(1, 2))
        return blurred[:, radius : values.shape[1] - radius, radius : values.shape[2] - radius]

    x, y = np.broadcast_arrays(reconstructions, images)
    mean_x = compute_local_mean(x)
    mean_y = compute_local_mean(y)
    product = 2 * mean_x * mean_y
    squares = mean_x**2 + mean_y**2
    twice_covariance = 2 * compute_local_mean(x * y) - product
    variances = compute_local_mean(x**2 + y**2) - squares
    c1 = 0.01**2  # SSIM's two constants, which keep the divisors above zero
    c2 = 0.03**2
    luminance = (product + c1) / (squares + c1)
    structure = (twice_covariance + c2) / (variances + c2)
    return np.mean(luminance * structure, axis=(1, 2, 3))


def compute_sample_accuracy(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each sample's top-1 accuracy, or for multi-label `labels` its fraction of correct labels.

    `scores` is `(n, classes)`, or `(1, classes)` for a constant prediction.
    """
    scores = np.broadcast_to(scores, (len(labels), scores.shape[1]))
    if labels.ndim == 2:
        return compute_correctness(scores, labels > 0.5, "probabilities").mean(axis=1)
    return compute_correctness(scores, labels, "probabilities").astype(np.float64)


def compute_top_k_probability(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the probability that column i is in the top `k` of row i, with random tie-breaking."""
    true_scores = np.diagonal(scores)[:, None]
    higher_counts = np.sum(scores > true_scores, axis=1)
    tie_counts = np.sum(scores == true_scores, axis=1)
    return np.clip((k - higher_counts) / tie_counts, 0, 1)


def count_higher_ranked_impostors(
    scores: np.ndarray, excluded_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Count the columns that outrank column i in row i, except `excluded_indices`. Ties break randomly."""
    true_scores = np.diagonal(scores)[:, None]
    excluded_scores = np.take_along_axis(scores, excluded_indices, axis=1)
    higher_counts = np.sum(scores > true_scores, axis=1) - np.sum(excluded_scores > true_scores, axis=1)
    tie_counts = np.sum(scores == true_scores, axis=1) - np.sum(excluded_scores == true_scores, axis=1)
    return higher_counts + rng.integers(tie_counts)


def compute_balanced_accuracies(predicted: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return the balanced accuracy of each column of the boolean arrays `(count, attributes)`."""
    is_correct = predicted == present

    def compute_masked_accuracy(mask: np.ndarray) -> np.ndarray:
        # The epsilon terms give 0.5 for an empty mask.
        return ((is_correct & mask).sum(axis=0) + 1e-6) / (mask.sum(axis=0) + 2e-6)

    return (compute_masked_accuracy(present) + compute_masked_accuracy(~present)) / 2
