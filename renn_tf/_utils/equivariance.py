"""Measure in NumPy how far a function is from commuting with a rotation."""

import numpy as np

_EPSILON = 1e-30


def rotate_array(features: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return float32 `keys @ features`, for features `(batch, d, ...)` and keys `(batch, d, d)`."""
    return np.einsum("bij,bj...->bi...", keys, features).astype(np.float32)


def compute_equivariance_error(
    outputs: np.ndarray, rotated_outputs: np.ndarray, keys: np.ndarray | None, *, per_row: bool = False
) -> float:
    """Return the relative error `|f(R x) - R f(x)| / |f(x)|`.

    Args:
        outputs: `f(x)`.
        rotated_outputs: `f(R x)`.
        keys: R, as `(batch, d, d)`. None measures invariance, which is `|f(R x) - f(x)| / |f(x)|`.
        per_row: Return the median of the rows' errors, instead of the error of the entire batch.
    """
    expected = outputs if keys is None else rotate_array(outputs, keys)
    row_count = len(outputs) if per_row else 1
    distances = np.linalg.norm((rotated_outputs - expected).reshape(row_count, -1), axis=1)
    norms = np.linalg.norm(outputs.reshape(row_count, -1), axis=1)
    return float(np.median(distances / (norms + _EPSILON)))
