"""PCA and ridge regression: closed-form attack models that need few samples."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.utils.extmath import randomized_svd

from renn_tf.audit.batching import ArrayFunction

_SVD_SAMPLE_COUNT = 3000
_MIN_RELATIVE_EIGENVALUE = 1e-7  # relative to the largest; the resolution of float32


class Projection(NamedTuple):
    """A projection onto principal components, and the coordinates of the rows that it was fitted on."""

    apply: ArrayFunction
    coordinates: np.ndarray


def compute_principal_axes(vectors: np.ndarray, pca_size: int) -> np.ndarray:
    """Return up to `pca_size` leading right singular vectors of `vectors` `(count, n)`, as rows."""
    if _has_few_rows(vectors, pca_size):
        return _compute_dual_coefficients(vectors @ vectors.T, pca_size).T @ vectors
    sample_count = max(_SVD_SAMPLE_COUNT, 4 * pca_size)
    stride = max(1, len(vectors) // sample_count)
    sample = vectors[::stride][:sample_count]
    _, _, axes = randomized_svd(sample, min(pca_size, *sample.shape), n_iter=1, random_state=0)
    return axes


def fit_projection(inputs: np.ndarray, pca_size: int) -> Projection:
    """Project inputs `(count, ...)` onto up to `pca_size` principal axes."""
    vectors = _flatten_rows(inputs)
    if not _has_few_rows(vectors, pca_size):
        axes = compute_principal_axes(vectors, pca_size).T
        return Projection(lambda values: _flatten_rows(values) @ axes, vectors @ axes)
    # The axes would take as much memory as the inputs, so use the dual form.
    gram = vectors @ vectors.T
    coefficients = _compute_dual_coefficients(gram, pca_size)
    return Projection(lambda values: (_flatten_rows(values) @ vectors.T) @ coefficients, gram @ coefficients)


def fit_ridge(inputs: np.ndarray, targets: np.ndarray, pca_size: int) -> ArrayFunction:
    """Regress `targets` `(count, k)` on the principal components of `inputs` `(count, ...)`."""
    project, coordinates = fit_projection(inputs, pca_size + 1)
    total_variance = coordinates.var(axis=0).sum() + 1e-12
    ridge = RidgeCV(alphas=total_variance * np.logspace(-4, 4, 5)).fit(coordinates, targets)
    return lambda values: _flatten_rows(ridge.predict(project(values))).astype(np.float32)


def _has_few_rows(vectors: np.ndarray, pca_size: int) -> bool:
    """Return whether the Gram matrix of the rows is the smaller problem, which is solved exactly."""
    return len(vectors) <= min(vectors.shape[1], 4 * pca_size)


def _compute_dual_coefficients(gram: np.ndarray, pca_size: int) -> np.ndarray:
    """Return each principal axis as a linear combination of the rows, `(rows, axes)`, given their `gram`."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram.astype(np.float64))
    leading = np.argsort(-eigenvalues)[:pca_size]
    leading = leading[eigenvalues[leading] > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max()]
    if not len(leading):  # every row is zero
        return np.zeros((len(gram), 1), gram.dtype)
    return (eigenvectors[:, leading] / np.sqrt(eigenvalues[leading])).astype(gram.dtype)


def _flatten_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)


def compute_squared_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distances `(len(queries), len(points))`.

    The scikit-learn equivalent converts float32 to float64, and is several times slower.
    """
    squared_norms = np.einsum("ij,ij->i", points, points)
    return np.einsum("ij,ij->i", queries, queries)[:, None] - 2 * queries @ points.T + squared_norms
