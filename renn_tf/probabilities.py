"""Convert a model's scores to probabilities, and test whether scores already are probabilities."""

import numpy as np

_SUM_TOLERANCE = 0.05


def to_probabilities(scores: np.ndarray, output_kind: str, multi_label: bool) -> np.ndarray:
    """Apply the softmax, or for `multi_label` the sigmoid, to logits. Other scores are returned unchanged."""
    if output_kind != "logits":
        return scores
    if multi_label:
        return np.exp(scores - np.logaddexp(0, scores))
    return np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))


def is_probability_matrix(scores: np.ndarray, multi_label: bool) -> bool:
    """Return True if `(batch, classes)` scores are in [0, 1] and, unless `multi_label`, rows sum to 1."""
    if not (scores.min() >= 0 and scores.max() <= 1):
        return False
    return multi_label or bool(np.abs(scores.sum(axis=1) - 1).max() < _SUM_TOLERANCE)
