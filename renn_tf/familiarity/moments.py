"""The means and the principal axes of features."""

import numpy as np


def compute_class_means(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean feature of each label. Every index up to the maximum must occur in `labels`."""
    sums = np.zeros((labels.max() + 1, features.shape[1]), features.dtype)
    np.add.at(sums, labels, features)
    return sums / np.bincount(labels).astype(features.dtype)[:, None]


def compute_principal_axes(centered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances along the principal axes in descending order, and those axes as columns."""
    covariance = (centered.T @ centered).astype(np.float64) / len(centered)
    variances, axes = np.linalg.eigh(covariance)
    return np.maximum(variances[::-1], 0).astype(np.float32), axes[:, ::-1].astype(np.float32)
