"""Arithmetic modulo 2^24, the ring of the secret shares. float32 represents all of its elements exactly."""

import numpy as np

BITS = 24
MODULUS = 2**BITS
HALF_MODULUS = MODULUS // 2


def center(values: np.ndarray) -> np.ndarray:
    """Reduce integer values modulo 2^24 to [-2^23, 2^23). NaN propagates.

    A float array keeps its dtype, and an integer array becomes float64. In float32 the result is exact for
    the sum or the difference of two centered values.

    Example:
        >>> center(np.array([5, 2**23, -(2**23) - 1])).tolist()
        [5.0, -8388608.0, 8388607.0]
    """
    return values - MODULUS * np.floor(values / MODULUS + 0.5)


def combine_shares(shares: np.ndarray) -> np.ndarray:
    """Return the float64 values `(batch, n)` that the secret shares `(batch, 2, n)` encode."""
    return center(shares[:, 1].astype(np.float64) - shares[:, 0])
