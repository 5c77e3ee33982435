"""The OOD score for classes: the negative squared Mahalanobis distance to the nearest class centroid.

A full covariance has n² elements. This one is full only in the r leading principal components, and has a
single variance for all the others. The centroids are capped too, so its size does not grow with the class
count.
"""

import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.familiarity.moments import compute_class_means, compute_principal_axes
from renn_tf.models import SplitModel
from renn_tf.ood_detector import FeatureStatistics

MAX_COMPONENTS = 64
MAX_CENTROIDS = 256
_MIN_COMPONENTS = 8
_MAX_WEIGHT_FRACTION = 1 / 16
_SHRINKAGE = 1.0  # times the mean variance, added to each variance so that no precision is unbounded


def choose_component_count(model: SplitModel, feature_size: int) -> int:
    """Return r for `feature_size`. It is lower where the detector would be large relative to the network."""
    weight_count = sum(submodel.count_params() for submodel in model.device_parts() if submodel.built)
    max_count = max(int(_MAX_WEIGHT_FRACTION * weight_count / feature_size), _MIN_COMPONENTS)
    return min(max_count, MAX_COMPONENTS, feature_size)


def fit_class_statistics(
    features: np.ndarray, labels: np.ndarray, component_count: int = MAX_COMPONENTS
) -> FeatureStatistics:
    """Fit the statistics of features `(images, n)`, whose `labels` are consecutive indices from 0."""
    feature_size = features.shape[1]
    mean = features.mean(axis=0)
    centered = features - mean
    _, all_axes = compute_principal_axes(centered)
    leading_axes = all_axes[:, :component_count]
    coordinates = centered @ leading_axes

    labels = _merge_similar_classes(coordinates, labels)
    centroids = compute_class_means(coordinates, labels)
    variances, axes = compute_principal_axes(coordinates - centroids[labels])
    residual_count = feature_size - leading_axes.shape[1]
    total_residual_variance = (
        np.square(centered).sum(axis=1).mean() - np.square(coordinates).sum(axis=1).mean()
    )
    residual_variance = max(total_residual_variance, 0.0) / max(residual_count, 1)

    variance_floor = _SHRINKAGE * (variances.sum() + residual_count * residual_variance) / feature_size + 1e-4
    return FeatureStatistics(
        mean, leading_axes @ axes, centroids @ axes, np.append(variances, residual_variance) + variance_floor
    )


def _merge_similar_classes(coordinates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return labels in which similar classes are merged, if there are more than `MAX_CENTROIDS`."""
    if labels.max() < MAX_CENTROIDS:
        return labels
    from sklearn.cluster import KMeans

    clusters = KMeans(MAX_CENTROIDS, n_init=1, random_state=0).fit_predict(
        compute_class_means(coordinates, labels)
    )
    _, renumbered = np.unique(clusters[labels], return_inverse=True)  # so that the indices are consecutive
    return renumbered


def score_classes(features: Tensor, statistics: FeatureStatistics) -> Tensor:
    """Return the score `(batch, 1)`. It is divided by n, so that it is about -1 for a training image."""
    feature_size = len(statistics.mean)
    precisions = 1 / (feature_size * statistics.variances[:-1])
    residual_precision = float(1 / statistics.variances[-1])

    centered = features - _to_constant(statistics.mean)
    coordinates = ops.matmul(centered, _to_constant(statistics.projection))
    # The squared distance is expanded, so that one matrix product covers all the centroids.
    centroid_terms = ops.matmul(coordinates, _to_constant(2 * (statistics.centres * precisions).T))
    centroid_terms = centroid_terms - _to_constant(np.square(statistics.centres) @ precisions)
    # The squared norm outside the subspace is the total minus that of the coordinates.
    total_term = residual_precision * ops.mean(centered * centered, axis=1, keepdims=True)
    weights = _to_constant(precisions - residual_precision / feature_size)
    subspace_term = ops.sum(coordinates * (coordinates * weights), axis=1, keepdims=True)
    return ops.max(centroid_terms, axis=1, keepdims=True) - subspace_term - total_term


def _to_constant(values: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(values.astype(np.float32))
