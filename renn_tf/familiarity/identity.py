"""The OOD score for identities: the cosine similarity to the nearest identity's centroid, after LDA.

Linear discriminant analysis whitens the variation within an identity, such as lighting and expression, and
retains the directions in which the identities then differ.
"""

import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.familiarity.moments import compute_class_means, compute_principal_axes
from renn_tf.ood_detector import FeatureStatistics

_MAX_COMPONENTS = 64
# Two identities span one direction, along which every image has a cosine of 1 with one of them.
_MIN_COMPONENTS = 24
_SHRINKAGE = 0.1  # times the mean variance, added to each variance so that no precision is unbounded
_EPSILON = 1e-4


def fit_identity_statistics(features: np.ndarray, identities: np.ndarray) -> FeatureStatistics:
    """Fit the statistics of features `(images, n)`, whose `identities` are consecutive indices from 0."""
    means = compute_class_means(features, identities)
    mean = means.mean(axis=0)
    variances, axes = compute_principal_axes(features - means[identities])
    whitening = axes / np.sqrt(variances + _SHRINKAGE * variances.mean() + 1e-8)

    _, _, discriminant_axes = np.linalg.svd((means - mean) @ whitening, full_matrices=False)
    directions = discriminant_axes[: min(len(means) - 1, _MAX_COMPONENTS)].T
    # The whitened axes are sorted by variance, so the first have the most within-identity variation.
    missing_count = max(_MIN_COMPONENTS - directions.shape[1], 0)
    padding_axes = np.eye(len(mean), missing_count, dtype=np.float32)
    orthonormal, _ = np.linalg.qr(np.hstack([directions, padding_axes]))
    projection = whitening @ orthonormal

    centroids = (means - mean) @ projection
    norms = np.maximum(np.linalg.norm(centroids, axis=1, keepdims=True), _EPSILON)
    # The coordinates then have a norm of about 1, which is safe in float16.
    return FeatureStatistics(mean, projection / norms.mean(), centroids / norms, np.zeros(0, np.float32))


def compute_cosine_similarities(features: Tensor, statistics: FeatureStatistics) -> Tensor:
    """Return the cosine similarity to each identity's centroid, `(batch, identities)`."""
    coordinates = ops.matmul(features - statistics.mean, statistics.projection)
    squared_norm = ops.sum(coordinates * coordinates, axis=1, keepdims=True)
    unit_vectors = coordinates * ops.rsqrt(ops.maximum(squared_norm, _EPSILON))
    return ops.matmul(unit_vectors, np.ascontiguousarray(statistics.centres.T))


def score_identities(features: Tensor, statistics: FeatureStatistics) -> Tensor:
    """Return the score `(batch, 1)`, which is at most 1."""
    return ops.max(compute_cosine_similarities(features, statistics), axis=1, keepdims=True)
