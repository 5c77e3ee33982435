"""Extend the entropy that was stored with a fixture to the size that its model now requires."""

import numpy as np


def pad_entropy(entropy, size):
    """Append the padding, which only the guard reads."""
    padding = np.random.default_rng(7).random((len(entropy), size - entropy.shape[1]), np.float32)
    return np.concatenate([entropy, padding], axis=1)
