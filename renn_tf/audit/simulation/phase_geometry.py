"""Geometry of phases on the unit sphere.

A request is `features = key @ components`, with the input's feature in row 0 of `components`. A *phase* is a
unit vector w of d elements, and `w @ features` is the projection of the request onto that phase. The true
phase is column 0 of the key, and the other columns project onto the counterparts.
"""

import numpy as np
from scipy import special

SAME_OBJECT_ANGLE = np.pi / 36  # per the paper, phases within this angle show the same object


def normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale the last axis to unit L2 norm. A zero vector maps to the first basis vector, a valid phase."""
    norm = np.linalg.norm(vectors, axis=-1, keepdims=True)
    scaled = vectors / np.maximum(norm, 1e-30)
    first_basis_vector = np.eye(vectors.shape[-1])[0]
    return np.where(norm == 0, first_basis_vector, scaled).astype(np.float32)


def sample_phases(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return uniformly distributed phases. The last element of `shape` is d."""
    return normalize(rng.standard_normal(shape))


def orthogonalize(matrices: np.ndarray) -> np.ndarray:
    """Return the nearest matrices with orthonormal rows."""
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    return (left @ right).astype(np.float32)


def sample_orthogonal_matrices(rng: np.random.Generator, count: int, d: int) -> np.ndarray:
    """Return uniformly distributed orthogonal matrices, `(count, d, d)`."""
    return orthogonalize(rng.standard_normal((count, d, d)))


def extend_to_basis(phases: np.ndarray) -> np.ndarray:
    """Extend orthonormal `phases` `(batch, k, d)` to a basis `(batch, d, d)` that starts with them."""
    _, _, basis = np.linalg.svd(phases)
    complement = basis[:, phases.shape[1] :]  # the orthogonal complement
    return np.concatenate([phases, complement], axis=1).astype(np.float32)


def project_onto_phase(features: np.ndarray, phases: np.ndarray) -> np.ndarray:
    """Project `features` `(batch, d, n)` onto `phases` `(batch, d)`, giving `(batch, n)`."""
    if features.shape[1] == 1:  # NumPy has no fast path for this product
        return features[:, 0] if (phases == 1).all() else phases * features[:, 0]
    return (phases[:, None] @ features)[:, 0]


def compute_angles(phases: np.ndarray, true_phases: np.ndarray) -> np.ndarray:
    """Return the angles `(batch, k)` in radians between `phases` `(batch, k, d)` and `true_phases`."""
    cosines = np.einsum("bkd,bd->bk", phases, true_phases, dtype=np.float64)
    return np.arccos(np.clip(cosines, -1, 1))


def compute_phase_rank(error: np.ndarray, d: int) -> np.ndarray:
    """Return the paper's rank: the area of the spherical cap of radius `error`, in caps of radius pi/36."""
    return _compute_cap_fraction(error, d) / _compute_cap_fraction(np.asarray(SAME_OBJECT_ANGLE), d)


def _compute_cap_fraction(radius: np.ndarray, d: int) -> np.ndarray:
    """Return the fraction of the unit sphere that lies within the angle `radius` of a point."""
    return special.betainc((d - 1) / 2, (d - 1) / 2, np.sin(np.asarray(radius) / 2) ** 2)
