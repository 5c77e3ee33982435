"""The random input of an encoder, from the operating system's secure generator."""

import os

import numpy as np


def draw_entropy(rows: int, size: int) -> np.ndarray:
    """Return `(rows, size)` fresh float32 values, uniform in [0, 1) with 24 random bits each.

    They determine the key. Use each row for one request, and never send, log or store it.

    Example:
        >>> draw_entropy(2, 16).shape
        (2, 16)
    """
    words = np.frombuffer(os.urandom(4 * rows * size), dtype=np.uint32)
    top_24_bits = (words >> 8).astype(np.float32)
    return (top_24_bits * np.float32(2.0**-24)).reshape(rows, size)
