"""Recover the phase from the quantization lattice of an int8 encoder.

Each unrotated component is an integer multiple of its quantization scale. The n columns of a request are
therefore points of a rotated rectangular lattice, whose shortest vectors are the columns of the key.
"""

import numpy as np

from renn_tf.audit.attack import AttackContext, Guess, NotApplicable, attack, from_phases, require_rotation
from renn_tf.audit.attack_models.phase_scorer import ordered, orient

_POOL_SIZE = 256  # vectors retained per sieve iteration
_MAX_SIEVE_ITERATIONS = 40
_VALIDATION_REQUEST_COUNT = 16
# Relative to the largest absolute value. An int8 scale is about 1/128 of it.
_RELATIVE_ROUNDING_ERROR = 1e-7
_RELATIVE_TOLERANCE = 5e-4


@attack("lattice", "Quantisation lattice", "A sieve looks for the grid on which int8 features lie.")
def run_lattice_attack(context: AttackContext) -> Guess:
    require_rotation(context)
    if context.target.quantize != "int8":
        raise NotApplicable("The encoder is not an int8 file, so its features lie on no grid.")
    if context.target.feature_size < 8 * context.target.d:
        raise NotApplicable("The code has too few numbers to show a grid.")
    # The generator and the extractor have different scales, which identifies the input's axis.
    phases, scales = find_lattice_axes(context.validation.features[:_VALIDATION_REQUEST_COUNT])
    nearest = np.abs(phases @ context.validation.phases[:_VALIDATION_REQUEST_COUNT, :, None]).argmax(axis=1)
    input_scale = np.median(np.take_along_axis(scales, nearest, axis=1))
    phases, scales = find_lattice_axes(context.intercepted)
    phases = orient(context, context.intercepted, phases)
    return from_phases(context, ordered(phases, np.abs(scales - input_scale)))


def find_lattice_axes(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit axes `(count, d, d)` and scales `(count, d)` of the lattice in each request."""
    lattices = [_find_axes(request.T.astype(np.float64)) for request in features]
    axes, scales = zip(*lattices, strict=True)
    return np.array(axes, np.float32), np.array(scales, np.float32)


def _find_axes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the axes `(d, d)` and scales `(d,)` of the lattice that contains `points` `(n, d)`.

    Take the shortest lattice vector as an axis, project it out of the other vectors, and repeat.
    """
    d = points.shape[1]
    tolerance = _RELATIVE_TOLERANCE * np.abs(points).max()  # shorter vectors are treated as zero
    short_vectors = _run_sieve(points, tolerance)
    # The identity completes the axes if the sieve has lost a direction.
    candidates = np.concatenate([short_vectors, points, np.eye(d) * (1 + np.abs(points).sum())])
    axes = np.empty((d, d))
    scales = np.empty(d)
    for index in range(d):
        norms = np.linalg.norm(candidates, axis=1)
        # Scales are found in ascending order, so a vector much shorter than the last is rounding error.
        min_norm = min(0.9 * scales[index - 1], norms.max() / 2) if index else tolerance
        shortest_index = np.where(norms > min_norm, norms, np.inf).argmin()
        axes[index] = candidates[shortest_index] / norms[shortest_index]
        scales[index] = norms[shortest_index]
        candidates = candidates - np.outer(candidates @ axes[index], axes[index])
    return axes, scales


def _run_sieve(points: np.ndarray, tolerance: float) -> np.ndarray:
    """Repeatedly replace the longest vectors with differences of neighbors, which are lattice vectors too."""
    rounding_errors = np.full(len(points), _RELATIVE_ROUNDING_ERROR / _RELATIVE_TOLERANCE * tolerance)
    pool, errors = _select_shortest(points, rounding_errors, tolerance)
    for _ in range(_MAX_SIEVE_ITERATIONS):
        if len(pool) < 2:
            break
        products, distances = _compute_pairwise_distances(pool)
        np.fill_diagonal(distances, np.inf)
        neighbors = distances.argmin(axis=1)
        previous_mean_square = np.diag(products).mean()
        signs = np.sign(products[np.arange(len(pool)), neighbors])  # -1 where the negated neighbor is nearer
        differences = pool - signs[:, None] * pool[neighbors]
        errors = np.concatenate([errors, np.hypot(errors, errors[neighbors])])
        pool, errors = _select_shortest(np.concatenate([pool, differences]), errors, tolerance)
        if len(pool) == len(neighbors) and (pool**2).sum(axis=1).mean() > 0.99 * previous_mean_square:
            break
    return pool


def _select_shortest(
    vectors: np.ndarray, errors: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `_POOL_SIZE` of the shortest nonzero vectors that are distinct up to sign.

    Rounding errors accumulate in differences, so of duplicate vectors the most accurate is retained.
    """
    norms = np.linalg.norm(vectors, axis=1)
    order = (norms + 10 * errors).argsort()
    order = order[norms[order] > tolerance][: 2 * _POOL_SIZE]
    _, distances = _compute_pairwise_distances(vectors[order])
    is_duplicate = np.tril(distances < tolerance**2, k=-1).any(axis=1)
    order = order[~is_duplicate][:_POOL_SIZE]
    return vectors[order], errors[order]


def _compute_pairwise_distances(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the inner products, and the pairwise squared distances minimized over sign."""
    products = vectors @ vectors.T
    squared_norms = np.diag(products)
    return products, squared_norms[:, None] + squared_norms - 2 * np.abs(products)
